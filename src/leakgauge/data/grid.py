"""A CSV's or a worksheet's cells to a table: find the header, and refuse a row that does not fit it."""

from collections.abc import Collection
from statistics import mode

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
    for number, cells in rows[start:]:
        if not fits(cells, header):
            raise LeakgaugeError(
                f"{place} {number} has {len(cells)} cells but the {'header' if saved.header else 'row'} on "
                f"{place} {first} has {len(header)}; put quotes around text that holds the separator or a "
                "line break"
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
    width = mode(_filled_width(cells) for _, cells in rows[:SAMPLE_ROWS])
    top = [(i, cells) for i, (_, cells) in enumerate(rows[:_TITLE_ROWS]) if _filled_width(cells) >= width]
    return next((i for i, cells in top if names_a_column(cells, expected)), top[0][0] if top else 0)
