"""CSV, TSV and lines of text: find the separator and the quotes.

No single row may change how the others are read. So a file is refused if it is one bad row away from
another reading.
"""

import csv
import io
import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from leakgauge.data.columns import is_usual_name
from leakgauge.data.grid import SAMPLE_ROWS, Rows, fits, grid_table, header_index, names_a_column
from leakgauge.data.table import Format, Table, column_key, table_of
from leakgauge.errors import LeakgaugeError

_ONE_COLUMN = "\x1f"  # a separator that text does not hold
# csv.Sniffer takes letters and spaces for separators in prose, so each dialect is tried instead.
_DIALECTS: list[dict[str, Any]] = [
    *({"delimiter": delimiter, "quotechar": quote} for quote in "'\"" for delimiter in f",;\t|{_ONE_COLUMN}"),
    {"delimiter": "\t", "quoting": csv.QUOTE_NONE},
]
_QUOTED_NAMES = re.compile(r'"[^"]{0,60}"(?:([,;\t ])"[^"]{0,60}")*\n')


@dataclass(frozen=True)
class _Reading:
    lines: Sequence[str]
    dialect: dict[str, Any]
    header_line: int
    header: list[str]

    @cached_property
    def parsed(self) -> tuple[Rows, list[int]]:
        return _parse(self.lines, self.dialect, self)


def parse_delimited(text: str, expected: Collection[str], usual: Format) -> Table:
    """`expected` holds column names that mark the header. The usual delimiter breaks ties."""
    csv.field_size_limit(2**31 - 1)
    lines = io.StringIO(text).readlines()
    if usual.header and (table := _r_table(lines, usual)):
        return table

    def rank(reading: _Reading) -> tuple[bool, bool]:
        return names_a_column(reading.header, expected), len(reading.header) > 1

    readings = [reading for dialect in _DIALECTS if (reading := _opening(lines, dialect, expected))]
    # The wrong separator makes the header look like a title.
    readings.sort(key=lambda each: (each.header_line, each.dialect["delimiter"] != usual.delimiter))
    if not readings:
        _refuse(_parse(lines, {})[1])
        return Table([], [])
    best = [each for each in readings if rank(each) == max(map(rank, readings))]
    chosen = next((each for each in best if not each.parsed[1]), best[0])
    rows, faults = chosen.parsed
    _refuse([line for line in faults[:1] if line not in dict(rows)])
    for rival in readings if not faults else ():
        if rival.header_line <= chosen.header_line and len(rival.header) > 1 and rival is not chosen:
            _check_rival(
                chosen, rival, before=readings.index(rival) < readings.index(chosen) or rival not in best
            )
    delimiter = chosen.dialect["delimiter"].replace(_ONE_COLUMN, usual.delimiter)
    return grid_table(rows, expected, replace(usual, delimiter=delimiter), "line")


def _opening(lines: Sequence[str], dialect: dict[str, Any], expected: Collection[str]) -> _Reading | None:
    """None if the header shows that this is not the file's dialect."""
    if not (rows := _parse(lines[: 4 * SAMPLE_ROWS], dialect)[0]):
        return None
    line, header = rows[header_index(rows, expected)]
    if len(header) == 1 and _ONE_COLUMN not in dialect.values():  # that may be a record which lacks cells
        line, header = rows[header_index(rows, ())]
    if dialect.get("quotechar") == "'" and not lines[line - 1].rstrip().endswith(f"'{header[-1]}'"):
        return None
    return (
        _Reading(lines, dialect, line, header) if len(header) > 1 or _ONE_COLUMN in dialect.values() else None
    )


def _parse(
    lines: Sequence[str], dialect: dict[str, Any], under: _Reading | None = None
) -> tuple[Rows, list[int]]:
    """The rows, and the first two lines that have a stray quote or do not fit the header."""
    rows, faults, line = Rows(), list[int](), 1
    while line <= len(lines) and len(faults) < 2:
        first, reader = line, csv.reader(lines[line - 1 :], strict=True, **dialect)
        try:
            for cells in reader:
                if any(map(str.strip, cells)):
                    rows.append((line, cells))
                    if under and line > under.header_line and not fits(cells, under.header):
                        faults.append(line)
                line = first + reader.line_num
                if len(faults) == 2:
                    break
        except csv.Error:
            faults.append(line)
            line += 1
    return rows, faults


def _check_rival(chosen: _Reading, rival: _Reading, before: bool) -> None:
    """`before` says that the rival could be chosen, but for its bad rows."""
    own, (rows, faults) = dict(chosen.parsed[0]), rival.parsed
    if (
        before
        and len(faults) == 1
        and any(own.get(line) != cells for line, cells in rows if line not in faults)
    ):
        raise LeakgaugeError(
            f"line {faults[0]} has a stray quote or the wrong number of cells, and the other rows would read "
            "differently without it; mend that line"
        )
    if "quoting" in rival.dialect and not faults and rival.header == chosen.header and len(rows) != len(own):
        line = min(line for line, _ in rows if line not in own) - 1
        raise LeakgaugeError(f"a quote on line {line} joins lines that each look like a row; mend that line")


def _refuse(lines: Sequence[int]) -> None:
    if lines:
        raise LeakgaugeError(f"line {lines[0]} has a stray or unclosed quote")


def _r_table(lines: Sequence[str], usual: Format) -> Table | None:
    """R's `write.table` quotes its header, and has no cell in it for the row names."""
    if not (len(lines) > 1 and (names := _QUOTED_NAMES.fullmatch(lines[0])) and lines[1].startswith('"')):
        return None
    if not (delimiter := names[1] or (re.findall(r'^"\d+"([,;\t ])"', lines[1]) or [None])[0]):
        return None
    for escape in (None, "\\"):
        ((_, header), *body), faults = _parse(lines, {"delimiter": delimiter, "escapechar": escape})
        if not faults and {len(cells) for _, cells in body} == {len(header) + 1}:
            saved = replace(usual, delimiter=usual.delimiter if delimiter == " " else delimiter)
            return grid_table([(1, header), *((line, cells[1:]) for line, cells in body)], (), saved, "line")
    return None


def parse_lines(text: str, expected: Collection[str]) -> Table:
    """A record a line, unless the file is a table. As lines, its ids would be learned and never noticed."""
    lines = [(f"line {n}", line) for n, line in enumerate(text.split("\n"), 1) if line.strip()]
    first = lines[0][1] if lines else ""
    names = [column_key(name).strip('"') for name in re.split(r'[\t,;|]|" "', first[:2000])]
    named = any(name in expected or is_usual_name(name) for name in names)
    if len(names) > 1 and named and all(len(name.split()) < 4 for name in names):
        table = parse_delimited(text, expected, Format(".tsv", "\t", header=True))
        if len(table.columns) > 1:
            return table
        raise LeakgaugeError("it looks like a table; save it as .csv or .tsv")
    if 2 * sum("\t" in line.strip() for _, line in lines) > len(lines) > 1 and len(expected) > 1:
        raise LeakgaugeError(
            "most lines hold tabs, so it looks like a table; rename it to .tsv or, if each line is one "
            "record, give --text text"
        )
    return table_of(lines, ".txt")
