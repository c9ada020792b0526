"""Privacy loss distributions (PLD) for add-or-remove neighbours. Every figure is an upper bound."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache, reduce
from typing import Any

import numpy as np
from dp_accounting import get_sigma_gaussian
from dp_accounting.pld import privacy_loss_distribution as pld
from scipy import optimize, stats

from leakgauge.errors import UsageError
from leakgauge.privacy.plan import MAX_NOISE, Event, least_noise

MIN_DELTA = 1e-12  # below this, rounding in the FFT swamps delta
MIN_EPSILON = 1e-3
MAX_EPSILON = 1000.0
_TOLERANCE = 2e-4  # of a calibrated noise multiplier, relative


@dataclass(frozen=True)
class ProvedBounds:
    """The most that any attacker can achieve."""

    epsilon: float
    delta: float
    advantage: float
    tpr_at_1pct: float


def check_delta(delta: float) -> None:
    if not MIN_DELTA <= delta < 1:
        raise UsageError(f"delta must be at least {MIN_DELTA:g} and below 1, not {delta}")


def epsilon(events: Sequence[Event], delta: float) -> float:
    """The epsilon of all the events together."""
    check_delta(delta)
    value = float(_compose(tuple(events)).get_epsilon_for_delta(delta))
    if math.isnan(value):
        raise UsageError("the accountant cannot price these settings")
    return value


def advantage(events: Sequence[Event]) -> float:
    """The bound on true positives minus false positives: delta at epsilon 0."""
    return min(1.0, float(_compose(tuple(events)).get_delta_for_epsilon(0.0)))


def tpr_ceiling(events: Sequence[Event], false_positive_rates: Sequence[float]) -> list[float]:
    """The bound on true positives: each (epsilon, delta) pair gives two lines, and all of them hold."""
    epsilons = np.concatenate([[0.0], np.geomspace(1e-3, 20, 200)])
    deltas = np.asarray(_compose(tuple(events)).get_delta_for_epsilon(epsilons))
    fpr = np.asarray(false_positive_rates)[:, None]
    lines = np.minimum(np.exp(epsilons) * fpr + deltas, 1 - np.exp(-epsilons) * (1 - deltas - fpr))
    return [min(1.0, float(value)) for value in lines.min(axis=1)]


def proved_bounds(events: Sequence[Event], delta: float) -> ProvedBounds:
    value = epsilon(events, delta)
    if math.isinf(value):
        raise UsageError(f"no finite epsilon can be shown at delta {delta:g}; raise delta or the noise")
    return ProvedBounds(value, delta, advantage(events), tpr_ceiling(events, [0.01])[0])


def gaussian_noise(target: float, delta: float) -> float:
    """The noise multiplier at which one release, without sampling, costs `target`."""
    return float(get_sigma_gaussian(target, delta)) * (1 + _TOLERANCE)


@lru_cache(maxsize=256)
def calibrate(target: float, delta: float, sampling_rate: float, steps: int, group_size: int = 1) -> float:
    """The least noise multiplier whose epsilon is at most `target`."""
    if not MIN_EPSILON <= target <= MAX_EPSILON:
        raise UsageError(f"epsilon must be from {MIN_EPSILON:g} to {MAX_EPSILON:g}, not {target}")
    check_delta(delta)
    Event(sampling_rate, MAX_NOISE, steps, group_size)
    # The central limit of the mechanism (Bu et al. 2020) gives a first guess.
    ratio = gaussian_noise(target, delta) * sampling_rate * group_size * math.sqrt(steps)
    return _least_noise_within(
        lambda noise: epsilon([Event(sampling_rate, noise, steps, group_size)], delta) / target,
        guess=1 / math.sqrt(math.log1p(ratio**-2)),
        floor=least_noise(group_size),
    )


def calibrate_advantage(limit: float, sampling_rate: float, steps: int) -> float:
    """The least noise multiplier whose proved advantage is at most `limit`."""
    return _least_noise_within(
        lambda noise: advantage([Event(sampling_rate, noise, steps)]) / limit,
        guess=1.0,
        floor=least_noise(1),
    )


def _least_noise_within(overspend: Callable[[float], float], guess: float, floor: float) -> float:
    low = high = min(max(guess, floor), MAX_NOISE)
    while overspend(high) > 1:
        if high == MAX_NOISE:
            raise UsageError("no noise multiplier reaches this target; raise epsilon or delta")
        low, high = high, min(high * 1.5, MAX_NOISE)
    while overspend(low) <= 1:
        if low == floor:
            return floor
        low, high = max(low / 1.25, floor), low
    root = optimize.brentq(lambda noise: min(overspend(noise), 1e6) - 1, low, high, rtol=_TOLERANCE / 2)
    # The root may lie on either side, so return only a value that was priced within the target.
    root *= 1 + _TOLERANCE / 2
    while root < high and overspend(root) > 1:
        root *= 1 + _TOLERANCE
    return min(root, high)


@lru_cache(maxsize=16)
def _compose(events: tuple[Event, ...]) -> Any:
    wanted, affordable = zip(*map(_grid, events), strict=True)
    grid = max(min(wanted), *affordable)
    return reduce(lambda a, b: a.compose(b), (_distribution(event, grid) for event in events))


def _grid(event: Event) -> tuple[float, float]:
    """The grid that prices this event to about 0.1%, and the finest that time and memory allow.

    The library rounds pessimistically, so a coarse grid can only overstate epsilon. It inflates each
    step's variance by about grid²/6, hence a tenth of the step's standard deviation.
    """
    q, sigma, k = event.sampling_rate, event.noise_multiplier, event.group_size
    spread = min(k * q * math.sqrt(math.expm1(min(sigma**-2, 50))), k * math.sqrt(q) / sigma)
    # One step's privacy loss spans this range, out to ten standard deviations of the noise.
    counts = np.arange(k + 1)
    exponents = stats.binom.logpmf(counts, k, q) + counts * (10 * sigma + k - counts / 2) / sigma**2
    span = float(np.logaddexp.reduce(exponents))
    # Each grid point of a mixture costs ten times as much, so groups settle for about 0.4%.
    fineness, points = (10, 300_000) if k == 1 else (5, 20_000)
    return min(spread / fineness, 0.01), max(span / points, span * event.steps * q / 3e7, 1e-9)


def _distribution(event: Event, grid: float) -> Any:
    q, sigma, k = float(event.sampling_rate), float(event.noise_multiplier), int(event.group_size)
    if q == 1:  # without sampling, the steps and the group add up to one Gaussian
        return pld.from_gaussian_mechanism(
            sigma / (k * math.sqrt(event.steps)), value_discretization_interval=grid
        )
    if k == 1:
        step = pld.from_gaussian_mechanism(sigma, sampling_prob=q, value_discretization_interval=grid)
    else:  # Charles et al. 2024: a step holds Binomial(k, q) of the group's records
        counts = list(range(k + 1))
        step = pld.from_mixture_gaussian_mechanism(
            sigma,
            counts,
            np.asarray(stats.binom.pmf(counts, k, q)).tolist(),
            value_discretization_interval=grid,
        )
    return step.self_compose(int(event.steps))
