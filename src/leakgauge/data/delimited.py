"""CSV and TSV: find the separator and the header, and refuse any row that does not fit them."""

import csv
import io
from collections.abc import Collection, Iterator
from contextlib import suppress
from itertools import islice
from statistics import mode
from typing import Any

from leakgauge.data.table import Table, column_key
from leakgauge.errors import LeakgaugeError

# csv.Sniffer takes letters and spaces for separators in prose, so each dialect is tried instead.
_DIALECTS: list[dict[str, Any]] = [
    *({"delimiter": delimiter, "quotechar": quote} for quote in "\"'" for delimiter in ",;\t|"),
    {"delimiter": "\t", "quoting": csv.QUOTE_NONE},
]
_SAMPLE_ROWS = 2000
_TITLE_ROWS = 10
Rows = list[tuple[int, list[str]]]


def parse_delimited(text: str, expected: Collection[str], delimiter: str) -> Table:
    """`expected` holds column names that mark the header. `delimiter` breaks ties."""
    csv.field_size_limit(2**31 - 1)
    dialect = max(_DIALECTS, key=lambda d: (*_fit(text, d, expected), d["delimiter"] == delimiter))
    rows = list(_rows(text, dialect))
    if not rows:
        return Table([], [])
    start = _header_index(rows, expected)
    header_line, header = rows[start]
    for line, cells in rows[start + 1 :]:
        if not _fits(cells, header):
            raise LeakgaugeError(
                f"line {line} has {len(cells)} cells but the header on line {header_line} has {len(header)}; "
                "put quotes around text that holds the separator or a line break"
            )
    body = [(f"line {line}", dict(zip(header, cells, strict=False))) for line, cells in rows[start + 1 :]]
    notes = [f"Skipped {start} row(s) above the header on line {header_line}."] if start else []
    return Table(header, body, notes, first_row_is_header=True)


def _rows(text: str, dialect: dict[str, Any]) -> Iterator[tuple[int, list[str]]]:
    reader = csv.reader(io.StringIO(text), strict=True, **dialect)
    line = 1
    try:
        for cells in reader:
            if any(cell.strip() for cell in cells):
                yield line, cells
            line = reader.line_num + 1
    except csv.Error as error:
        raise LeakgaugeError(f"line {line} has a stray or unclosed quote ({error})") from error


def _fits(cells: list[str], header: list[str]) -> bool:
    return len(cells) >= _filled_width(header) and _filled_width(cells) <= len(header)


def _filled_width(cells: list[str]) -> int:
    return max(index + 1 for index, cell in enumerate(cells) if cell.strip())


def _names_a_column(cells: list[str], expected: Collection[str]) -> bool:
    return any(column_key(cell) in expected for cell in cells)


def _header_index(rows: Rows, expected: Collection[str]) -> int:
    """The first row that names an expected column, or else the first that is as wide as the data."""
    width = mode(_filled_width(cells) for _, cells in rows[:_SAMPLE_ROWS])
    top = [(i, cells) for i, (_, cells) in enumerate(rows[:_TITLE_ROWS]) if _filled_width(cells) >= width]
    return next((i for i, cells in top if _names_a_column(cells, expected)), top[0][0] if top else 0)


def _fit(text: str, dialect: dict[str, Any], expected: Collection[str]) -> tuple[bool, bool, bool, int]:
    """How well a dialect reads the first rows; better fits compare greater."""
    rows: Rows = []
    parsed = False
    with suppress(LeakgaugeError):
        rows.extend(islice(_rows(text[: 1 << 24], dialect), _SAMPLE_ROWS))
        parsed = True
    if not rows:
        return False, False, False, 0
    start = _header_index(rows, expected)
    header = rows[start][1]
    # Other quoting rules must explain the header or the tabs, or they would hide a stray quote.
    if dialect.get("quotechar") == "'" and f"'{header[-1]}'" not in text[: 1 << 16]:
        return False, False, False, 0
    regular = parsed and all(_fits(cells, header) for _, cells in rows[start:])
    return (
        _names_a_column(header, expected),
        len(header) > 1,
        regular and (len(header) > 1 or "quotechar" in dialect),
        -start,  # the wrong separator makes the header look like a title
    )
