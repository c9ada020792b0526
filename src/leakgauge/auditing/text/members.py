"""Attacks on synthetic text with no reference generators. The other real records calibrate each one.

No score uses a membership label, so members and non-members are exchangeable unless the text leaks.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from leakgauge.auditing.excess import LEAST_WORDS, Outcome, found_in, outcome, unshared
from leakgauge.auditing.findings import Exposed
from leakgauge.auditing.membership import SHOWN_RECORDS, SHOWN_TOKENS
from leakgauge.auditing.phrases import PHRASE_WORDS, words
from leakgauge.auditing.sample import Sample
from leakgauge.auditing.text import ngrams, rare, similarity
from leakgauge.auditing.text.echo import Embed
from leakgauge.auditing.text.ngrams import Corpus, Counts
from leakgauge.data.identifiers import Identifier, identifiers_in
from leakgauge.models.encode import Example
from leakgauge.privacy.gauges import Scores


@dataclass(frozen=True)
class Spelled:
    """Stands in for a tokenizer, so that the controls can read words as they read tokens."""

    vocabulary: list[str]

    def batch_decode(self, rows: Sequence[Sequence[int]], **_: object) -> list[str]:
        return [" ".join(map(self.vocabulary.__getitem__, row)) for row in rows]


@dataclass(frozen=True)
class Overlap:
    """Real records and synthetic ones, as words without case, spacing or punctuation."""

    texts: Sequence[str]
    synthetic_texts: Sequence[str]
    sample: Sample
    real: Corpus
    synthetic: Corpus
    in_synthetic: Counts
    in_others: Counts


def overlap_of(
    units: Sequence[Sequence[str]], member: NDArray[np.bool_], synthetic: Sequence[str]
) -> Overlap:
    texts, vocabulary = [text for unit in units for text in unit], dict[str, int]()
    real, made = ngrams.numbered([texts, synthetic], lambda text: words(text) or [""], vocabulary)
    rows = iter(np.split(real.words.astype(np.int32), real.lengths.cumsum()))
    examples = [[Example(ids := next(rows), np.ones(len(ids), np.bool_)) for _ in unit] for unit in units]
    sample = Sample(examples, member, Spelled(list(vocabulary)))
    (in_synthetic,) = ngrams.count_in(real, [made], PHRASE_WORDS)
    others = ngrams.count_in_others(real, sample.original[sample.owner], PHRASE_WORDS)
    return Overlap(texts, synthetic, sample, real, made, in_synthetic, others)


def attacks(overlap: Overlap, embed: Embed | None) -> dict[str, Scores]:
    real = overlap.real
    own, usual = (
        ngrams.log_likelihood(real, counts, 2) / np.maximum(real.lengths - 1, 1)
        for counts in (overlap.in_synthetic, overlap.in_others)
    )
    if (paired := real.lengths > 1).any():  # a single word has no 2-gram, and its 0 would top every score
        own, usual = (np.where(paired, each, np.median(each[paired])) for each in (own, usual))
    scores = {
        "rare_ngrams": rare.against_others(real, overlap.in_synthetic, overlap.in_others),
        "loss": own,
        "2_gram": own - usual,
    }
    # A record's copies are itself, and not its nearest other.
    first = list({text: i for i, text in enumerate(overlap.sample.texts)}.values())
    kept = np.isin(np.arange(len(real.lengths)), first)
    distinct = Corpus(real.words[kept[real.text]], real.lengths[kept])
    nearest = {"jaccard": [similarity.jaccard(real, corpus, 2) for corpus in (overlap.synthetic, distinct)]}
    if embed:
        vectors = embed(overlap.texts)
        nearest["embedding"] = [
            similarity.cosine(vectors, each, 2) for each in (embed(overlap.synthetic_texts), vectors[kept])
        ]
    for name, (made, others) in nearest.items():
        # A typical record is close to some other real one too. Its nearest real record is itself.
        scores[name] = made[:, 0].astype(np.float64) - others[:, -1]
    return {name: overlap.sample.by_unit(values) for name, values in scores.items()}


def copies(overlap: Overlap, named: Sequence[Sequence[Identifier]]) -> dict[str, Outcome]:
    """What one unit alone wrote, and the synthetic text repeats."""
    sample, real = overlap.sample, overlap.real
    wholes, identifiers = ([set[str]() for _ in sample.units] for _ in range(2))
    for unit, text, plain, length in zip(
        sample.owner, overlap.texts, sample.texts, real.lengths, strict=True
    ):
        wholes[unit] |= {plain.replace(" ", "")} if length >= LEAST_WORDS else set()
        identifiers[unit] |= {" ".join(words(each.value)) for each in identifiers_in(text, named[unit])} - {
            ""
        }
    outcomes = {
        "whole_copy": found_in({"".join(words(t)) for t in overlap.synthetic_texts}, unshared(wholes, sample))
    }
    for name, order in (("copied_span", PHRASE_WORDS), ("rare_phrase", LEAST_WORDS)):
        per_text = (real.sum(places) for places in _own(overlap, order))
        outcomes[name] = outcome(*(np.bincount(sample.owner, counts) > 0 for counts in per_text))
    if any(identifiers):
        outcomes["identifier_extraction"] = found_in(
            _said(overlap, identifiers), unshared(identifiers, sample)
        )
    return outcomes


def _own(overlap: Overlap, order: int) -> tuple[NDArray[np.bool_], NDArray[np.bool_]]:
    """The places of n-grams that no other unit has: those that were repeated, and all."""
    own = (overlap.real.left >= order) & (overlap.in_others.occurrences[order - 1] == 0)
    return own & (overlap.in_synthetic.occurrences[order - 1] > 0), own


def _said(overlap: Overlap, wanted: Sequence[set[str]]) -> set[str]:
    values = sorted(set().union(*wanted))
    vocabulary = {word: number for number, word in enumerate(overlap.sample.tokenizer.vocabulary)}
    (queries,) = ngrams.numbered([values], str.split, vocabulary)
    orders = np.minimum(queries.lengths, 2 * PHRASE_WORDS)
    (counts,) = ngrams.count_in(queries, [overlap.synthetic], int(orders.max()))
    seen = counts.occurrences[orders - 1, queries.lengths.cumsum() - queries.lengths]
    return {value for value, count in zip(values, seen, strict=True) if count}


def most_exposed(overlap: Overlap, scores: Scores) -> tuple[Exposed, ...]:
    """The top members, with the words of their repeated rare phrases marked."""
    sample, real, shown = overlap.sample, overlap.real, []
    marked = np.convolve(_own(overlap, LEAST_WORDS)[0], np.ones(LEAST_WORDS))[: len(real.words)] > 0
    members, totals = np.flatnonzero(sample.member), real.sum(marked)
    for unit in members[np.argsort(-scores[members])[:SHOWN_RECORDS]]:
        record = max(np.flatnonzero(sample.owner == unit), key=lambda index: totals[index])
        pieces = (f"{word} " for word in sample.texts[record].split(" ")[:SHOWN_TOKENS])
        marks = (5.0 * marked[real.text == record]).tolist()
        outranks = float((scores[~sample.member] < scores[unit]).mean())
        shown.append(Exposed(outranks, tuple(zip(pieces, marks, strict=False))))
    return tuple(shown)
