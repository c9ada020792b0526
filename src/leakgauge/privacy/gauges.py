"""The exact statistics behind the two gauges. `queries` releases them with noise."""

from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray

Scores = NDArray[np.float64]


def hits(members: Scores, non_members: Scores) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """True and false hits at every threshold, strictest first. Tied scores move together."""
    thresholds = np.unique(np.concatenate([members, non_members]))[::-1]
    true, false = (
        np.concatenate([[0], len(scores) - np.searchsorted(np.sort(scores), thresholds)])
        for scores in (members, non_members)
    )
    return true, false


def best_advantage(attacks: Iterable[tuple[Scores, Scores]], member_floor: int, held_out_floor: int) -> float:
    """The maximum over attacks and thresholds. One unit moves it by at most 1 / the smaller floor."""
    best = 0.0
    for members, non_members in attacks:
        true, false = hits(members, non_members)
        gaps = true / max(len(members), member_floor) - false / max(len(non_members), held_out_floor)
        best = max(best, float(gaps.max()))
    return best


def clipped_gain(gains: Scores, clip: float, floor: int) -> float:
    """The mean of the clipped gains. One unit moves it by at most 2 * clip / (floor + 1)."""
    return float(np.clip(np.nan_to_num(gains, nan=-clip), -clip, clip).sum() / max(len(gains), floor))
