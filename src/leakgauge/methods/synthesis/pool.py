"""Samples to choose from. One that suits another label better than its own may take that label."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np
from scipy import special

from leakgauge.methods.synthesis.features import Floats, Ints
from leakgauge.methods.synthesis.statistics import Reader, Statistics

# The weights of a sample's embedding, its tokens and the label that it was written for, in its log-odds.
_MEANING, _WORDING, _OWN = 35, 1.2, 1.5
_TYPICAL = 10  # of its cosine with the label's records, which is lowest for samples that are off the topic


class Pool:
    """A kind is a label or, with released columns, a whole row of codes."""

    def __init__(
        self, statistics: Statistics, reader: Reader, wanted: Ints, random: np.random.Generator
    ) -> None:
        self._statistics, self._reader, self._wanted, self._random = statistics, reader, wanted, random
        self.chooses = len(wanted) > 1 and not statistics.domain.columns
        self.drawn, self._suited = np.zeros_like(wanted), np.zeros_like(wanted)
        self._texts: list[str] = []
        self._seen: set[str] = set()
        self._offers: list[tuple[bool, float, int, int]] = []  # a repeat?, its cost, the sample, the kind

    def needed(self, goal: Floats, size: int) -> Ints:
        """The kinds to write next: those that have few samples which suit them."""
        short = np.ceil(goal) - (self._suited if self.chooses else self.drawn)
        # A label that the model cannot write for must not take the whole pool.
        counts = np.minimum(short, np.ceil(2 * goal) - self.drawn).clip(min=0).astype(np.int64)
        kinds = np.repeat(np.arange(len(goal)), counts if counts.any() else self._wanted)
        return self._random.permutation(kinds)[:size]

    def add(self, kinds: Ints, texts: Sequence[str], tokens: Sequence[Ints]) -> None:
        self.drawn += np.bincount(kinds, minlength=len(self.drawn))
        chances = self._fitness(kinds, texts, tokens) if self.chooses else None
        # With this noise, samples are taken in proportion to their chance, and not only the most typical.
        for row, (text, luck) in enumerate(zip(texts, self._random.gumbel(size=len(texts)), strict=True)):
            if not text:
                continue
            repeat, best = text in self._seen, kinds[row] if chances is None else chances[row].argmax()
            for kind in {int(kinds[row]), int(best)}:
                cost = -luck - (0 if chances is None else chances[row, kind])
                self._offers.append((repeat, float(cost), len(self._texts), kind))
            self._suited[best] += not repeat
            self._seen.add(text)
            self._texts.append(text)

    def _fitness(self, kinds: Ints, texts: Sequence[str], tokens: Sequence[Ints]) -> Floats:
        """[samples, labels]: the log of each label's chance, and more for a typical sample."""
        wording, meaning = self._statistics.wording, self._statistics.meaning
        odds = _WORDING * wording.sets(tokens) @ wording.lift.T + np.log(self._wanted + 1e-9) / 2
        typical = np.zeros((len(texts), 1))
        if meaning and self._reader.embed:
            odds += _MEANING * meaning.nearness(vectors := self._reader.embed(texts))
            typical = _TYPICAL * meaning.likeness(vectors)
        odds[np.arange(len(kinds)), kinds] += _OWN
        return np.asarray(special.log_softmax(odds, 1) + typical)

    def choice(self, repeats: bool) -> tuple[list[tuple[str, int]], Ints]:
        """Texts with their kinds, and how many of each kind are still missing."""
        missing, taken, by_kind = self._wanted.copy(), set[int](), defaultdict[int, list[int]](list)
        for repeat, _, sample, kind in sorted(self._offers):
            if missing[kind] and sample not in taken and (repeats or not repeat):
                missing[kind] -= 1
                taken.add(sample)
                by_kind[kind].append(sample)
        # The kinds are spread evenly, so that any part of the file has them all.
        places = sorted(
            ((place + self._random.random()) / len(samples), sample, kind)
            for kind, samples in by_kind.items()
            for place, sample in enumerate(self._random.permutation(samples).tolist())
        )
        return [(self._texts[sample], kind) for _, sample, kind in places], missing
