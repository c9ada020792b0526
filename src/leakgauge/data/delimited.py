"""CSV and TSV: find the separator and the quotes."""

import csv
import io
from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import replace
from itertools import islice
from typing import Any

from leakgauge.data.grid import SAMPLE_ROWS, Rows, fits, grid_table, header_index, names_a_column
from leakgauge.data.table import Format, Table
from leakgauge.errors import LeakgaugeError

# csv.Sniffer takes letters and spaces for separators in prose, so each dialect is tried instead.
_DIALECTS: list[dict[str, Any]] = [
    *({"delimiter": delimiter, "quotechar": quote} for quote in "\"'" for delimiter in ",;\t|"),
    {"delimiter": "\t", "quoting": csv.QUOTE_NONE},
]


def parse_delimited(text: str, expected: Collection[str], usual: Format) -> Table:
    """`expected` holds column names that mark the header. The usual delimiter breaks ties."""
    csv.field_size_limit(2**31 - 1)
    dialect = max(_DIALECTS, key=lambda d: (*_fit(text, d, expected), d["delimiter"] == usual.delimiter))
    return grid_table(
        list(_rows(text, dialect)), expected, replace(usual, delimiter=dialect["delimiter"]), "line"
    )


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


def _fit(text: str, dialect: dict[str, Any], expected: Collection[str]) -> tuple[int, ...]:
    """How well a dialect reads the first rows; better fits compare greater."""
    rows: Rows = []
    parsed = False
    with suppress(LeakgaugeError):
        rows.extend(islice(_rows(text[: 1 << 24], dialect), SAMPLE_ROWS))
        parsed = True
    if not rows:
        return (0,) * 5
    start = header_index(rows, expected)
    header = rows[start][1]
    # Other quoting rules must explain the header or the tabs, or they would hide a stray quote.
    if dialect.get("quotechar") == "'" and f"'{header[-1]}'" not in text[: 1 << 16]:
        return (0,) * 5
    regular = parsed and all(fits(cells, header) for _, cells in rows[start:])
    regular = regular and (len(header) > 1 or "quotechar" in dialect)
    return (
        names_a_column(header, expected),
        len(header) > 1,
        regular,
        -start,  # the wrong separator makes the header look like a title
        regular * len(rows),  # and a text of nothing but separators look like a blank row
    )
