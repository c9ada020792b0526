"""Whether any of several scores tells members from non-members, with one error rate for all of them."""

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from scipy import stats

from leakgauge.auditing.statistics import FITTED_VARIANCE
from leakgauge.privacy.gauges import Scores

# With no leak, a whole audit raises a false alarm at most as often as these add up to.
ATTACK_ALPHA, CONTROL_ALPHA, EXTRACTION_ALPHA = 0.025, 0.015, 0.01
_SHUFFLES = 999
_TOPS = (0.005, 0.02)  # a few fully exposed members barely move the AUC


@dataclass(frozen=True)
class Detection:
    detected: bool
    p_value: float
    detectable_auc: float  # an attack this strong is detected four times in five


def detect(
    scores: Mapping[str, Scores], member: NDArray[np.bool_], alpha: float, fitted: Collection[str]
) -> Detection:
    """A permutation test of the largest of all statistics: each score's rank sum, and its top few units.

    Shuffling the labels keeps the ties and the overlap between attacks, so the search costs only what it
    must. `fitted` names the scores that were cross-fitted to these labels.
    """
    size, members = len(member), int(member.sum())
    columns, spreads = [], []
    for name, values in scores.items():
        ranks = stats.rankdata(values)
        columns += [ranks, *(ranks > size - max(top * size, 8) for top in _TOPS)]
        spreads += [math.sqrt(FITTED_VARIANCE) if name in fitted else 1] * (1 + len(_TOPS))
    weights = np.stack(columns, axis=1)
    weights -= weights.mean(0)
    weights /= np.maximum(weights.std(0), 1e-12) * math.sqrt(members * (size - members) / (size - 1))
    observed = float((member @ weights / spreads).max())
    generator = np.random.default_rng(0)
    shuffled = np.concatenate(
        [
            (generator.permuted(np.tile(member, (27, 1)), axis=1) @ weights).max(1)
            for _ in range(_SHUFFLES // 27)
        ]
    )
    p_value = (1 + int((shuffled >= observed - 1e-9).sum())) / (1 + len(shuffled))
    deviation = math.sqrt((size + 1) / (12 * members * (size - members)))
    needed = max(float(np.quantile(shuffled, 1 - alpha)), float(stats.norm.isf(alpha)))
    return Detection(p_value <= alpha, p_value, min(0.5 + (needed + 0.84) * deviation, 1))
