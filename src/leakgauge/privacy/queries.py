"""Every look at the private data, other than training, that may steer a run."""

import math
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy import sparse

from leakgauge.privacy.census import (
    LEAST_UNITS,
    TOKENS_A_SIZE,
    Census,
    from_histogram,
    histogram,
    mean_length,
)
from leakgauge.privacy.gauges import Scores, best_advantage, clipped_gain
from leakgauge.privacy.plan import CountPlan, GaugePlan, Spend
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


def noised_census(sizes: Sequence[int], plan: CountPlan, lengths: Sequence[float] = ()) -> Census:
    """`sizes` holds each unit's number of records, and `lengths` the tokens in its mean record."""
    noise = plan.noise_multiplier

    def noised_histogram(values: Sequence[float]) -> list[float]:
        return [_noised(count, noise) for count in histogram(values)]

    census = Census(max(round(_noised(len(sizes), noise)), LEAST_UNITS))
    if plan.readings > 1 + plan.lengths:
        census = from_histogram(census.units, noised_histogram(sizes), noise)
    if not plan.lengths:
        return census
    return replace(census, tokens=mean_length(noised_histogram([n / TOKENS_A_SIZE for n in lengths]), noise))


def noised_keys(votes: Iterable[str], declared: Sequence[str], spend: Spend) -> dict[str, float]:
    """A unit has a vote for each step of the spend. The answer is sorted: the data's order is private."""
    counts = Counter(votes)
    candidates = sorted(declared if spend.threshold is None else counts)
    exact = np.array([counts[key] for key in candidates], np.float64)
    noised = dict(zip(candidates, blurred(exact, spend.event.noise_multiplier).tolist(), strict=True))
    if spend.threshold is None:
        return {key: max(count, 0.0) for key, count in noised.items()}
    return {key: count for key, count in noised.items() if count > spend.threshold}


def noised_scores(scores: Scores, noise: float) -> Scores:
    """A unit may move every score by 1."""
    return blurred(scores, noise * math.sqrt(len(scores)))


def blurred(values: NDArray[np.float64], noise: float) -> NDArray[np.float64]:
    noised: NDArray[np.float64] = values + noise * SecretStream().normals(len(values)).numpy()
    return noised


def at_norm_one(rows: Any) -> Any:
    """Sparse rows. One that is zero, or not finite, comes out empty."""
    rows = sparse.csr_array(rows, dtype=np.float64, copy=True)
    rows.sum_duplicates()
    norms = np.repeat(np.sqrt(rows.power(2).sum(1)), np.diff(rows.indptr))
    usable = np.isfinite(norms) & (norms > 1e-100)
    rows.data = np.divide(rows.data, norms, out=np.zeros_like(norms), where=usable)
    return rows


def noised_sum(units: Any, noise: float) -> NDArray[np.float64]:
    """`units` has a sparse row for each unit's whole contribution, and a column for each candidate."""
    return blurred(at_norm_one(units).sum(0), noise)


def noised_advantage(attacks: Iterable[tuple[Scores, Scores]], plan: GaugePlan) -> float:
    exact = best_advantage(attacks, plan.member_floor, plan.held_out_floor)
    return _noised(exact, plan.advantage_noise)


def noised_gain(rivals: Iterable[Scores], plan: GaugePlan) -> float:
    """The gain over the best of several rivals. A unit moves the least mean no more than it moves any one."""
    return _noised(
        min(clipped_gain(gains, plan.gain_clip, plan.held_out_floor) for gains in rivals), plan.gain_noise
    )


def noised_shares(hits: NDArray[np.float64], floor: int, noise: float) -> list[float]:
    """The mean of each row, whose columns are units, from 0 to 1."""
    means = hits.clip(0, 1).sum(1) / max(hits.shape[1], floor)
    return list(noised_scores(means, noise / floor).clip(0, 1).tolist())


def _noised(value: float, deviation: float) -> float:
    return value + deviation * float(SecretStream().normals(1))
