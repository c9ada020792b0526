"""Default training settings, from the (noised) number of records and the noise.

`benchmarks/defaults.py` and `user_norms.py` hold the experiments, and docs/defaults.md their results.
"""

import math

import numpy as np
from numpy.typing import ArrayLike, NDArray

from leakgauge.privacy.plan import Method, Plan
from leakgauge.training.recipe import Ordinary

ORDINARY_BATCH_SIZE = 16
_CLIP_NORM = 0.1
# Between the gradients of one user's records. It is measured on public text, so it costs no privacy.
_CORRELATION = 0.2


def schedule(
    units: int, records: int, batch_size: int | None, steps: int | None, epochs: float | None = None
) -> tuple[int, int]:
    """The expected records a step and the number of steps; either may be given."""
    # Few large batches get more signal from a budget than many small ones, and the signal is in the units.
    usual_steps = max(4, round((units * (epochs or usual_epochs(units))) ** (2 / 3) / 18))
    visits = records * (epochs or usual_epochs(records))
    batch_size = batch_size or min(math.ceil(visits / (steps if steps and epochs else usual_steps)), records)
    return batch_size, steps or math.ceil(visits / min(batch_size, records))


def usual_epochs(records: int) -> float:
    """Small data needs repeat visits to average out the noise; large data does not."""
    return min(max(math.sqrt(4000 / records), 1), 4)


def average_norm(records: ArrayLike) -> NDArray[np.float64]:
    """L(G) / L(1): the norm of the average gradient of one user's G records, over that of one record's."""
    return np.sqrt(_CORRELATION + (1 - _CORRELATION) / np.asarray(records, np.float64))


def clip_norm(method: Method | None, cap: int) -> float:
    return _CLIP_NORM * _clipped_norm(method, cap)


def _clipped_norm(method: Method | None, cap: int) -> float:
    return float(average_norm(cap)) if method == "uls" else 1.0


def most_noise(lora: bool) -> float:
    """A cap on the noise tolerance: past it, a robust model would drift too far from what it knew."""
    return 0.0185 if lora else 0.005


def learning_rate(plan: Plan | Ordinary, lora: bool, tolerance: float) -> float:
    """`tolerance` is the deviation of weight noise that the model bears."""
    if isinstance(plan, Ordinary):
        return tolerance / (18 if lora else 10)
    signal = (
        math.sqrt(plan.steps) * plan.divisor / plan.noise_multiplier / _clipped_norm(plan.method, plan.cap)
    )
    share = min(1, math.sqrt(signal / 100))  # with less signal, going further adds only noise
    if lora:  # with a strong signal, adapters forget general text long before they stop gaining
        share *= min(1, (200 / signal) ** 0.2)
    # With a linear decay, noise moves each weight by about rate · √(steps / 3).
    return share * tolerance / math.sqrt(plan.steps / 3)
