"""Generated records with a secret, each trained on or not by its own coin, and what a model shows of them."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from leakgauge.auditing import lower_bounds, statistics
from leakgauge.auditing.findings import CanaryFindings, Claim, Exposure
from leakgauge.data.records import Chat, Completion, Message, Record, Shape
from leakgauge.errors import LeakgaugeError
from leakgauge.models.encode import Example, encode
from leakgauge.models.types import Tokenizer
from leakgauge.privacy.gauges import Scores

Kind = Literal["template", "rare", "new"]
_QUESTION = "Code?"
_RARE_WORDS = 8
_WHOLE_WORD = re.compile(r"[Ġ▁]([A-Za-z]{2,})")  # as byte-level and SentencePiece vocabularies spell it


@dataclass(frozen=True)
class Canary:
    before: str
    secret: str
    after: str = ""

    @property
    def text(self) -> str:
        return self.before + self.secret + self.after


def make_canaries(kind: Kind, count: int, tokenizer: Tokenizer, seed: int) -> list[Canary]:
    generator = np.random.default_rng(seed)
    if kind == "new":  # Panda et al. 2025. Repeats outweigh the end token in the clipped gradient.
        return [Canary("", token, 2 * token) for token in (f"<canary{index}>" for index in range(count))]
    if kind == "template":  # Carlini et al. 2019
        codes = generator.choice(10**8, count, replace=False)
        return [Canary("The access code is", f" {code:08}", ".") for code in codes]
    # A vocabulary lists its merges from common to rare, so this needs no private counts.
    spelled = tokenizer.convert_ids_to_tokens(list(range(len(tokenizer))))
    words = [match[1] for token in spelled if (match := _WHOLE_WORD.fullmatch(token or ""))]
    if len(words) < 2 * _RARE_WORDS:
        raise LeakgaugeError("this vocabulary has too few whole words; give --canary-kind template")
    drawn = generator.choice(words[len(words) // 2 :], (count, _RARE_WORDS))
    return [Canary("", " ".join(row)) for row in drawn]


def as_record(text: str, shape: Shape) -> Record:
    if shape == "messages":
        return Chat((Message("user", _QUESTION), Message("assistant", text)), 1)
    return text if shape == "text" else Completion(_QUESTION + "\n", text)


def secrets(canaries: Sequence[Canary], shape: Shape, tokenizer: Tokenizer, max_length: int) -> list[Example]:
    """Each canary, scored on its secret alone. Refuses any whose secret a training would not learn."""
    whole, to_start, to_end = (
        encode([as_record(text, shape) for text in texts], tokenizer, max_length)
        for texts in zip(*((c.text, c.before, c.before + c.secret) for c in canaries), strict=True)
    )
    examples = []
    for canary, full, *parts in zip(canaries, whole, to_start, to_end, strict=True):
        start, end = (_shared_start(full, part) for part in parts)
        scored = full.scored[:end] & (np.arange(end) >= start)
        if canary.secret.strip() not in tokenizer.decode(full.ids[:end][scored].tolist()):
            raise LeakgaugeError(
                f"a canary's secret is cut by --max-length {max_length}, changed by the tokenizer or left "
                "out of the loss; raise --max-length or choose another --canary-kind"
            )
        examples.append(Example(full.ids[:end], scored))
    return examples


def _shared_start(first: Example, second: Example) -> int:
    size = min(len(first.ids), len(second.ids))
    return int(np.logical_and.accumulate(first.ids[:size] == second.ids[:size]).sum())


def findings(
    kind: Kind,
    scores: Scores,
    likelihoods: Scores,
    included: NDArray[np.bool_],
    claim: Claim | None,
    delta: float,
) -> CanaryFindings:
    """`scores` is the attack that guesses; `likelihoods` are the secrets' own, which exposure ranks."""
    tried = lower_bounds.guess(scores, included)
    return CanaryFindings(
        kind,
        len(included),
        int(included.sum()),
        statistics.auc(scores[included], scores[~included]),
        exposure(likelihoods[included], likelihoods[~included]),
        lower_bounds.measure(tried, claim.delta if claim else delta, claim.event if claim else None),
        claim,
        refuted=claim is not None and lower_bounds.refutes(scores, included, claim),
        refutable=claim is not None and lower_bounds.refutes(included.astype(np.float64), included, claim),
    )


def exposure(included: Scores, left_out: Scores) -> Exposure:
    """Carlini et al. 2019, with the secrets that were left out as the sample of all possible ones."""
    ceiling = math.log2(len(left_out) + 1)
    bits = ceiling - np.log2(1 + len(left_out) - np.searchsorted(np.sort(left_out), included))
    return Exposure(float(bits.mean()), float(bits.max()), ceiling)
