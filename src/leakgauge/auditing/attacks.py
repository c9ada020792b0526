"""Membership attacks on stored token statistics. A higher score says "member".

A unit's score is the mean of its records'. It uses those records and the two models alone, which the
privacy gauge relies on.
"""

import zlib
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from leakgauge.lm.stats import TokenStats
from leakgauge.privacy.gauges import Scores

ATTACKS = ("loss", "zlib", "reference", "min_k", "min_k_pp", "ez_mia")


def attack_scores(
    target: TokenStats, reference: TokenStats, texts: Sequence[str], owner: NDArray[np.int64]
) -> dict[str, Scores]:
    """`reference` is the base model's pass over the same tokens, `texts` what they spell, `owner` whose."""
    scores = (
        -target.loss,  # Yeom et al. 2018
        -target.loss / [len(zlib.compress(text.encode())) for text in texts],  # Carlini et al. 2021
        reference.loss - target.loss,
        _lowest_fifth(target, target.log_prob),  # Shi et al. 2024
        _lowest_fifth(target, (target.log_prob - target.mean) / np.maximum(target.std, 1e-4)),  # Zhang 2025
        _ez_mia(target, reference),
    )
    return {
        name: np.nan_to_num(unit_means(s, owner), nan=-np.inf)
        for name, s in zip(ATTACKS, scores, strict=True)
    }


def unit_means(values: Scores, owner: NDArray[np.int64]) -> Scores:
    means: Scores = np.bincount(owner, values) / np.bincount(owner)
    return means


def _lowest_fifth(stats: TokenStats, values: NDArray[np.floating]) -> Scores:
    kept = np.maximum(stats.counts // 5, 1)
    ordered = values[np.lexsort((values, stats.record))]
    return stats.sum(np.where(stats.position < kept[stats.record], ordered, 0)) / kept


def _ez_mia(target: TokenStats, reference: TokenStats) -> Scores:
    """Ilić et al. 2026: of the movement at tokens that the model gets wrong, the share that is upward.

    P / (P + N) ranks as their P / N does, and is defined for records with no wrong token.
    """
    wrong = ~target.top1 & (target.position > 0)
    shift = np.where(wrong, target.log_prob - reference.log_prob, 0)
    up, moved = target.sum(np.maximum(shift, 0)), target.sum(np.abs(shift))
    unmoved: Scores = np.where(target.sum(wrong) == 0, 1.0, 0.5)
    return np.divide(up, moved, out=unmoved, where=moved != 0)
