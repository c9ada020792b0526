"""Membership attacks on stored token statistics. A higher score says "member".

A unit's score is the mean of its records'. It uses those records and the two models alone, which the
privacy gauge relies on.
"""

import zlib

import numpy as np
from numpy.typing import NDArray

from leakgauge.auditing.sample import Sample
from leakgauge.models.stats import Passes, TokenStats
from leakgauge.privacy.gauges import Scores

ONE_PASS = ("loss", "zlib", "min_k", "min_k_pp")  # these need no base model
_WINDOWS = (2, 3, 4, 6, 9, 13, 18, 25, 32, 40)


def attack_scores(passes: Passes, sample: Sample) -> dict[str, Scores]:
    target, base = passes.target, passes.base
    min_k_pp = _min_k_pp(target)
    scores = {
        "loss": -target.loss,  # Yeom et al. 2018
        "zlib": -target.loss / [len(zlib.compress(text.encode())) for text in sample.texts],  # Carlini 2021
        "min_k": _lowest_fifth(target, target.log_prob),  # Shi et al. 2024
        "min_k_pp": min_k_pp,
        "reference": base.loss - target.loss,
        "calibrated_min_k_pp": min_k_pp - _min_k_pp(base),  # Ran et al. 2025
        "ez_mia": _ez_mia(passes),
        "wbc": _wbc(passes),
        "info_rmia": target.sum(passes.shift + passes.divergence) / target.counts,  # Tao and Shokri 2026
    }
    if sample.unit == "user":  # Kandpal et al. 2024: the ratio of whole texts' likelihoods
        scores["user_inference"] = target.sum(passes.shift)
    return {name: sample.by_unit(values) for name, values in scores.items()}


def recall(plain: TokenStats, prefixed: TokenStats, sample: Sample) -> Scores:
    """Xie et al. 2024: a prefix of non-members hurts a member's likelihood more than another record's."""
    return sample.by_unit(prefixed.loss / np.maximum(plain.loss, 1e-6))


def reference_attacks(target: Scores, references: Scores, trained: NDArray[np.bool_]) -> dict[str, Scores]:
    """Online LiRA and RMIA, on units' mean log-probabilities. Each row of `references` is one model's,
    and `trained` marks the half of the models that saw each unit.
    """
    densities, means = [], []
    for side in (trained, ~trained):
        values = references.T[side.T].reshape(len(target), -1)
        # One spread for all units, since a few models cannot give each its own (Carlini et al. 2022).
        spread = float(np.sqrt(values.var(1, ddof=1).mean())) + 1e-9 if values.shape[1] > 1 else 1.0
        densities.append(-(((target - values.mean(1)) / spread) ** 2) / 2 - np.log(spread))
        means.append(np.exp(values).mean(1))
    # RMIA's last step, a comparison with a population, keeps this order and only adds ties.
    rmia = target - np.log((means[0] + means[1]) / 2)  # Zarifzadeh et al. 2024
    return {"lira": densities[0] - densities[1], "rmia": rmia}


def _lowest_fifth(stats: TokenStats, values: NDArray[np.floating]) -> Scores:
    kept = np.maximum(stats.counts // 5, 1)
    ordered = values[np.lexsort((values, stats.record))]
    return stats.sum(np.where(stats.position < kept[stats.record], ordered, 0)) / kept


def _min_k_pp(stats: TokenStats) -> Scores:
    """Zhang et al. 2025."""
    return _lowest_fifth(stats, (stats.log_prob - stats.mean) / np.maximum(stats.std, 1e-4))


def _ez_mia(passes: Passes) -> Scores:
    """Ilić et al. 2026: of the movement at tokens that the model gets wrong, the share that is upward.

    P / (P + N) ranks as their P / N does, and is defined for records with no wrong token. The small
    term breaks ties among those that moved only upward, which would else leave no hit at 1% false.
    """
    target = passes.target
    wrong = ~target.top1 & (target.position > 0)
    shift = np.where(wrong, passes.shift, 0)
    up, moved = target.sum(np.maximum(shift, 0)), target.sum(np.abs(shift))
    unmoved: Scores = np.where(target.sum(wrong) == 0, 1.0, 0.5)
    return np.divide(up, moved + 1e-9, out=unmoved, where=moved != 0)


def _wbc(passes: Passes) -> Scores:
    """Chen et al. 2026: the share of sliding windows that tuning made likelier, over ten widths."""
    stats, shift = passes.target, passes.shift
    left = stats.counts[stats.record] - stats.position
    # Windows grow a token at a time. A running total over all records would let one round another.
    sums, shares = shift.astype(np.float64), []
    for width in range(2, _WINDOWS[-1] + 1):
        sums += np.where(left >= width, np.roll(shift, 1 - width), 0)
        if width in _WINDOWS:
            whole = (left >= width) | (stats.position == 0)  # a shorter record is one window
            shares.append(stats.sum(whole & (sums > 0)) / stats.sum(whole))
    mean: Scores = np.mean(shares, axis=0)
    return mean
