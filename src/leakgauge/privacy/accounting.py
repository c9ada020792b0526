"""Privacy loss distributions (PLD) for add-or-remove neighbours. Every figure is an upper bound."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache, reduce
from typing import Any

import numpy as np
from dp_accounting import get_epsilon_gaussian, get_sigma_gaussian
from dp_accounting.pld import privacy_loss_distribution as pld
from numpy.typing import NDArray
from scipy import special

from leakgauge.errors import UsageError
from leakgauge.privacy.mixture import Mixture
from leakgauge.privacy.plan import MAX_NOISE, Event, least_noise

MIN_DELTA = 1e-12  # below this, rounding in the FFT swamps delta
MIN_EPSILON = 1e-3
MAX_EPSILON = 1000.0
_TOLERANCE = 5e-4  # how far under its target a calibration may stop, relative
_TRUNCATION = 1e-15  # the mass that composing moves to an infinite loss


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
    """The bound on true positives."""
    slopes, intercepts = tpr_lines(events)
    return [min(1.0, float((slopes * rate + intercepts).min())) for rate in false_positive_rates]


def tpr_lines(events: Sequence[Event]) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
    """Slopes and intercepts of lines that no ROC curve crosses: two for each (epsilon, delta) pair."""
    epsilons = np.concatenate([[0.0], np.geomspace(1e-3, 20, 200)])
    deltas = np.asarray(_compose(tuple(events)).get_delta_for_epsilon(epsilons))
    steep = np.exp(epsilons)
    return np.concatenate([steep, 1 / steep]), np.concatenate([deltas, 1 - (1 - deltas) / steep])


def proved_bounds(events: Sequence[Event], delta: float) -> ProvedBounds:
    value = epsilon(events, delta)
    if math.isinf(value):
        raise UsageError(f"no finite epsilon can be shown at delta {delta:g}; raise delta or the noise")
    return ProvedBounds(value, delta, advantage(events), tpr_ceiling(events, [0.01])[0])


@lru_cache(maxsize=256)
def gaussian_noise(target: float, delta: float) -> float:
    """The noise multiplier at which one release, without sampling, costs `target`."""
    return float(get_sigma_gaussian(target, delta)) * (1 + _TOLERANCE)


def gaussian_epsilon(event: Event, delta: float) -> float:
    """In closed form, which reaches a smaller delta. Sampling, if there is any, earns nothing here."""
    if not 0 < delta < 1:
        raise UsageError("a count needs a delta between 0 and 1")
    return float(get_epsilon_gaussian(_unsampled_noise(event), delta))


def _unsampled_noise(event: Event) -> float:
    """Without sampling, the steps and the group add up to one Gaussian."""
    return event.noise_multiplier / (event.group_size * math.sqrt(event.steps))


@lru_cache(maxsize=256)
def calibrate(target: float, delta: float, sampling_rate: float, steps: int, group_size: int = 1) -> float:
    """The least noise multiplier whose epsilon is at most `target`."""
    if not MIN_EPSILON <= target <= MAX_EPSILON:
        raise UsageError(f"epsilon must be from {MIN_EPSILON:g} to {MAX_EPSILON:g}, not {target}")
    check_delta(delta)
    return _least_noise_within(
        lambda event: epsilon([event], delta) / target,
        Event(sampling_rate, MAX_NOISE, steps, group_size),
        unsampled=gaussian_noise(target, delta),
    )


@lru_cache(maxsize=256)
def calibrate_advantage(
    limit: float, sampling_rate: float, steps: int, group_size: int, beside: tuple[Event, ...] = ()
) -> float:
    """The least noise multiplier whose proved advantage, with the other events', is at most `limit`."""
    return _least_noise_within(
        lambda event: advantage([event, *beside]) / limit,
        Event(sampling_rate, MAX_NOISE, steps, group_size),
        unsampled=1 / signal_of(limit),
    )


def signal_of(advantage: float) -> float:
    """The signal-to-noise ratio of a Gaussian release with this advantage."""
    return 2 * float(special.ndtri((1 + advantage) / 2))


def _least_noise_within(overspend: Callable[[Event], float], event: Event, unsampled: float) -> float:
    """Only a value that was priced within the target is returned. `unsampled` meets it in one release."""
    floor, k = least_noise(event.sampling_rate, event.group_size), event.group_size
    # The central limit of the mechanism (Bu et al. 2020) gives a first guess.
    ratio = unsampled * event.sampling_rate * k * math.sqrt(event.steps)
    noise, slope = 1 / math.sqrt(math.log1p(ratio**-2)), -1.5
    low, high, before = 0.0, math.inf, None
    # Secant steps, since the price is nearly a power of the noise; bisection if one leaves the bracket.
    while True:
        noise = min(max(noise, floor), MAX_NOISE)
        excess = math.log(min(max(overspend(replace(event, noise_multiplier=noise)), 1e-3), 1e3))
        if excess > 0 and noise == MAX_NOISE:
            raise UsageError("no noise multiplier reaches this target; raise epsilon or delta")
        low, high = (noise, high) if excess > 0 else (low, noise)
        if -_TOLERANCE <= excess <= 0 or high <= max(floor, low * (1 + _TOLERANCE / 4)):
            return high
        if before:
            slope = min((excess - before[1]) / math.log(noise / before[0]), -0.5)
        before = noise, excess
        noise *= math.exp(min(max((-_TOLERANCE / 2 - excess) / slope, -1), 1))
        if not low < noise < high:
            noise = math.sqrt(low * high)


def generic_group_epsilon(event: Event, delta: float) -> float | None:
    """What group privacy makes of one record's guarantee; None if it needs a delta too small to resolve.

    (ε, δ) for one record gives (kε, δ · (e^kε - 1) / (e^ε - 1)) for k records.
    """
    single, k = replace(event, group_size=1), event.group_size
    if k == 1:
        return epsilon([single], delta)
    epsilons = max(epsilon([single], delta), MIN_EPSILON) * np.geomspace(1, 4, 1400)
    deltas = np.asarray(_compose((single,)).get_delta_for_epsilon(epsilons))
    growth = (k - 1) * epsilons + np.log(np.expm1(-k * epsilons) / np.expm1(-epsilons))
    within = epsilons[np.log(np.maximum(deltas, _TRUNCATION)) + growth <= math.log(delta)]
    return k * float(within[0]) if len(within) else None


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
    span = Mixture(event).span if q < 1 else (20 + k / sigma) * k / sigma
    points = 300_000 if k == 1 else 50_000
    return min(spread / 10, 0.01), max(span / points, span * event.steps * q / 3e7, 1e-9)


def _distribution(event: Event, grid: float) -> Any:
    if event.sampling_rate == 1:
        return pld.from_gaussian_mechanism(_unsampled_noise(event), value_discretization_interval=grid)
    return Mixture(event).distribution(grid).self_compose(int(event.steps), _TRUNCATION)
