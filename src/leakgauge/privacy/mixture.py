"""One step's privacy loss distribution: N(0, σ²) against Σ_k Binomial(k; G, q) · N(k, σ²).

This is the tight pair for a group of G records (Charles et al. 2024); G = 1 is the usual subsampled
Gaussian. dp-accounting has both, but inverts the loss one grid point at a time. Here the whole grid is
solved at once, and the library discretises and composes the result.
"""

import math
from typing import Any

import numpy as np
from dp_accounting.pld import pld_pmf
from dp_accounting.pld.privacy_loss_distribution import PrivacyLossDistribution
from numpy.typing import NDArray
from scipy import special

from leakgauge.privacy.plan import Event

_Floats = NDArray[Any]
_LOG_TAIL = -50  # outputs this rare count as an infinite loss, as in dp-accounting
_LOG_NEGLIGIBLE = -100  # a count this rare is far below the rounding of any delta


class Mixture:
    """Outputs are measured in standard deviations of the noise. The sampling rate must be below 1."""

    def __init__(self, event: Event) -> None:
        q, size = event.sampling_rate, event.group_size
        k = np.arange(size + 1)
        log_weights = -special.betaln(k + 1, size - k + 1) - math.log(size + 1)
        log_weights += k * math.log(q) + (size - k) * math.log1p(-q)
        kept = (log_weights > _LOG_NEGLIGIBLE) & (k > 0)
        self._log_absent = size * math.log1p(-q)
        self._log_weights, self._means = log_weights[kept], k[kept] / event.noise_multiplier
        reach = np.sqrt(2 * np.maximum(self._log_weights - _LOG_TAIL, 0))
        # The outputs beyond which the noise alone, and the mixture, have only the tail's mass.
        self._edge = math.sqrt(-2 * _LOG_TAIL)
        self._top = max(float((self._means + reach)[reach > 0].max()), self._edge)

    @property
    def span(self) -> float:
        return self._loss(self._top) - self._loss(-self._edge)

    def distribution(self, grid: float) -> Any:
        """Rounded pessimistically, by connecting the dots (Doroshenko et al. 2022)."""
        first, last = math.floor(self._loss(-self._edge) / grid), math.ceil(self._loss(self._top) / grid)
        losses = np.arange(first, last + 1, dtype=np.float64) * grid
        x = self._outputs(losses)
        shifted = x[:, None] - self._means
        absent, weights = math.exp(self._log_absent), np.exp(self._log_weights)
        # Each direction's delta at each grid point: the mass beyond x, less e^epsilon times the other's.
        remove = absent * special.ndtr(-x) + special.ndtr(-shifted) @ weights
        remove -= np.exp(losses + special.log_ndtr(-x))
        below = self._log_absent + special.log_ndtr(x)
        below = np.logaddexp(below, _log_sum(self._log_weights + special.log_ndtr(shifted)))
        add = (special.ndtr(x) - np.exp(below - losses))[::-1]
        return PrivacyLossDistribution(_pmf(grid, first, remove), _pmf(grid, -last, add))

    def _present(self, x: _Floats) -> tuple[_Floats, _Floats]:
        """The log likelihood ratio of the draws that hold some of the group, and its slope."""
        terms = self._log_weights + self._means * (x[:, None] - self._means / 2)
        total = _log_sum(terms)
        return total, np.exp(terms - total[:, None]) @ self._means

    def _loss(self, x: float) -> float:
        return float(np.logaddexp(self._log_absent, self._present(np.array([x]))[0][0]))

    def _outputs(self, losses: _Floats) -> _Floats:
        """The output at which each loss is reached; -inf if every output's loss is above it."""
        outputs, reached = np.full(len(losses), -np.inf), losses > self._log_absent
        wanted = losses[reached] + np.log(-np.expm1(self._log_absent - losses[reached]))
        table = np.linspace(-self._edge, self._top, 200)
        x = np.interp(wanted, self._present(table)[0], table)
        for _ in range(100):  # Newton's method converges on any increasing convex function
            value, slope = self._present(x)
            step = (value - wanted) / slope
            x -= step
            if np.abs(step).max() < 1e-6:  # the next step would be near the square of this one
                outputs[reached] = x
                return outputs
        raise ArithmeticError("the privacy loss could not be inverted")


def _log_sum(terms: _Floats) -> _Floats:
    """scipy's logsumexp over rows, at a fraction of its cost. A row may be all -inf."""
    top = np.maximum(terms.max(1), -1e300)
    with np.errstate(divide="ignore"):
        total: _Floats = top + np.log(np.exp(terms - top[:, None]).sum(1))
    return total


def _pmf(grid: float, first: int, deltas: _Floats) -> Any:
    falling = np.maximum.accumulate(deltas.clip(0, 1)[::-1])[::-1]  # mends rounding, upwards
    pmf = pld_pmf.create_pmf_pessimistic_connect_dots_fixed_gap(grid, first, first + len(deltas) - 1, falling)
    return pmf.to_dense_pmf()
