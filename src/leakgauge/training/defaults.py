"""Default training settings, from the (noised) number of records and the noise.

`benchmarks/defaults.py` holds the experiments, and docs/benchmarks.md their results.
"""

import math

from leakgauge.privacy.plan import Plan

CLIP_NORM = 0.1
ORDINARY_BATCH_SIZE = 16


def schedule(records: int, batch_size: int | None, steps: int | None) -> tuple[int, int]:
    """The expected batch size and the number of steps; either may be given."""
    # Small data needs repeat visits to average out the noise; large data does not.
    visits = records * min(max(math.sqrt(4000 / records), 1), 2)
    usual_steps = max(16, round(math.sqrt(visits) / 2))
    batch_size = min(batch_size or math.ceil(visits / usual_steps), records)
    return batch_size, steps or math.ceil(visits / batch_size)


def private_learning_rate(plan: Plan, lora: bool) -> float:
    signal = math.sqrt(plan.steps) * plan.divisor / plan.noise_multiplier
    return (0.04 if lora else 0.004) * min(1, signal / 200) / math.sqrt(plan.steps)


def ordinary_learning_rate(lora: bool) -> float:
    return 1e-3 if lora else 2e-4
