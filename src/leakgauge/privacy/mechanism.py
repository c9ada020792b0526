"""One DP-SGD step. Sampling, clipping and noise happen in one call, and only the noised mean leaves."""

from collections.abc import Callable, Iterable, Sequence
from typing import Protocol

import numpy as np
import torch

from leakgauge.privacy.plan import Plan
from leakgauge.privacy.precision import full_precision
from leakgauge.privacy.randomness import SecretStream


class UnitGradients(Protocol):
    """A few gradients that are clipped apart, each of which depends on its own records alone."""

    @property
    def margin(self) -> float:
        """The share of the clip norm that is kept in reserve for rounding."""

    def __len__(self) -> int: ...

    def norms(self) -> torch.Tensor: ...

    def add_to(self, total: torch.Tensor, weights: torch.Tensor) -> None:
        """Add the weighted gradients to the flat `total`. Weight 0 adds nothing, even to a NaN gradient."""


Draws = Sequence[Sequence[int]]  # record numbers, in the groups that are clipped together
GradientSource = Callable[[Draws], Iterable[UnitGradients]]  # the gradient of each group's mean loss


def clip_factors(norms: torch.Tensor, bound: float) -> torch.Tensor:
    return torch.where(norms.isfinite(), (bound / norms).clamp(max=1), 0)


def clipped_sum(batches: Iterable[UnitGradients], clip_norm: float, total: torch.Tensor) -> None:
    total.zero_()
    for batch in batches:
        batch.add_to(total, clip_factors(batch.norms(), clip_norm / (1 + batch.margin)))
        del batch  # or it would stay in memory while the next one is computed


class Mechanism:
    """Runs a plan for no more steps than it accounts for. `sizes` holds each privacy unit's number of
    records, which are numbered unit after unit.
    """

    def __init__(self, plan: Plan, sizes: Sequence[int]) -> None:
        self._plan = plan
        self._sizes = np.asarray(sizes, np.int64)
        self._starts = self._sizes.cumsum() - self._sizes
        place = np.arange(self._sizes.sum()) - np.repeat(self._starts, self._sizes)
        self._kept = np.flatnonzero(place < plan.cap)
        self._steps_left = plan.steps
        self._stream = SecretStream()

    @full_precision()
    def step(self, gradients: GradientSource, total: torch.Tensor) -> None:
        """Write the next noised mean gradient into the flat tensor `total`."""
        if total.dtype not in (torch.float32, torch.float64):
            raise TypeError("sums and noise must be float32 or wider")
        if self._steps_left == 0:
            raise RuntimeError("the plan's steps are spent")
        self._steps_left -= 1
        plan = self._plan
        clipped_sum(gradients(self._draw()), plan.clip_norm, total)
        # On a CPU, blocks that stay in cache are fastest; on a GPU, few launches are.
        for block in total.split(1 << 17 if total.is_cpu else 1 << 24):
            noise = self._stream.normals(len(block), block.device)
            # Added in float64 and rounded once, so that the low bits do not betray the sum.
            block.copy_(noise.mul_(plan.noise_multiplier * plan.clip_norm).add_(block).div_(plan.divisor))

    def _draw(self) -> list[list[int]]:
        """The step's records, in the groups that are clipped together."""
        plan, stream = self._plan, self._stream
        if plan.method != "uls":  # each unit's first `cap` records, on a coin each
            return [
                [record] for record in self._kept[stream.coins(len(self._kept), plan.sampling_rate)].tolist()
            ]
        users = np.flatnonzero(stream.coins(len(self._sizes), plan.sampling_rate))
        return [
            (self._starts[u] + stream.words(int(self._sizes[u])).argsort()[: plan.cap]).tolist()
            for u in users
        ]
