"""Excel and OpenDocument workbooks."""

from collections.abc import Collection
from dataclasses import replace
from typing import BinaryIO

from python_calamine import CalamineError, CalamineWorkbook, SheetVisibleEnum

from leakgauge.data.grid import Rows, grid_table, header_index, names_a_column
from leakgauge.data.table import Format, Table, column_key
from leakgauge.data.users import as_text
from leakgauge.errors import LeakgaugeError, first_line


def read_workbook(file: BinaryIO, expected: Collection[str], sheet: str | None, header: bool) -> Table:
    """Without `sheet`, the only visible one that has cells, or the only one with an expected column."""
    try:
        book = CalamineWorkbook.from_filelike(file)
        shown = [each.name for each in book.sheets_metadata if each.visible == SheetVisibleEnum.Visible]
        names = (
            [name for name in book.sheet_names if column_key(name) == column_key(sheet)] if sheet else shown
        )
        filled = {name: rows for name in names if (rows := _rows(book, name))}
    except CalamineError as error:
        raise LeakgaugeError(f"not a readable workbook: {first_line(error)}") from error
    named = [
        n for n, rows in filled.items() if names_a_column(rows[header_index(rows, expected)][1], expected)
    ]
    candidates = named or list(filled)
    if not names or len(candidates) > 1:
        listed = ", ".join(repr(name) for name in book.sheet_names)
        raise LeakgaugeError(f"give --sheet with one of the workbook's sheets: {listed}")
    table = grid_table(
        filled[candidates[0]] if filled else [], expected, Format(".xlsx", header=header), "row"
    )
    skipped = [f"Read only the sheet {candidates[0]!r}, of {len(filled)}."] if len(filled) > 1 else []
    return replace(table, notes=(*skipped, *table.notes))


def _rows(book: CalamineWorkbook, name: str) -> Rows:
    cells = book.get_sheet_by_name(name, load_merged_cells=False).to_python(skip_empty_area=False)
    texts = ([cell if isinstance(cell, str) else as_text(cell) for cell in row] for row in cells)
    return [(number, row) for number, row in enumerate(texts, 1) if any(map(str.strip, row))]
