"""How many privacy units there are, and how many records they hold."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

LEAST_UNITS = 10  # noise can push a small count below zero
# The largest size in each bin of the histogram. Larger users count as having the last.
BINS = (1, 2, 3, 4, 6, 8, 11, 16, 23, 32, 64, 128, 256)


@dataclass(frozen=True)
class Census:
    """Either noised or declared public, so settings may depend on it."""

    units: int
    shares: tuple[float, ...] = (1.0,)  # of the units that hold 1, 2, 3, ... records

    @property
    def median(self) -> int:
        return int(np.searchsorted(np.cumsum(self.shares), 0.5 - 1e-9)) + 1

    def capped(self, cap: int) -> NDArray[np.int64]:
        """What the cap leaves of each size."""
        return np.minimum(np.arange(len(self.shares)) + 1, cap)

    def records(self, cap: int) -> float:
        return self.units * float(self.capped(cap) @ np.array(self.shares))


def exact_census(sizes: Sequence[int]) -> Census:
    shares = np.bincount(np.minimum(sizes, BINS[-1]))[1:] / len(sizes)
    return Census(max(len(sizes), LEAST_UNITS), tuple(shares.tolist()))


def histogram(sizes: Sequence[int]) -> NDArray[np.int64]:
    """A unit falls in one bin, so it moves the histogram by 1."""
    return np.bincount(np.searchsorted(BINS[:-1], sizes), minlength=len(BINS))


def from_histogram(units: int, noised: Sequence[float]) -> Census:
    """The nearest histogram that has no negative bin and adds up to `units`, spread evenly within bins."""
    falling = np.sort(noised)[::-1]
    excess = ((falling.cumsum() - units) / np.arange(1, len(falling) + 1)).max()
    widths = np.diff(BINS, prepend=0)
    shares = np.repeat(np.maximum(np.array(noised) - excess, 0) / units / widths, widths)
    return Census(units, tuple(np.trim_zeros(shares, "b").tolist()))
