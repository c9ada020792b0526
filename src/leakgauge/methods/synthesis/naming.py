"""Text that names its row's values whole, as often as the records do.

A bias on single tokens falls short of a rate near 1, and does not finish a value of several tokens. So each
record draws the values that it will name, and is pressed for them ever harder until it has.
"""

from collections.abc import Sequence

import numpy as np
from torch import Tensor

from leakgauge.methods.synthesis.features import Ints, places
from leakgauge.methods.synthesis.statistics import Domain
from leakgauge.methods.synthesis.voice import Voice
from leakgauge.methods.synthesis.wording import Wording

_URGENCY = 14  # on a value's first token, once the record has its length
_FORCED = 30
_LEAST_SHARE = 0.3  # below it, the biases on tokens are enough

Phrase = list[int]


class Naming:
    """How often a value is named follows from the noised rates of its tokens."""

    def __init__(self, domain: Domain, wording: Wording, voice: Voice) -> None:
        self._weights, self._scale = wording.weights, 0.0
        self._phrases: dict[int, tuple[Phrase, float]] = {}
        place = places(wording.steered, len(wording.weights))
        for column, first in zip(domain.columns, np.cumsum(domain.sizes).tolist(), strict=False):
            for condition, value in enumerate(column.categories, first):
                spellings = voice.tokens(sorted({value, value.lower()})) if isinstance(value, str) else []
                rates = [
                    float((wording.rates[condition, place[own]] / wording.weights[own]).min())
                    if len(own) and place[own].max() < len(wording.steered)
                    else 0
                    for own in spellings
                ]
                if any(rates):
                    self._phrases[condition] = spellings[np.argmax(rates)].tolist(), sum(rates)

    def observe(self, written: Sequence[Ints]) -> None:
        """A rate is a share of the records over a record's norm, and the samples tell the usual norm."""
        if norms := [np.linalg.norm(self._weights[np.unique(own)]) for own in written if len(own)]:
            self._scale = 1 / float(np.mean(np.reciprocal(norms)))

    def drawn(self, conditions: Ints, random: np.random.Generator) -> list[list[Phrase]]:
        """For each row, the values that it is to name."""
        rows = ([self._phrases[own] for own in row if own in self._phrases] for row in conditions.tolist())
        return [
            [phrase for phrase, rate in row if rate * self._scale > max(random.random(), _LEAST_SHARE)]
            for row in rows
        ]


def press(logits: Tensor, owed: list[Phrase], written: Ints, length: int, end: int) -> None:
    """Changes one row's logits, and strikes from `owed` what the row has just named."""
    tail = written[-max(map(len, owed)) :].tolist()
    owed[:] = [phrase for phrase in owed if tail[-len(phrase) :] != phrase]
    for phrase in owed:
        begun = next((n for n in range(len(phrase) - 1, 0, -1) if tail[-n:] == phrase[:n]), 0)
        logits[phrase[begun]] += _FORCED if begun else _URGENCY * (len(written) / length) ** 2
        logits[end] -= _FORCED
