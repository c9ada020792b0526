"""The categories and the range of each released column, chosen privately."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from leakgauge.data.values import Category, Value, is_date_style, range_of, unit_of, value_of, written
from leakgauge.methods.synthesis.features import Ask, Floats, Ints, counts_of

KEYS_A_CELL = 3  # its category, its range and its style
_BRANCHES, _LEVELS = 8, 3  # a range is split in eight, three times over
_PARTS = _BRANCHES**_LEVELS
_BEYOND_CHANCE = 2  # times the variance of counts that differ by chance and noise alone
_MOST_BINS, _MOST_NUMBERS = 10, 24  # a column with no more distinct numbers than that keeps them as they are


@dataclass(frozen=True)
class Column:
    """A cell's code is its category's place or, after those, its bin's. A rare category counts as blank."""

    categories: tuple[Category, ...]  # the blank comes first
    style: str | None = None
    ranges: tuple[tuple[float, float], ...] = ()
    shares: tuple[float, ...] = ()  # of the points, in each part of each range

    @cached_property
    def bins(self) -> Ints:
        """Each part's. They hold about equal shares."""
        shares = np.array(self.shares)
        bins = ((shares.cumsum() - shares / 2) * _MOST_BINS).astype(np.int64)
        used = np.unique(bins[shares > 0])
        return np.asarray(np.searchsorted(used, bins).clip(max=len(used) - 1))

    @property
    def size(self) -> int:
        return len(self.categories) + len(np.unique(self.bins))

    def part(self, value: Value) -> int | None:
        """A point outside the ranges that were kept counts as the nearest one inside."""
        if (
            not (self.style and self.ranges)
            or value.point is None
            or value.is_date != is_date_style(self.style)
            or unit_of(value.style) not in ("", unit_of(self.style))
        ):
            return None
        point = (value.month_first if self.style.startswith("%m") else None) or value.point
        index: int = min(range(len(self.ranges)), key=lambda i: _distance(point, *self.ranges[i]))
        low, high = self.ranges[index]
        within = min(max(int(_PARTS * (point - low) / (high - low or 1)), 0), _PARTS - 1)
        return int(index * _PARTS + within)

    def code(self, value: Value) -> int:
        if (part := self.part(value)) is not None:
            return len(self.categories) + int(self.bins[part])
        return self._codes.get(repr(value.category), 0)

    @cached_property
    def _codes(self) -> dict[str, int]:
        return {repr(category): code for code, category in enumerate(self.categories)}

    def cell(self, code: int, generator: np.random.Generator) -> Any:
        if code < len(self.categories) or not self.style:
            return self.categories[code]
        running = np.cumsum(np.where(self.bins == code - len(self.categories), self.shares, 0))
        index, part = divmod(int(running.searchsorted(generator.random() * running[-1], "right")), _PARTS)
        low, high = self.ranges[index]
        return written(low + (high - low) * (part + generator.random()) / _PARTS, self.style)


def blanked(column: Column, values: Sequence[Value]) -> float:
    """The share of the filled cells that the column can only hold as blanks."""
    filled = [value for value in values if value != Value(None)]
    return sum(column.code(value) == 0 for value in filled) / max(len(filled), 1)


def _distance(point: float, low: float, high: float) -> tuple[float, bool]:
    return max(low - point, point - high, 0), point == high > low


def keys_of(row: Sequence[Value]) -> list[str]:
    """What one unit votes for: up to `KEYS_A_CELL` keys in each column."""
    return [
        json.dumps([index, kind, key])
        for index, value in enumerate(row)
        for kind, key in (
            ("category", value.category),
            ("years" if value.is_date else "range", range_of(value)),
            ("style", value.style),
        )
        if key is not None
    ]


def read_columns(
    rows: Sequence[Sequence[Value]], count: int, kept: Mapping[str, float], ask: Ask
) -> list[Column]:
    """`kept` holds the noised counts of the keys that passed the threshold. `rows` has one for each unit."""
    keys: list[Any] = [(*json.loads(key), votes) for key, votes in kept.items()]
    columns = [_column([key[1:] for key in keys if key[0] == index]) for index in range(count)]
    widths = [_BRANCHES**level for level in range(1, _LEVELS + 1)]
    starts = np.cumsum([0, *(len(column.ranges) * width for column in columns for width in widths)])

    def cells(row: Sequence[Value]) -> Ints:
        parts = ((i, column.part(value)) for i, (column, value) in enumerate(zip(columns, row, strict=True)))
        found = [
            starts[index * _LEVELS + level] + part * width // _PARTS
            for index, part in parts
            if part is not None
            for level, width in enumerate(widths)
        ]
        return np.array(found, np.int64)

    counts, noise = ask("column ranges", counts_of(list(map(cells, rows)), starts[-1] + 1))
    levels = np.split(counts, starts[1:])
    return [
        replace(column, shares=_shares(levels[index * _LEVELS :][:_LEVELS], noise))
        if column.ranges
        else column
        for index, column in enumerate(columns)
    ]


def _column(keys: Sequence[tuple[str, Any, float]]) -> Column:
    categories = [(key, votes) for kind, key, votes in keys if kind == "category"]
    numbers = [votes for key, votes in categories if value_of(key).point is not None]
    styles = {key: votes for kind, key, votes in keys if kind == "style"}
    if styles and not (len(numbers) <= _MOST_NUMBERS and sum(numbers) > 0.85 * sum(styles.values())):
        style = max(styles, key=styles.__getitem__)
        if not (dates := is_date_style(style)):
            # The fullest style, since zeros at the end are often left out and small numbers have no groups.
            alike = (each for each in styles if not is_date_style(each) and unit_of(each) == unit_of(style))
            style = max(alike, key=lambda each: (each[-1], len(each)))
        if ranges := sorted(tuple(key) for kind, key, _ in keys if kind == ("years" if dates else "range")):
            words = (key for key, _ in categories if value_of(key).point is None)
            return Column((None, *words), style, tuple(ranges))
    return Column((None, *(key for key, _ in categories)))


def _shares(levels: Sequence[Floats], noise: float) -> tuple[float, ...]:
    """Each level divides what the one above it found, if it has enough to go by."""
    shares = np.maximum(levels[0].reshape(-1, _BRANCHES).sum(1), noise + 1e-9)
    for level in levels:
        counts = level.reshape(-1, _BRANCHES)
        sharp = counts.max(1, keepdims=True) > 10 * noise
        weights = np.where(sharp, counts * (counts > 2.5 * noise), np.maximum(counts, 0) + 2 * noise + 1e-9)
        # Unevenness that chance explains is of no use, and tells who was counted.
        uneven = counts.var(1, ddof=1) > _BEYOND_CHANCE * (np.maximum(counts.mean(1), 0) + noise**2)
        weights = np.where(uneven[:, None], weights, 1)
        shares = (shares[:, None] * weights / weights.sum(1, keepdims=True)).ravel()
    return tuple((shares / shares.sum()).tolist())
