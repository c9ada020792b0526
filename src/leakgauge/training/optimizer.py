"""What a step's gradient does to the weights."""

from collections.abc import Iterable
from typing import Any

import torch

from leakgauge.privacy.plan import Plan
from leakgauge.training.recipe import Ordinary

_LIMIT = 2  # deviations of the noise; few coordinates pass it, and a full step in those would overshoot


class NoiseScaledDescent(torch.optim.Optimizer):
    """Moves each weight by the rate times its gradient, counted in deviations of the noise.

    Under noise, Adam's second average is only a poor estimate of that known deviation, and its momentum
    lets the first steps outweigh the last, which cost as much privacy. This keeps neither in memory.
    """

    def __init__(self, weights: Iterable[torch.Tensor], rate: float, plan: Plan) -> None:
        super().__init__(weights, {"lr": rate})
        self._noise = plan.noise_multiplier * plan.clip_norm / plan.divisor

    def step(self, closure: Any = None) -> Any:
        (group,), limit = self.param_groups, _LIMIT * self._noise
        for weight in group["params"]:
            weight.data.sub_(weight.grad.clamp_(-limit, limit), alpha=group["lr"] / self._noise)


def optimizer_for(
    plan: Plan | Ordinary, weights: Iterable[torch.Tensor], rate: float
) -> torch.optim.Optimizer:
    if isinstance(plan, Plan):
        return NoiseScaledDescent(weights, rate, plan)
    return torch.optim.Adam(weights, rate, fused=True)
