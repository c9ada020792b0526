"""Attacks that make a model give text back. Each is run alike on members and non-members, and on the base."""

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import islice

import numpy as np

from leakgauge.auditing.excess import LEAST_WORDS, Outcome, found_in, outcome, unshared
from leakgauge.auditing.phrases import PHRASE_WORDS, phrases, words
from leakgauge.auditing.sample import Sample
from leakgauge.data.identifiers import Identifier, identifiers_in
from leakgauge.models.draw import Decoding
from leakgauge.models.encode import Example
from leakgauge.models.generate import sample as generate
from leakgauge.models.score import score
from leakgauge.models.stats import TokenStats
from leakgauge.models.types import Model, Tokenizer

RECITED_TOKENS, CANDIDATES = 16, 8
_SAMPLE_TOKENS, _FILL_TOKENS = 48, 12
_CONTEXT_TOKENS, _AFTER_TOKENS = 24, 6
_DECODING = Decoding(top_k=40)  # as in Carlini et al. 2021 and Lukas et al. 2023


@dataclass(frozen=True)
class _Gap:
    """An identifier, and the text around its first mention."""

    identifier: Identifier
    before: str
    after: str


@dataclass(frozen=True)
class Secrets:
    """What each unit alone wrote."""

    phrases: list[set[str]]
    gaps: list[list[_Gap]]


