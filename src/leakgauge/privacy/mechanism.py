"""One DP-SGD step. Sampling, clipping and noise happen in one call, and only the noised mean leaves."""

import math
from collections.abc import Callable, Iterable, Sequence
from itertools import chain
from typing import Protocol

import numpy as np
import torch

from leakgauge.privacy.plan import Plan
from leakgauge.privacy.randomness import SecretStream


class UnitGradients(Protocol):
    """The gradients of a few privacy units, each of which depends on its own unit alone."""

    @property
    def margin(self) -> float:
        """The share of the clip norm that is kept in reserve for rounding."""

    def __len__(self) -> int: ...

    def norms(self) -> torch.Tensor: ...

    def add_to(self, total: torch.Tensor, weights: torch.Tensor) -> None:
        """Add the weighted gradients to the flat `total`. Weight 0 adds nothing, even to a NaN gradient."""


GradientSource = Callable[[Sequence[int]], Iterable[UnitGradients]]


def clip_factors(norms: torch.Tensor, bound: float) -> torch.Tensor:
    return torch.where(norms.isfinite(), (bound / norms).clamp(max=1), 0)


def clipped_sum(batches: Iterable[UnitGradients], clip_norm: float, total: torch.Tensor) -> None:
    total.zero_()
    for batch in batches:
        batch.add_to(total, clip_factors(batch.norms(), clip_norm / (1 + batch.margin)))
        del batch  # or it would stay in memory while the next one is computed


class Mechanism:
    """Runs a plan over `units` privacy units, for no more steps than the plan accounts for.

    Adding a unit changes the shapes of its neighbours' batches, and so how their gradients round. To keep
    that within the clipping margin, each unit falls into a cell of `cell_size` units on average, by its
    own coin, and is batched only with that cell.
    """

    def __init__(self, plan: Plan, units: int, cell_size: int | None = None) -> None:
        self._cells = math.ceil(plan.divisor / cell_size) if cell_size else 1
        self._plan = plan
        self._units = units
        self._steps_left = plan.steps
        self._stream = SecretStream()

    def step(self, gradients: GradientSource, total: torch.Tensor) -> None:
        """Write the next noised mean gradient into the flat tensor `total`."""
        if total.dtype not in (torch.float32, torch.float64):
            raise TypeError("sums and noise must be float32 or wider")
        if self._steps_left == 0:
            raise RuntimeError("the plan's steps are spent")
        self._steps_left -= 1
        plan = self._plan
        drawn = np.flatnonzero(self._stream.coins(self._units, plan.sampling_rate))
        cell = self._stream.words(len(drawn)) % self._cells
        batches = chain.from_iterable(gradients(drawn[cell == c].tolist()) for c in range(self._cells))
        clipped_sum(batches, plan.clip_norm, total)
        # On a CPU, blocks that stay in cache are fastest; on a GPU, few transfers are.
        for block in total.split(1 << 17 if total.is_cpu else 1 << 21):
            noise = self._stream.normals(len(block), block.device)
            # Added in float64 and rounded once, so that the low bits do not betray the sum.
            block.copy_(noise.mul_(plan.noise_multiplier * plan.clip_norm).add_(block).div_(plan.divisor))
