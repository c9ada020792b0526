"""Biases on a model's logits, refitted after each round until its samples have the noised statistics.

Of all models with those statistics, the one nearest to the writer adds a constant to each feature's logit.
Iterative scaling finds the constants. It reads the chances that the writer gave to every token, which say far
more than the tokens that were drawn.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence

import numpy as np
import torch
from scipy import special
from torch import Tensor

from leakgauge.methods.synthesis.features import Floats, Ints, places
from leakgauge.methods.synthesis.naming import Phrase, press
from leakgauge.methods.synthesis.voice import Voice
from leakgauge.methods.synthesis.wording import Wording

_MOST_BIAS = 12
_REPEATED_PHRASE, _PHRASE = 6, 4  # what it costs to repeat so many tokens; a small model would loop
_REPEATED_TOKEN, _FREE_TO_REPEAT = 1.5, 30  # for each earlier use, of all but the commonest tokens
_MEMORY = 0.5  # of what earlier rounds showed, since each round changes what the writer reads
_PAIR_STEP = 0.7  # pairs and single tokens close the same gap, so a full step in both would overshoot
_END_SLOPE = 12  # the end's bias is this times the log of the length so far over the length that is wanted


class Steering:
    def __init__(self, wording: Wording, column_of: Ints, voice: Voice, topics: Tensor | None) -> None:
        """`column_of` gives each condition's column. `topics` holds fixed biases, [tokens, labels]."""
        self.wording, self.topics, self.sharpness = wording, topics, voice.sharpness
        self.end, self.breaks = voice.end, voice.breaks
        self.banned = np.setdiff1d(voice.banned, [*wording.steered[: wording.paired], voice.end])
        self.rates, self.certainty = (
            torch.tensor(wording.rates).float(),
            torch.tensor(wording.certainty).float(),
        )
        shares = (column_of[:, None] == column_of) * wording.shares
        self._column_mean = torch.tensor(shares / shares.sum(1, keepdims=True)).float()
        self._step = 0.6 if len(set(column_of)) > 1 else 1.0  # several columns close the same gap
        self.common = torch.zeros(len(wording.steered))
        self.own = (self.rates / (self._column_mean @ self.rates)).log()
        self.followers = torch.tensor(wording.followers).float()
        self.pairs = torch.zeros_like(self.followers)
        self.end_bias = self.repeat_bias = 0.0
        self.paired = wording.paired
        self.place = places(wording.steered, len(wording.weights))
        # What the writer would have done without these biases, and the records or tokens that showed it.
        self.unbiased, self.records = torch.zeros_like(self.rates), torch.zeros(len(self.rates), 1)
        self.unbiased_pairs, self.leaders = torch.zeros_like(self.pairs), torch.zeros(len(self.pairs), 1)

    def refit(self) -> None:
        overall = self._column_mean @ self.unbiased / (self._column_mean @ self.records + 1e-9) + 1e-9
        own = (self.unbiased + overall) / (self.records + 1)
        # Where a rate is uncertain, the writer's own sense of what suits the condition is left to act.
        lift = self.certainty * (own / overall).log()
        mean = self._column_mean @ self.rates
        common = (mean / overall).log().mean(0).clamp(-_MOST_BIAS, _MOST_BIAS)
        self.own.lerp_((self.rates / mean).log() - lift, self._step)
        self.common = common
        moved = torch.nn.functional.pad(common[: self.paired], (0, 2)).exp()
        pairs = (self.followers * self.leaders / (self.unbiased_pairs * moved + 1e-9) + 1e-9).log()
        pairs *= (self.followers > 0) * self.leaders / (self.leaders + 2)
        self.pairs.lerp_(pairs.clamp(-_MOST_BIAS / 2, _MOST_BIAS / 2), _PAIR_STEP)
        for seen in (self.unbiased, self.records, self.unbiased_pairs, self.leaders):
            seen *= _MEMORY


