"""ELS or ULS, and at which cap: the least predicted noise for the compute (Charles et al. 2024)."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal, get_args

import numpy as np

from leakgauge.privacy.census import Census
from leakgauge.privacy.plan import Method, Plan, group_size
from leakgauge.training import defaults

# The noise multiplier that a sampling rate, a number of steps and a group size need.
Calibrate = Callable[[float, int, int], float]


@dataclass(frozen=True)
class Sampling:
    """A plan without its noise."""

    method: Method | None
    cap: int
    steps: int
    rate: float
    records: float  # expected in a step
    divisor: float
    signal: float  # how many records, each clipped alone, would give as much

    def noise(self, calibrate: Calibrate) -> float:
        return calibrate(self.rate, self.steps, group_size(self.method, self.cap))

    def plan(self, clip_norm: float | None, noise: float) -> Plan:
        clip_norm = clip_norm or defaults.clip_norm(self.method, self.cap)
        return Plan(self.rate, noise, self.steps, clip_norm, self.divisor, self.method, self.cap)


@dataclass(frozen=True)
class Candidate:
    sampling: Sampling
    noise_multiplier: float
    predicted_noise: float  # in each coordinate of a step's mean gradient, over one record's gradient norm


@dataclass(frozen=True)
class Comparison:
    els: Candidate
    uls: Candidate
    sweep: tuple[Candidate, ...]  # both methods at each cap

    def pick(self, method: Method | Literal["auto"]) -> Candidate:
        """A tie goes to ULS, which drops no records."""
        return _quietest([c for c in (self.uls, self.els) if method in ("auto", c.sampling.method)])


def sampling_for(census: Census, method: Method | None, cap: int, batch_size: int, steps: int) -> Sampling:
    """At one cap and compute, both methods have the same rate: ELS's of records, and ULS's of users."""
    records = min(batch_size, census.records(cap))
    rate = records / census.records(cap)
    if method != "uls":
        return Sampling(method, cap, steps, rate, records, records, records)
    cohort = rate * census.units
    gain = float(np.array(census.shares) @ (1 / defaults.average_norm(census.capped(cap))))
    return Sampling(method, cap, steps, rate, records, cohort, cohort * gain)


def compare(census: Census, batch_size: int, steps: int, calibrate: Calibrate, cap: int | None) -> Comparison:
    """Unless `cap` is given, ELS takes the median and ULS whichever cap is quietest."""
    # Powers of two, until they hold every user's records or pass both the median and 32.
    top = min(len(census.shares), max(census.median, 32))
    caps = sorted({cap or census.median, *(2**power for power in range((top - 1).bit_length() + 1))})

    def price(method: Method, cap: int) -> Candidate:
        option = sampling_for(census, method, cap, batch_size, steps)
        noise = option.noise(calibrate)
        return Candidate(option, noise, noise / option.signal)

    els, uls = ({g: price(method, g) for g in caps} for method in get_args(Method))
    best = uls[cap] if cap else _quietest(list(uls.values()))
    return Comparison(els[cap or census.median], best, (*els.values(), *uls.values()))


def _quietest(candidates: Sequence[Candidate]) -> Candidate:
    """The first within 1% of the least noise: a smaller gap means nothing."""
    least = min(candidate.predicted_noise for candidate in candidates)
    return next(candidate for candidate in candidates if candidate.predicted_noise <= 1.01 * least)