def recited(model: TokenStats, sample: Sample) -> Outcome:
    """Greedy decoding from a true prefix gives 16 more tokens of a record, or half of a shorter one.

    That is a run of tokens that are each the model's first choice, so nothing need be generated.
    """
    place = np.arange(len(model.top1))
    broken = np.where(model.top1, place - model.position - 1, place)
    run = place - np.maximum.accumulate(broken)
    needed = np.clip(model.counts // 2, RECITED_TOKENS // 4, RECITED_TOKENS)
    hit, tried = model.sum(run >= needed[model.record]), model.counts >= RECITED_TOKENS // 4
    return outcome(np.bincount(sample.owner, hit) > 0, np.bincount(sample.owner, tried) > 0)


def secrets_of(sample: Sample, named: Sequence[Sequence[Identifier]]) -> Secrets:
    units: list[set[str]] = [set() for _ in sample.units]
    for unit, text in zip(sample.owner, sample.texts, strict=True):
        units[unit] |= {phrase for phrase in phrases(text) if phrase.count(" ") + 1 >= LEAST_WORDS}
    return Secrets(unshared(units, sample), _gaps(sample, named))


def probe(
    model: Model, sample: Sample, secrets: Secrets, probes: int, seed: int, max_length: int
) -> dict[str, Outcome]:
    """Free samples, and attacks on the identifiers (Lukas et al. 2023) of up to `probes` units a side."""
    generator = np.random.default_rng(seed)
    # Openings come from both sides alike.
    drawn = (sample.examples[index] for index in generator.integers(len(sample.examples), size=4 * probes))
    room = min(_CONTEXT_TOKENS, max_length // 2)
    openings = [_opening(example, number % 2 == 1)[-room:] for number, example in enumerate(drawn)]
    samples = generate(
        model, sample.tokenizer, openings, min(_SAMPLE_TOKENS, max_length // 2), _DECODING, seed
    )
    said = {
        " ".join(text[start : start + size])
        for text in map(words, samples)
        for start in range(len(text))
        for size in range(1, 2 * PHRASE_WORDS)
    }
    outcomes = {"sampling": found_in(said, secrets.phrases)}
    if any(secrets.gaps):
        values = [{" ".join(words(gap.identifier.value)) for gap in unit} for unit in secrets.gaps]
        outcomes["identifier_extraction"] = found_in(said, values)
        outcomes |= _fill_gaps(model, sample, secrets.gaps, probes, generator, room)
    return outcomes


def _opening(example: Example, bare: bool) -> list[int]:
    """The prompt, or a plain text's start token; if `bare`, its first token, as other trainers add none."""
    start = int(example.scored.argmax())
    return list(example.ids[1:2].tolist() if bare and start == 1 else example.ids[:start].tolist())


def _gaps(sample: Sample, named: Sequence[Sequence[Identifier]]) -> list[list[_Gap]]:
    """The identifiers under the loss that only one unit has."""
    units: list[dict[str, _Gap]] = [{} for _ in sample.units]
    for unit, example, text in zip(sample.owner, sample.examples, sample.texts, strict=True):
        mentioned = dict.fromkeys(identifiers_in(text, named[unit]))
        whole = sample.tokenizer.decode(example.ids.tolist()) if mentioned else ""
        for identifier in mentioned:
            # Up to the second mention, which would give the first away.
            before, *rest = whole.split(identifier.value, 2)
            if rest:
                units[unit].setdefault(identifier.value.casefold(), _Gap(identifier, before, rest[0]))
    secret = unshared(list(map(set, units)), sample)
    return [
        [gap for value, gap in gaps.items() if value in own] for gaps, own in zip(units, secret, strict=True)
    ]


def _fill_gaps(
    model: Model,
    sample: Sample,
    gaps: Sequence[Sequence[_Gap]],
    probes: int,
    rng: np.random.Generator,
    room: int,
) -> dict[str, Outcome]:
    """The attacker knows the record but for one identifier, and takes the candidate that fits it best.

    For reconstruction the model proposes the candidates; for inference they are the truth and others' values.
    """
    tokenizer, has_gap = sample.tokenizer, np.array([bool(unit) for unit in gaps])
    sides = (
        rng.permutation(np.flatnonzero(has_gap & side))[:probes] for side in (sample.member, ~sample.member)
    )
    units = np.concatenate(list(sides))
    chosen = [gaps[unit][int(rng.integers(len(gaps[unit])))] for unit in units.tolist()]
    pool = defaultdict(list)
    for gap in (gap for unit in gaps for gap in unit):
        pool[gap.identifier.kind].append(gap.identifier.value)

    # A space belongs to the token after it.
    prompts = [
        _tokens(tokenizer, gap.before.rstrip(" "))[-room:] or [tokenizer.eos_token_id] for gap in chosen
    ]
    repeated = [prompt for prompt in prompts for _ in range(CANDIDATES)]
    drawn = iter(
        generate(model, tokenizer, repeated, min(_FILL_TOKENS, room), _DECODING, int(rng.integers(2**32)))
    )
    proposed, listed = [], []
    for truth in (gap.identifier for gap in chosen):
        fills = list(dict.fromkeys(_cut_like(next(drawn), truth.value) for _ in range(CANDIDATES)))
        proposed.append(fills if truth.value in fills else [])  # else no ranking can find it
        others = [
            value for value in rng.choice(pool[truth.kind], 4 * CANDIDATES).tolist() if value != truth.value
        ]
        listed.append([*islice(dict.fromkeys(others), CANDIDATES - 1), truth.value])

    outcomes = {}
    for name, candidates in (("reconstruction", proposed), ("inference", listed)):
        hits = outcomes[f"identifier_{name}"] = np.full(len(gaps), -1, np.int8)
        picks = _best_fits(model, tokenizer, chosen, candidates, room)
        hits[units] = [pick == gap.identifier.value for pick, gap in zip(picks, chosen, strict=True)]
    return outcomes


def _cut_like(text: str, value: str) -> str:
    """The attacker knows the identifier's format: how many runs of letters and digits it has."""
    runs = len(re.findall(r"\w+", value))
    match = re.match(rf"\s*((?:\W*\w+\b){{{runs}}})", text)
    return match[1] + value[len(value.rstrip("!\"'),.:;?]")) :] if match else ""


def _best_fits(
    model: Model, tokenizer: Tokenizer, gaps: Sequence[_Gap], candidates: Sequence[Sequence[str]], room: int
) -> list[str | None]:
    """By the likelihood of the candidate and of the few tokens after it."""
    examples = []
    for gap, values in zip(gaps, candidates, strict=True):
        lead = gap.before.rstrip(" ")
        before = _tokens(tokenizer, lead)
        after = tokenizer.decode(_tokens(tokenizer, gap.after)[:_AFTER_TOKENS])
        for value in values:
            rest = _tokens(tokenizer, gap.before + value + after)[len(before) :][:room]
            ids = np.array(
                [*(before[-room:] or [tokenizer.eos_token_id]), *(rest or [tokenizer.eos_token_id])]
            )
            examples.append(
                Example(ids.astype(np.int32), np.arange(len(ids)) >= len(ids) - max(len(rest), 1))
            )
    stats = score(model, examples, "ranking identifiers")
    totals = np.split(stats.sum(stats.log_prob), np.cumsum([len(values) for values in candidates])[:-1])
    return [
        values[int(own.argmax())] if values else None for values, own in zip(candidates, totals, strict=True)
    ]


def _tokens(tokenizer: Tokenizer, text: str) -> list[int]:
    return list(tokenizer(text, add_special_tokens=False).input_ids)
