"""A cell of a released column, as a category or a point on a line. Each cell is read alone."""

import math
import re
from contextlib import suppress
from dataclasses import dataclass
from datetime import date, datetime
from decimal import Decimal
from typing import Any

import numpy as np

type Category = bool | int | float | str | None
_NUMBER = re.compile(r"[-+]?(?:0|[1-9]\d{0,14})(?:(\.)(\d{1,20})|(,)(\d{1,2}))?")
_YEAR_FIRST = re.compile(r"(\d{4})([-/.])(\d{1,2})\2(\d{1,2})(?:[T ].*)?")
_YEAR_LAST = re.compile(r"(\d{1,2})([-/.])(\d{1,2})\2(\d{4})(?: .*)?")
_MOST_DECIMALS = 6


@dataclass(frozen=True)
class Value:
    category: Category  # None for a blank, and for what can be no category
    point: float | None = None  # a number, or a day's ordinal
    # How to write a point: "number N", "digits.N" or "digits,N" with N decimals; "date"; "datetime"; or a
    # format for strftime. It is None where a date does not tell whether its day or its month comes first.
    style: str | None = None
    is_date: bool = False
    month_first: float | None = None  # the point, if such a date is read the other way


def value_of(cell: Any) -> Value:
    cell = cell.item() if isinstance(cell, np.generic) else float(cell) if isinstance(cell, Decimal) else cell
    if isinstance(cell, bool) or (isinstance(cell, date) and cell != cell):  # as pandas' blank date is
        return Value(cell if isinstance(cell, bool) else None)
    if isinstance(cell, date):
        return Value(None, cell.toordinal(), "datetime" if isinstance(cell, datetime) else "date", True)
    if isinstance(cell, int | float) and abs(cell) < 1e15:
        decimals = len(f"{cell:.{_MOST_DECIMALS}f}".rstrip("0").partition(".")[2])
        return Value(cell if decimals else round(cell), cell, f"number {decimals}")
    return _of_text(cell.strip().encode(errors="replace").decode()) if isinstance(cell, str) else Value(None)


def _of_text(text: str) -> Value:
    if match := _NUMBER.fullmatch(text):
        decimals = min(len(match[2] or match[4] or ""), _MOST_DECIMALS)
        return Value(text, float(text.replace(",", ".")), f"digits{match[3] or '.'}{decimals}")
    if (match := _YEAR_FIRST.fullmatch(text)) and (day := _ordinal(match[1], match[3], match[4])):
        return Value(None, day, match[2].join(["%Y", "%m", "%d"]), True)
    if match := _YEAR_LAST.fullmatch(text):
        day, other = _ordinal(match[4], match[3], match[1]), _ordinal(match[4], match[1], match[3])
        order = None if day and other else ["%d", "%m", "%Y"] if day else ["%m", "%d", "%Y"]
        if day or other:
            return Value(None, day or other, (order and match[2].join(order)) or None, True, other)
    return Value(text or None)


def _ordinal(*parts: str) -> int | None:
    with suppress(ValueError):
        return date(*map(int, parts)).toordinal()
    return None


def range_of(value: Value) -> tuple[float, float] | None:
    """From a public grid: a date's year, or the powers of two on either side of a number."""
    if value.point is None:
        return None
    if value.is_date:
        year = date.fromordinal(int(value.point)).year
        return date(year, 1, 1).toordinal(), date(year, 12, 31).toordinal() + 1
    if not value.point:
        return 0, 0
    power = 2.0 ** (math.frexp(value.point)[1] - 1)
    return (power, 2 * power) if value.point > 0 else (-2 * power, -power)


def is_date_style(style: str) -> bool:
    return not style.startswith(("number", "digits"))


def written(point: float, style: str) -> Any:
    """A date has no time of day."""
    if is_date_style(style):
        day = datetime.fromordinal(min(max(round(point), 1), date.max.toordinal()))
        return day if style == "datetime" else day.date() if style == "date" else day.strftime(style)
    decimals = int(style[-1])
    if style.startswith("number"):
        return round(point, decimals) if decimals else round(point)
    return f"{point:z.{decimals}f}".replace(".", style[-2])
