"""Counts from their noised values, by empirical Bayes. It is post-processing, so it costs no privacy."""

import numpy as np

from leakgauge.methods.synthesis.features import Floats, Ints

_CLEAR = 7  # deviations; a larger count is taken as it is
_SEEN = np.arange(-50, 10 * _CLEAR + 1) / 10
_TRUE = np.concatenate([[0], np.geomspace(0.1, _CLEAR + 3, 24)])
_LIKELIHOOD = np.exp(-((_SEEN[:, None] - _TRUE) ** 2) / 2)


def denoised(counts: Floats, noise: float, kinds: Ints) -> Floats:
    """Each count's posterior mean. Those of one kind share a prior, which is fitted to them by EM."""
    if not noise:
        return counts
    seen = (np.clip(counts / noise, _SEEN[0], _SEEN[-1]) * 10).round().astype(np.int64) + 50
    cells = kinds * len(_SEEN) + seen
    tallies = (
        np.bincount(cells.ravel(), minlength=(kinds.max() + 1) * len(_SEEN)).reshape(-1, len(_SEEN)) + 1e-6
    )
    # The prior starts with most of its mass at zero, where most candidates lie.
    prior = np.tile(np.where(_TRUE == 0, 1, 0.01), (len(tallies), 1))
    for _ in range(300):
        prior *= (tallies / (prior @ _LIKELIHOOD.T)) @ _LIKELIHOOD / tallies.sum(1, keepdims=True)
    means = (prior * _TRUE) @ _LIKELIHOOD.T / (prior @ _LIKELIHOOD.T)
    return np.where(counts > _CLEAR * noise, counts, noise * means.ravel()[cells])


def octaves(values: Floats, least: float) -> Ints:
    """0 up to `least`, and then one more for each half octave."""
    steps: Ints = np.ceil(2 * np.log2(np.maximum(values / least, 1))).astype(np.int64)
    return steps
