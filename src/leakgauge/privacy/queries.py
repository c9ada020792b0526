"""Every look at the private data, other than training, that may steer a run."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from leakgauge.privacy.census import LEAST_UNITS, Census, from_histogram, histogram
from leakgauge.privacy.gauges import Scores, best_advantage, clipped_gain
from leakgauge.privacy.plan import CountPlan, GaugePlan, LabelPlan
from leakgauge.privacy.randomness import SecretStream


@dataclass(frozen=True)
class Split:
    held_out: NDArray[np.bool_]
    audited: NDArray[np.bool_]  # the training units that the attacks score


def draw_split(units: int, holdout: float, audit_rate: float) -> Split:
    """Each unit is placed by its own coins, so adding one leaves the others where they were."""
    stream = SecretStream()
    held_out = stream.coins(units, holdout)
    return Split(held_out, ~held_out & stream.coins(units, audit_rate))


def noised_census(sizes: Sequence[int], plan: CountPlan) -> Census:
    """`sizes` holds each unit's number of records."""
    units = max(round(_noised(len(sizes), plan.noise_multiplier)), LEAST_UNITS)
    if plan.readings == 1:
        return Census(units)
    return from_histogram(
        units, [_noised(count, plan.noise_multiplier) for count in histogram(sizes)], plan.noise_multiplier
    )


def noised_labels(votes: Sequence[str], declared: Sequence[str], plan: LabelPlan) -> dict[str, float]:
    """`votes` holds one label for each unit. The answer is sorted, since the data's own order is private."""
    counts = Counter(votes)
    candidates = sorted(declared if plan.threshold is None else counts)
    noised = {label: _noised(counts[label], plan.noise_multiplier) for label in candidates}
    if plan.threshold is None:
        return {label: max(count, 0.0) for label, count in noised.items()}
    return {label: count for label, count in noised.items() if count > plan.threshold}


def noised_advantage(attacks: Iterable[tuple[Scores, Scores]], plan: GaugePlan) -> float:
    exact = best_advantage(attacks, plan.member_floor, plan.held_out_floor)
    return _noised(exact, plan.advantage_noise)


def noised_gain(gains: Scores, plan: GaugePlan) -> float:
    exact = clipped_gain(gains, plan.gain_clip, plan.held_out_floor)
    return _noised(exact, plan.gain_noise)


def _noised(value: float, deviation: float) -> float:
    return value + deviation * float(SecretStream().normals(1))
