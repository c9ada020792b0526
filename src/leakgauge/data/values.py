"""A cell of a released column, as a category or a point on a line. Each cell is read alone."""

import math
import re
import unicodedata
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import date, datetime
from decimal import Decimal
from typing import Any

import numpy as np

type Category = bool | int | float | str | None
_UNIT = r"[$£€¥₹%]"
# By the decimal mark. The point is tried first, so 1.234 is a fraction and 1,234 is not.
_NUMBERS = {
    mark: re.compile(
        rf"(?P<sign>[-+]?)(?P<before>{_UNIT} ?)?(?P<inner_sign>-?)"
        rf"(?P<whole>0|[1-9]\d{{0,14}}"
        rf"|[1-9]\d{{0,2}}(?P<group>[{group}' ])\d{{3}}(?:(?P=group)\d{{3}}){{0,3}})"
        rf"(?:[{mark}](?P<fraction>\d{{1,20}}))?(?:[eE](?P<power>[-+]\d\d))?(?P<after> ?{_UNIT})?"
    )
    for mark, group in (".,", ",.")
}
_EITHER_WAY = re.compile(r"\D*[1-9]\d{0,2}[.,]\d{3}\D*")
_YEAR_FIRST = re.compile(r"(\d{4})([-/.])(\d{1,2})\2(\d{1,2})(?:[T ].*)?")
_YEAR_LAST = re.compile(r"(\d{1,2})([-/.])(\d{1,2})\2(\d{4}|(?<=/)\d\d)(?: .*)?")
_NAMED_MONTH = re.compile(r"(\d{1,2}[- ][A-Za-z]{3,9}[- ]|[A-Za-z]{3,9} \d{1,2}, )\d{2,4}")
_NAMED_STYLES = ("%d %b %Y", "%d %B %Y", "%d-%b-%Y", "%d-%b-%y", "%b %d, %Y", "%B %d, %Y")
_MOST_DECIMALS, _LARGEST = 6, 1e15


@dataclass(frozen=True)
class Value:
    category: Category  # None for a blank, and for what can be no category
    point: float | None = None  # a number, or a day's ordinal
    # How to write a point: "number N" or "digits|BEFORE|GROUP|AFTER|MARK|N", with N decimals; "date";
    # "datetime"; or a format for strftime. It is None where a date does not tell its day from its month.
    style: str | None = None
    is_date: bool = False
    month_first: float | None = None  # the point, if such a date is read the other way


def value_of(cell: Any) -> Value:
    cell = cell.item() if isinstance(cell, np.generic) else float(cell) if isinstance(cell, Decimal) else cell
    if isinstance(cell, bool) or (isinstance(cell, date) and cell != cell):  # as pandas' blank date is
        return Value(cell if isinstance(cell, bool) else None)
    if isinstance(cell, date):
        return Value(None, cell.toordinal(), "datetime" if isinstance(cell, datetime) else "date", True)
    if isinstance(cell, int | float) and abs(cell) < _LARGEST:
        decimals = len(f"{cell:.{_MOST_DECIMALS}f}".rstrip("0").partition(".")[2])
        return Value(cell if decimals else round(cell), cell, f"number {decimals}")
    return _of_text(cell.strip().encode(errors="replace").decode()) if isinstance(cell, str) else Value(None)


def _of_text(text: str) -> Value:
    plain = unicodedata.normalize("NFKC", text)  # no-break spaces and wide digits
    return _number(text, plain) or _date(plain) or Value(text or None)


def _number(text: str, plain: str) -> Value | None:
    for mark, pattern in _NUMBERS.items():
        if match := pattern.fullmatch(plain):
            part = match.groupdict("")
            sign, power = part["inner_sign"] or part["sign"], int(part["power"] or 0)
            point = float(f"{sign}{part['whole'].replace(part['group'], '')}.{part['fraction']}0e{power}")
            decimals = min(max(len(part["fraction"]) - power, 0), _MOST_DECIMALS)
            style = f"digits|{part['before']}|{part['group']}|{part['after']}|{mark}|{decimals}"
            return Value(text, point, style) if abs(point) < _LARGEST else None
    return None


def _date(text: str) -> Value | None:
    if (match := _YEAR_FIRST.fullmatch(text)) and (
        day := _ordinal(" ".join(match.group(1, 3, 4)), "%Y %m %d")
    ):
        return Value(None, day, match[2].join(["%Y", "%m", "%d"]), True)
    if match := _YEAR_LAST.fullmatch(text):
        year = "%Y" if len(match[4]) == 4 else "%y"
        styles = [match[2].join(order) for order in (["%d", "%m", year], ["%m", "%d", year])]
        day, other = (_ordinal(text[: match.end(4)], style) for style in styles)
        if day or other:
            return Value(None, day or other, None if day and other else styles[not day], True, other)
    for style in _NAMED_STYLES if _NAMED_MONTH.fullmatch(text) else ():
        if day := _ordinal(text, style):
            return Value(None, day, style, True)
    return None


def _ordinal(text: str, style: str) -> int | None:
    with suppress(ValueError):
        return datetime.strptime(text, style).toordinal()
    return None


def ambiguous(column: Sequence[Value]) -> tuple[Category, Category] | None:
    """A number such as 1,234 or 1.234, and one with a decimal comma that puts its reading in doubt."""
    numbers = [value for value in column if (value.style or "").startswith("digits")]
    unclear = next((value for value in numbers if _EITHER_WAY.fullmatch(str(value.category))), None)
    comma = next((value for value in numbers if str(value.style).split("|")[-2] == ","), None)
    return (unclear.category, comma.category) if unclear and comma else None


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


def unit_of(style: str | None) -> str:
    """The currency or percent sign that a number is written with."""
    return "".join(re.findall(_UNIT, style)) if style and style.startswith("digits") else ""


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
    _, before, group, after, mark, _ = style.split("|")
    digits = f"{abs(point):,.{decimals}f}".translate({ord(","): group, ord("."): mark})
    return "-" * (round(point, decimals) < 0) + before + digits + after
