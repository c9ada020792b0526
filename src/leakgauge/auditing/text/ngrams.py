"""How often the n-grams of some texts occur in other corpora, and the attacks that follow from the counts."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import count

import numpy as np
from numpy.typing import NDArray

from leakgauge.privacy.gauges import Scores

ORDERS = 4
Numbers = NDArray[np.int64]
paper_words = re.compile(r"\w+|[^\w\s]").findall  # case kept and punctuation apart, much as NLTK splits


@dataclass(frozen=True)
class Corpus:
    """Texts' word numbers, end to end."""

    words: Numbers
    lengths: Numbers

    @cached_property
    def text(self) -> Numbers:
        return np.repeat(np.arange(len(self.lengths)), self.lengths)

    @cached_property
    def left(self) -> Numbers:
        """The words from each place to the end of its text."""
        left: Numbers = self.lengths.cumsum()[self.text] - np.arange(len(self.words))
        return left

    def sum(self, values: NDArray[np.floating] | NDArray[np.bool_]) -> Scores:
        return np.bincount(self.text, values, len(self.lengths)).astype(np.float64)


def numbered(
    corpora: Iterable[Sequence[str]],
    split: Callable[[str], Sequence[str]],
    vocabulary: dict[str, int] | None = None,
) -> list[Corpus]:
    """With one vocabulary for all. One that is given gets the new words too."""
    numbers = defaultdict(count(len(vocabulary or ())).__next__, vocabulary or {})
    made = []
    for texts in corpora:
        words: list[int] = []
        ends = [0]
        for text in texts:
            words += map(numbers.__getitem__, split(text))
            ends.append(len(words))
        made.append(Corpus(np.array(words, np.int64), np.diff(ends)))
    if vocabulary is not None:
        vocabulary.update(numbers)
    return made


@dataclass(frozen=True)
class Counts:
    """For the n-gram that starts at each place of the queries. It is 0 where the text ends too soon."""

    occurrences: NDArray[np.int32]  # [order - 1, place]
    words: int  # in the corpus
    distinct: int


def count_in(queries: Corpus, corpora: Sequence[Corpus], orders: int = ORDERS) -> list[Counts]:
    codes = _codes(queries, corpora, orders)
    return [
        Counts(
            np.stack([_tally(order[0], order[index]) for order in codes]),
            len(corpus.words),
            int(np.count_nonzero(np.bincount(corpus.words))),
        )
        for index, corpus in enumerate(corpora, 1)
    ]


def count_in_others(queries: Corpus, owner: Numbers, orders: int = ORDERS) -> Counts:
    """In the queries themselves, leaving out each one's own unit. `owner` holds each text's unit."""
    unit, tallies = owner[queries.text], []
    for (code,) in _codes(queries, [], orders):
        own = np.where(code < 0, -1, np.unique(code << 32 | unit, return_inverse=True)[1])
        tallies.append(_tally(code, code) - _tally(own, own))
    return Counts(np.stack(tallies), len(queries.words), len(np.unique(queries.words)))


def _codes(queries: Corpus, corpora: Sequence[Corpus], orders: int) -> list[list[Numbers]]:
    """[order - 1][corpus]: a number for the n-gram at each place, or -1 if no query has it."""
    everything = [queries, *corpora]
    codes = [[np.zeros(len(corpus.words), np.int64) for corpus in everything]]
    for order in range(orders):
        places = [
            np.flatnonzero((c >= 0) & (t.left > order)) for c, t in zip(codes[-1], everything, strict=True)
        ]
        keys = [
            c[p] << 32 | t.words[p + order] for c, t, p in zip(codes[-1], everything, places, strict=True)
        ]
        known = np.append(np.unique(keys[0]), np.iinfo(np.int64).max)
        codes.append([np.full(len(corpus.words), -1) for corpus in everything])
        for code, place, key in zip(codes[-1], places, keys, strict=True):
            at = np.searchsorted(known, key)
            code[place] = np.where(known[at] == key, at, -1)
    return codes[1:]


def _tally(wanted: Numbers, present: Numbers) -> NDArray[np.int32]:
    tally = np.bincount(present + 1, minlength=wanted.max(initial=0) + 2)
    return np.where(wanted < 0, 0, tally[wanted + 1]).astype(np.int32)


def log_likelihood(queries: Corpus, counts: Counts, order: int) -> Scores:
    """The paper's n-gram signal: add-one smoothing, with markers around the corpus's texts alone.

    Thanks to the end markers, a context is followed by something every time it occurs.
    """
    vocabulary = counts.distinct + (3 if order > 1 else 1)  # two markers, and the unknown word
    context = counts.occurrences[order - 2] if order > 1 else counts.words
    logs = np.log((counts.occurrences[order - 1] + 1) / (context + vocabulary))
    return queries.sum(np.where(queries.left >= order, logs, 0))
