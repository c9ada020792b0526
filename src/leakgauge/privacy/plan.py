"""The frozen description of a mechanism, from which both its execution and its price follow."""

import math
from dataclasses import dataclass
from numbers import Integral
from typing import Literal

from leakgauge.errors import UsageError

# Past these limits dp-accounting stalls or runs out of memory.
MAX_STEPS = 1_000_000
MAX_GROUP_SIZE = 1024
MIN_NOISE = 0.1
MAX_NOISE = 1e6
MIN_SAMPLING_RATE = 1e-9

# Example-level sampling draws and clips records; user-level sampling draws and clips users.
Method = Literal["els", "uls"]


@dataclass(frozen=True)
class Event:
    """`steps` Gaussian releases of a sum, each over a fresh Poisson sample of the records."""

    sampling_rate: float
    noise_multiplier: float
    steps: int
    group_size: int = 1

    def __post_init__(self) -> None:
        # Each test is written so that NaN fails it.
        if not MIN_SAMPLING_RATE <= self.sampling_rate <= 1:
            raise UsageError(
                f"the sampling rate must be from {MIN_SAMPLING_RATE:g} to 1, not {self.sampling_rate}"
            )
        if not (isinstance(self.steps, Integral) and 1 <= self.steps <= MAX_STEPS):
            raise UsageError(f"steps must be a whole number from 1 to {MAX_STEPS:,}, not {self.steps}")
        if not (isinstance(self.group_size, Integral) and 1 <= self.group_size <= MAX_GROUP_SIZE):
            raise UsageError(
                f"the group size must be a whole number from 1 to {MAX_GROUP_SIZE}, not {self.group_size}"
            )
        least = least_noise(self.sampling_rate, self.group_size)
        if not least <= self.noise_multiplier <= MAX_NOISE:
            raise UsageError(
                f"the noise multiplier must be from {least:g} to {MAX_NOISE:g}, not {self.noise_multiplier}"
            )


@dataclass(frozen=True)
class Spend:
    """One mechanism's entry in a guarantee."""

    name: str
    event: Event
    own_delta: float | None = None  # with one, its cost is added to the others' and does not compose
    threshold: float | None = None  # that a noised count must pass, for a key that comes from the data


def least_noise(sampling_rate: float, group_size: int) -> float:
    """It grows with the most records of a group that one step is likely to hold."""
    mean = sampling_rate * group_size
    return max(MIN_NOISE, min(group_size, mean + 10 * math.sqrt(mean) + 8) / 32)


@dataclass(frozen=True)
class Plan:
    """One DP-SGD training. No field may depend on the private data except through a noised answer."""

    sampling_rate: float
    noise_multiplier: float
    steps: int
    clip_norm: float
    divisor: float
    method: Method | None = None  # None protects records
    cap: int = 1  # G: the records of a user that ELS keeps, or that ULS draws in a step

    def __post_init__(self) -> None:
        _ = self.event
        if not (0 < self.clip_norm < math.inf and 0 < self.divisor < math.inf):
            raise UsageError("the clip norm and the divisor must be positive and finite")
        if not 1 <= self.cap <= (MAX_GROUP_SIZE if self.method else 1):
            raise UsageError(f"the cap must be from 1 to {MAX_GROUP_SIZE}, and above 1 it needs a method")

    @property
    def event(self) -> Event:
        return Event(self.sampling_rate, self.noise_multiplier, self.steps, group_size(self.method, self.cap))

    @property
    def spend(self) -> Spend:
        return Spend("model", self.event)


def group_size(method: Method | None, cap: int) -> int:
    """How many clipped gradients one unit can add to a step."""
    return cap if method == "els" else 1


@dataclass(frozen=True)
class CountPlan:
    """The noised census. Later settings adapt to it, so its cost is fixed beforehand."""

    epsilon: float
    delta: float
    noise_multiplier: float
    readings: int = 1  # the count of units and, for users, the histogram of their sizes
    lengths: bool = False  # one of the readings is a histogram of the records' lengths

    @property
    def spend(self) -> Spend:
        return Spend("count", Event(1.0, self.noise_multiplier, self.readings), self.delta)


@dataclass(frozen=True)
class LabelPlan:
    """The noised count of each label, in which a unit has one vote."""

    epsilon: float  # that it would cost alone
    delta: float
    noise_multiplier: float
    threshold: float | None  # that a label's noised count must pass; None if the labels are declared
    composed: bool = False  # with the other parts; format 1 added its cost to theirs

    @property
    def spend(self) -> Spend:
        return Spend(
            "labels",
            Event(1.0, self.noise_multiplier, 1),
            None if self.composed else self.delta,
            self.threshold,
        )


@dataclass(frozen=True)
class GaugePlan:
    """The two noised gauges of each rung. The floors stand in for the exact sizes, which are private."""

    noise_multiplier: float
    rungs: int
    member_floor: int
    held_out_floor: int
    gain_clip: float = 0.5  # in nats a token or, for labelled text, in right answers
    advantage_factor: float = 1.0  # its gauge gets this many times the noise
    advantage_readings: int | None = None  # if not one for each rung

    @property
    def advantages(self) -> int:
        return self.advantage_readings or self.rungs

    @property
    def spend(self) -> Spend:
        """The readings cost what as many at this mean noise do."""
        ratio = self.advantages / self.rungs
        mean = self.noise_multiplier * math.sqrt((1 + ratio) / (1 + ratio * self.advantage_factor**-2))
        return Spend("gauges", Event(1.0, mean, self.rungs + self.advantages))

    @property
    def advantage_sensitivity(self) -> float:
        return 1 / min(self.member_floor, self.held_out_floor)

    @property
    def gain_sensitivity(self) -> float:
        return 2 * self.gain_clip / (self.held_out_floor + 1)

    @property
    def advantage_noise(self) -> float:
        return self.noise_multiplier * self.advantage_factor * self.advantage_sensitivity

    @property
    def gain_noise(self) -> float:
        return self.noise_multiplier * self.gain_sensitivity
