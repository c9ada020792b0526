"""Our own attacks, which learn from the per-token statistics.

Most of a token's shift comes from the model learning the subject and the style, which helps non-members as
much as members. Both attacks look for what is left.
"""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy import special, stats
from sklearn.ensemble import HistGradientBoostingRegressor
from sklearn.linear_model import Ridge, RidgeCV
from sklearn.model_selection import StratifiedKFold, cross_val_predict
from sklearn.preprocessing import StandardScaler

from leakgauge.auditing.sample import Sample
from leakgauge.models.stats import Passes
from leakgauge.privacy.gauges import Scores

_FITTED_TOKENS = 200_000
_TRUST = 3  # how much more weight the residuals get than a single attack, until the labels say otherwise


def combined(scores: Mapping[str, Scores], passes: Passes, sample: Sample) -> Scores:
    """Residual shifts and the single attacks, weighed by a cross-fitted ridge regression."""
    residual, seen = _residual(passes, sample)
    views = (residual, residual / (1 + 2 * seen), np.maximum(residual, 0) - np.maximum(residual, 0).mean())
    own = [sample.by_unit(passes.target.sum(view) / np.sqrt(passes.target.counts)) for view in views]
    ranks = stats.rankdata(np.stack([*own, *scores.values()], axis=1), axis=0)
    features = special.ndtri(ranks / (len(ranks) + 1))
    features[:, : len(own)] *= _TRUST
    return cross_fit(RidgeCV(np.geomspace(10, 10_000, 4)), features, sample.member)


def cross_fit(model: Any, features: Any, member: NDArray[np.bool_]) -> Scores:
    """Each unit is scored by a model that never saw its label."""
    folds = StratifiedKFold(min(5, int(np.bincount(member).min())), shuffle=True, random_state=0)
    return np.asarray(cross_val_predict(model, features, member, cv=folds.split(member, member)), np.float64)


def _residual(passes: Passes, sample: Sample) -> tuple[Scores, Scores]:
    """Each token's shift, less what its context and other units' like tokens predict. No label is used.

    Also how often other units have the same pair of tokens, on a log scale.
    """
    target, base, shift = passes.target, passes.base, _finite(passes.shift)
    token, unit = sample.tokens.astype(np.int64), sample.owner[target.record]
    previous = np.where(target.position > 0, np.roll(token, 1) + 1, 0)
    columns: list[NDArray[Any]] = [
        base.log_prob,
        base.mean,
        base.std,
        target.mean,
        target.std,
        passes.divergence,
        target.position,
    ]
    for key in (token, previous, previous << 32 | token):
        columns += _among_others(key, unit, shift - shift.mean())
    features = _finite(np.stack(columns, axis=1, dtype=np.float32))
    model = HistGradientBoostingRegressor(
        learning_rate=0.15, max_iter=60, max_leaf_nodes=16, min_samples_leaf=100, early_stopping=False
    )
    fitted = np.random.default_rng(0).permutation(len(shift))[:_FITTED_TOKENS]
    return shift - model.fit(features[fitted], shift[fitted]).predict(features), columns[-1]


def _among_others(key: NDArray[np.int64], unit: NDArray[np.int64], values: Scores) -> list[Scores]:
    """Over other units' tokens with the same key: their shrunk mean value, and the log of their number."""
    group = np.unique(key, return_inverse=True)[1]
    own = np.unique(group << 32 | unit, return_inverse=True)[1]
    total, count = (np.bincount(group, w)[group] - np.bincount(own, w)[own] for w in (values, None))
    return [total / (count + 1), np.log1p(count)]


def transferred(passes: Passes, sample: Sample) -> Callable[[Passes, Sample], Scores]:
    """An attack fitted on one model and sample, for others. It scores a unit from that unit alone."""
    scaler, ridge = StandardScaler(), Ridge(len(sample.member) / 2)
    ridge.fit(scaler.fit_transform(_scale_free(passes, sample)), sample.member[sample.owner])
    # Not a matrix product, whose rounding of a row depends on the row's place.
    return lambda other, units: units.by_unit(
        (_scale_free(other, units) * ridge.coef_ / scaler.scale_).sum(1)
    )


def _scale_free(passes: Passes, sample: Sample) -> Scores:
    """Features of each record that do not depend on how far the tuning went, which differs between models."""
    target, shift = passes.target, _finite(passes.shift)
    # A vocabulary lists its tokens from common to rare.
    weights = (1.0, (sample.tokens / len(sample.tokenizer)) ** 0.5, -np.expm1(passes.base.log_prob))
    relative = shift / np.sqrt(np.maximum(passes.divergence, 0) + 1e-9)
    scale = np.sqrt(target.sum(shift**2) / target.counts + 1e-12)[target.record]
    columns = [
        target.sum(values * w) / target.counts for values in (relative, shift / scale) for w in weights
    ]
    return _finite(np.stack(columns, axis=1))


def _finite(values: NDArray[np.floating]) -> Scores:
    """A diverged baseline must not stop a run."""
    return np.where(np.isfinite(values), values, 0)
