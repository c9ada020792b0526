"""A CSV's or a worksheet's cells to a table: find the header, and refuse a row that does not fit it."""

from collections.abc import Collection
from statistics import mode

from leakgauge.data.columns import STANDARD_NAMES, could_be_name, is_lone_name
from leakgauge.data.table import Format, Table, column_key
from leakgauge.errors import LeakgaugeError

SAMPLE_ROWS = 2000
_TITLE_ROWS = 10
Rows = list[tuple[int, list[str]]]  # with their numbers; none is blank


def grid_table(rows: Rows, expected: Collection[str], saved: Format, place: str) -> Table:
    """`expected` holds column names that mark the header. Without a header, columns are named 1, 2, 3."""
    if not rows:
        return Table([], [])
    start = header_index(rows, expected) if saved.header else 0
    first, header = rows[start]
    if start and expected == STANDARD_NAMES:
        _check_titles(rows, start, place)
    for number, cells in rows[start:]:
        if not fits(cells, header):
            raise LeakgaugeError(
                f"{place} {number} has {len(cells)} cells but the {'header' if saved.header else 'row'} on "
                f"{place} {first} has {len(header)}; put quotes around text that holds the separator or a "
                "line break" + (", or add a name for R's row names" * (len(cells) == len(header) + 1))
            )
    names = header if saved.header else [str(index + 1) for index in range(len(header))]
    body = [
        (f"{place} {number}", dict(zip(names, cells, strict=False)))
        for number, cells in rows[start + saved.header :]
    ]
    notes = [f"Skipped {start} row(s) above the header on {place} {first}."] if start else []
    return Table(names, body, notes, saved)


def fits(cells: list[str], header: list[str]) -> bool:
    same = len(cells) == len(header)
    return same or (len(cells) >= _filled_width(header) and _filled_width(cells) <= len(header))


def _filled_width(cells: list[str]) -> int:
    return max(index + 1 for index, cell in enumerate(cells) if cell.strip())


def names_a_column(cells: list[str], expected: Collection[str]) -> bool:
    return any(column_key(cell[:200]) in expected for cell in cells)


def header_index(rows: Rows, expected: Collection[str]) -> int:
    """The first row that names an expected column, or else the first that is as wide as the data."""
    named = (i for i, (_, cells) in enumerate(rows[:_TITLE_ROWS]) if names_a_column(cells, expected))
    return next(named, _first_wide(rows))


def _first_wide(rows: Rows) -> int:
    width = mode(_filled_width(cells) for _, cells in rows[:SAMPLE_ROWS])
    return next((i for i, (_, cells) in enumerate(rows[:_TITLE_ROWS]) if _filled_width(cells) >= width), 0)


def _check_titles(rows: Rows, start: int, place: str) -> None:
    """A record that happens to hold a standard name must not become the header."""
    wide = _first_wide(rows)
    number, cells = rows[wide]
    keys = [column_key(cell[:200]) for cell in cells if cell.strip()]
    # Above a single column, taking one line for a title or for the header leaves the same records.
    plausible = any(map(could_be_name, keys)) if len(keys) > 1 else start > wide + 1 and is_lone_name(keys[0])
    if wide < start and plausible:
        raise LeakgaugeError(
            f"either {place} {number} or {place} {rows[start][0]} could be the header; give --text COLUMN"
        )
