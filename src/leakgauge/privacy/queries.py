"""Every look at the private data, other than training, that may steer a run."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from leakgauge.privacy.gauges import Scores, best_advantage, clipped_gain
from leakgauge.privacy.plan import CountPlan, GaugePlan
from leakgauge.privacy.randomness import SecretStream


@dataclass(frozen=True)
class Split:
    held_out: NDArray[np.bool_]
    audited: NDArray[np.bool_]  # the training records that the attacks score


def draw_split(units: int, holdout: float, audit_rate: float) -> Split:
    """Each unit is placed by its own coins, so adding one leaves the others where they were."""
    stream = SecretStream()
    held_out = stream.coins(units, holdout)
    return Split(held_out, ~held_out & stream.coins(units, audit_rate))


def noised_count(units: int, plan: CountPlan) -> int:
    return round(_noised(units, plan.noise_multiplier))


def noised_advantage(attacks: Iterable[tuple[Scores, Scores]], plan: GaugePlan) -> float:
    exact = best_advantage(attacks, plan.member_floor, plan.held_out_floor)
    return _noised(exact, plan.advantage_noise)


def noised_gain(gains: Scores, plan: GaugePlan) -> float:
    exact = clipped_gain(gains, plan.gain_clip, plan.held_out_floor)
    return _noised(exact, plan.gain_noise)


def _noised(value: float, deviation: float) -> float:
    return value + deviation * float(SecretStream().normals(1))
