"""Default training settings, from the (noised) number of records and the noise.

`benchmarks/defaults.py` holds the experiments, and docs/benchmarks.md their results.
"""

import math

from leakgauge.privacy.plan import Plan
from leakgauge.training.recipe import Ordinary

CLIP_NORM = 0.1
ORDINARY_BATCH_SIZE = 16


def schedule(records: int, batch_size: int | None, steps: int | None) -> tuple[int, int]:
    """The expected batch size and the number of steps; either may be given."""
    # Small data needs repeat visits to average out the noise; large data does not.
    visits = records * min(max(math.sqrt(4000 / records), 1), 4)
    # Few large batches get more signal from a budget than many small ones.
    usual_steps = max(4, round(visits ** (2 / 3) / 18))
    batch_size = min(batch_size or math.ceil(visits / usual_steps), records)
    return batch_size, steps or math.ceil(visits / batch_size)


def most_noise(lora: bool) -> float:
    """A cap on the noise tolerance: past it, a robust model would drift too far from what it knew."""
    return 0.0185 if lora else 0.005


def learning_rate(plan: Plan | Ordinary, lora: bool, tolerance: float) -> float:
    """`tolerance` is the deviation of weight noise that the model bears."""
    if isinstance(plan, Ordinary):
        return tolerance / (18 if lora else 10)
    signal = math.sqrt(plan.steps) * plan.divisor / plan.noise_multiplier
    share = min(1, math.sqrt(signal / 100))  # with less signal, going further adds only noise
    if lora:  # with a strong signal, adapters forget general text long before they stop gaining
        share *= min(1, (200 / signal) ** 0.2)
    # Under Adam with a linear decay, noise moves each weight by about rate · √(steps / 3).
    return share * tolerance / math.sqrt(plan.steps / 3)