class SteeredBatch:
    """Steers some rows as they are written, and tells the steering what it saw."""

    def __init__(
        self,
        steering: Steering,
        conditions: Ints,
        lengths: Ints,
        draw: Callable[[Tensor], Tensor],
        owed: Sequence[list[Phrase]],
    ) -> None:
        """`owed` holds the values that each row is to name."""
        self._owed = owed
        self._draw, self._phrases = draw, [defaultdict[tuple[int, ...], set[int]](set) for _ in lengths]
        self._steering, self._conditions, self._lengths = steering, torch.from_numpy(conditions), lengths
        self._bias = (steering.common + steering.own[self._conditions].sum(1)).clamp(-_MOST_BIAS, _MOST_BIAS)
        self._wanted = steering.own[self._conditions].sum(1).clamp(0, 1)
        self._unwritten = torch.ones(len(lengths), len(steering.common) + 1)
        self._chances = torch.zeros_like(self._bias)

    def __call__(self, logits: Tensor, rows: Ints, written: Sequence[Ints]) -> Tensor:
        steering, paired, sizes = self._steering, self._steering.paired, np.array(list(map(len, written)))
        last = np.array([steering.place[own[-1]] if len(own) else -1 for own in written])
        self._unwritten[rows, last] = 0
        unwritten, leader = (
            self._unwritten[rows, :-1],
            np.where(last < 0, paired + 1, np.minimum(last, paired)),
        )
        # The statistic counts a token once in a record, so nothing asks for it a second time.
        # A word that is wanted grows more urgent towards the end, or all would crowd the start.
        late = torch.from_numpy(-np.log(np.maximum(1 - sizes / self._lengths[rows], 0.2)) - 1).float()[
            :, None
        ]
        bias = torch.minimum(self._bias[rows] + late * self._wanted[rows], _MOST_BIAS * unwritten)
        bias += steering.repeat_bias * (1 - unwritten)
        pairs = steering.pairs[leader]
        bias[:, :paired] += torch.minimum(pairs[:, :paired], _MOST_BIAS * unwritten[:, :paired] + 1)
        ramp = torch.from_numpy(_END_SLOPE * np.log((sizes + 1e-30) / self._lengths[rows])).float()
        by_token, device = logits.T[: len(steering.place)], logits.device  # a head may have spare rows
        by_token[steering.end] = by_token[steering.breaks].logsumexp(0)
        by_token *= steering.sharpness
        tokens, columns, penalties = self._repeats(written)
        if steering.topics is not None:
            labels = self._conditions[rows, 0]
            by_token += steering.topics[:, labels]
            by_token[tokens, columns] -= steering.topics[tokens, labels[columns]].clamp(min=0)
        by_token[tokens, columns] -= torch.from_numpy(penalties).float().to(device)
        ending = by_token[steering.end] + (ramp + pairs[:, -1] + steering.end_bias).to(device)
        by_token[steering.banned] = -torch.inf
        by_token[steering.wording.steered] += bias.T.to(device)
        by_token[steering.end] = ending
        copied = self._copies(rows, written)
        by_token[copied[:, 0], copied[:, 1]] -= _REPEATED_PHRASE
        for column, row in enumerate(rows):
            if self._owed[row]:
                press(by_token[:, column], self._owed[row], written[column], self._lengths[row], steering.end)
        total = by_token.logsumexp(0)
        chances = (by_token[steering.wording.steered] - total).exp().T.cpu()
        self._chances[rows] += chances * unwritten
        ends = (by_token[steering.end] - total).exp().cpu()[:, None]
        followed = (
            torch.cat([chances[:, :paired] / steering.common[:paired].exp(), ends, ends], 1) / pairs.exp()
        )
        steering.unbiased_pairs.index_add_(0, torch.from_numpy(leader), followed)
        steering.leaders.index_add_(0, torch.from_numpy(leader), torch.ones(len(rows), 1))
        return self._draw(by_token.T)

    def _repeats(self, written: Sequence[Ints]) -> tuple[Ints, Ints, Floats]:
        """Each token that a row has written, the row's place, and what writing it again costs."""
        size, owners = len(self._steering.place), np.repeat(np.arange(len(written)), list(map(len, written)))
        cells, counts = np.unique(owners * size + np.concatenate(written), return_counts=True)
        rare = self._steering.place[cells % size] >= min(_FREE_TO_REPEAT, self._steering.paired)
        return cells % size, cells // size, _REPEATED_TOKEN * rare * np.minimum(counts, 3)

    def _copies(self, rows: Ints, written: Sequence[Ints]) -> Ints:
        """Tokens that would go on with a phrase that the row has written before; each with its row."""
        found = []
        for index, (row, own) in enumerate(zip(rows, written, strict=True)):
            if len(last := tuple(own[-_PHRASE:].tolist())) == _PHRASE:
                self._phrases[row][last[:-1]].add(last[-1])
            found += [(token, index) for token in self._phrases[row].get(last[1 - _PHRASE :], ())]
        return np.array(found, np.int64).reshape(-1, 2)

    def finish(self, written: Sequence[Ints]) -> None:
        steering, weights = self._steering, self._steering.wording.weights
        steering.end_bias += _END_SLOPE / 2 * np.log((sum(map(len, written)) + 1) / self._lengths.sum())
        # With every rate met, too few rare tokens means that the common ones are repeated too often.
        rare = np.mean(steering.place[np.concatenate([[steering.end], *written])] >= steering.paired)
        steering.repeat_bias -= float(
            np.diff(special.logit(np.clip([rare, steering.wording.unpaired], 0.01, 0.99)))[0]
        )
        steering.repeat_bias = min(max(steering.repeat_bias, -3), 0)
        norms = [np.linalg.norm(weights[np.unique(own)]) or np.inf for own in written]
        expected = (
            self._chances
            * torch.from_numpy(np.outer(np.reciprocal(norms), weights[steering.wording.steered])).float()
        )
        # Temperature and top-p act after the biases. What they did shows in the tokens that were drawn.
        drawn = steering.wording.sets(written).sum(0)
        expected *= (torch.from_numpy(drawn).float() + 1) / (expected.sum(0) + 1)
        for own in self._conditions.T:
            steering.unbiased.index_add_(
                0,
                own,
                expected / (steering.common + steering.own[own]).clamp(-_MOST_BIAS, _MOST_BIAS).exp(),
            )
            steering.records.index_add_(0, own, torch.ones(len(own), 1))
