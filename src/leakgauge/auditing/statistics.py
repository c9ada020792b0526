"""Scores to estimates with 95% intervals. Nothing here sees a model."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from scipy import stats

from leakgauge.privacy.gauges import Scores, best_advantage, hits

ALPHA = 0.05
# Cross-fitting counts each pair of units twice, once with either as the teacher.
FITTED_VARIANCE = 2
_Z = float(stats.norm.isf(ALPHA / 2))


@dataclass(frozen=True)
class Estimate:
    """A measurement, never a proof."""

    value: float
    low: float
    high: float


@dataclass(frozen=True)
class AttackResult:
    auc: Estimate
    tpr_at_1pct: Estimate
    roc: tuple[tuple[float, float], ...]  # (false, true) positive rates


def sampling_deviation(members: int, non_members: int) -> float:
    """The largest standard deviation that one threshold's advantage can have."""
    return math.sqrt(1 / members + 1 / non_members) / 2


def advantage_margins(
    members: int, non_members: int, attacks: int, alpha: float, noise: float = 0.0
) -> tuple[float, float]:
    """How far below and above a measured best advantage the true best may lie, each at level alpha.

    Upwards only the truly best threshold matters, so no search needs correcting. Downwards the search
    over thresholds (one-sided Kolmogorov-Smirnov) and over attacks (Bonferroni) does.
    """
    deviation = sampling_deviation(members, non_members)
    part = alpha / 2 if noise else alpha
    below = deviation * math.sqrt(2 * math.log(attacks / part)) + noise * float(stats.norm.isf(part))
    return below, math.hypot(deviation, noise) * float(stats.norm.isf(alpha))


def around(value: float, below: float, above: float) -> Estimate:
    """An estimate of an advantage, which lies between 0 and 1."""
    return Estimate(*(min(max(x, 0.0), 1.0) for x in (value, value - below, value + above)))


def advantage(attacks: Mapping[str, tuple[Scores, Scores]]) -> Estimate:
    """True minus false positive rate, for the best attack at its best threshold."""
    members, non_members = map(len, next(iter(attacks.values())))
    margins = advantage_margins(members, non_members, len(attacks), ALPHA / 2)
    return around(best_advantage(attacks.values(), 1, 1), *margins)


def auc(members: Scores, non_members: Scores, fitted: bool = False) -> Estimate:
    """A Wilson interval at DeLong's variance, which keeps a width near 0 and 1."""
    placements = [
        (np.searchsorted(np.sort(others), own, "left") + np.searchsorted(np.sort(others), own, "right"))
        / (2 * len(others))
        for own, others in ((members, non_members), (non_members, members))
    ]
    value = float(placements[0].mean())
    variance = sum(float(p.var(ddof=1)) / len(p) for p in placements)
    size = value * (1 - value) / variance if variance else min(len(members), len(non_members))
    size /= FITTED_VARIANCE if fitted else 1
    centre = (value + _Z**2 / (2 * size)) / (1 + _Z**2 / size)
    half = _Z * math.sqrt(value * (1 - value) / size + _Z**2 / (4 * size**2)) / (1 + _Z**2 / size)
    return Estimate(value, max(min(centre - half, value), 0.0), min(max(centre + half, value), 1.0))


def tpr_at(members: Scores, non_members: Scores, fpr: float) -> Estimate:
    """The interval covers the uncertainty of the threshold as well as that of the rate."""
    descending, tail = np.sort(non_members)[::-1], ALPHA / 4

    def true_hits(false_hits: float) -> int:
        if not 0 <= false_hits < len(descending):
            return 0 if false_hits < 0 else len(members)
        return int((members > descending[int(false_hits)]).sum())

    def interval(count: int) -> tuple[float, float]:
        low, high = stats.binomtest(count, len(members)).proportion_ci(1 - 2 * tail)
        return float(low), float(high)

    fewest, most = (float(stats.binom.ppf(p, len(descending), fpr)) for p in (tail, 1 - tail))
    value = true_hits(math.floor(fpr * len(descending))) / len(members)
    return Estimate(value, interval(true_hits(fewest - 1))[0], interval(true_hits(most))[1])


def share(count: int, total: int) -> Estimate:
    low, high = stats.binomtest(count, total).proportion_ci(1 - ALPHA, "wilson")
    return Estimate(count / total, float(low), float(high))


def attack_result(members: Scores, non_members: Scores, fitted: bool = False) -> AttackResult:
    true, false = hits(members, non_members)
    steps = np.unique(np.geomspace(1, len(non_members), 60).round())
    points = np.unique(np.searchsorted(false, steps, "right") - 1)
    roc = tuple((float(false[i] / len(non_members)), float(true[i] / len(members))) for i in points)
    return AttackResult(auc(members, non_members, fitted), tpr_at(members, non_members, 0.01), roc)


def perplexity(losses: Scores, counts: NDArray[np.int64]) -> Estimate:
    """Per token, from units' mean losses. Units, not tokens, are the independent draws."""
    mean = float(np.average(losses, weights=counts))
    error = float(stats.sem((losses - mean) * counts) / counts.mean())
    half = float(stats.t.isf(ALPHA / 2, len(losses) - 1)) * error
    # A wrecked model's perplexity must still be a number that JSON can hold.
    return Estimate(*(math.exp(x if x < 100 else 100) for x in (mean, max(mean - half, 0), mean + half)))
