"""How many privacy units there are, and how many records they hold."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

LEAST_UNITS = 10  # noise can push a small count below zero
# The largest size in each bin of the histogram. Larger users count as having the last.
BINS = (1, 2, 3, 4, 6, 8, 11, 16, 23, 32, 64, 128, 256)
TOKENS_A_SIZE = 4  # lengths go into the same bins, which so reach 1,024 tokens


@dataclass(frozen=True)
class Census:
    """Either noised or declared public, so settings may depend on it."""

    units: int
    shares: tuple[float, ...] = (1.0,)  # of the units that hold 1, 2, 3, ... records
    tokens: float | None = None  # in the mean record, if that was asked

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


def histogram(sizes: Sequence[float]) -> NDArray[np.int64]:
    """A unit falls in one bin, so it moves the histogram by 1."""
    return np.bincount(np.searchsorted(BINS[:-1], sizes), minlength=len(BINS))


def from_histogram(units: int, noised: Sequence[float], noise: float) -> Census:
    """Shares from the bins that stand out of the noise, spread evenly within each.

    Noise in an empty bin of large users would add thousands of records. So a bin needs three deviations, or
    one beside a bin that is kept. Where all is noise, small sizes are likelier.
    """
    counts = np.array(noised, np.float64)
    kept = counts > 3 * noise
    kept[np.argmax(counts - noise * np.arange(len(BINS)) / 4)] = True
    for _ in BINS:
        kept |= (np.convolve(kept, [1, 1, 1], "same") > 0) & (counts > noise)
    widths, weights = np.diff(BINS, prepend=0), np.where(kept, np.maximum(counts, 1e-9), 0)
    shares = np.repeat(weights / weights.sum() / widths, widths)
    return Census(units, tuple(np.trim_zeros(shares, "b").tolist()))


def mean_length(noised: Sequence[float], noise: float) -> float:
    """From a histogram of each unit's mean length."""
    return TOKENS_A_SIZE * (from_histogram(1, noised, noise).records(BINS[-1]) - 0.5)


def likely_records(sizes: Sequence[int], noise: float, users: bool) -> tuple[int, int]:
    """Between which numbers of records a noised census falls nine times in ten. It is for a plan only."""
    generator, totals, exact = np.random.default_rng(0), [], histogram(sizes)
    for _ in range(200):
        units = max(round(generator.normal(len(sizes), noise)), LEAST_UNITS)
        census = (
            from_histogram(units, generator.normal(exact, noise).tolist(), noise) if users else Census(units)
        )
        totals.append(census.records(BINS[-1]))
    low, high = np.quantile(totals, [0.05, 0.95]).round().astype(int).tolist()
    return low, high
