"""Records to a file in the format, and with the column names, of the one that was read."""

import csv
import json
import re
from collections.abc import Mapping, Sequence
from datetime import date, datetime
from pathlib import Path
from typing import Any

from leakgauge.data.table import Format
from leakgauge.errors import LeakgaugeError

MAX_SHEET_ROWS = 1_048_575
_NUMBER = re.compile(r"[-+]?\d+([.,]\d+)?")
_FORMULA = re.compile(
    r"^(?=\s*[=+\-@\uff1d\uff0b\uff0d\uff20])"
    # A spreadsheet that expects another separator starts a cell here. A list's dash alone runs nothing.
    r"|(?<=[,;\t\n\r])(?=[ \"]{0,9}(?:=|[+\-@][^,;\t\n\r]{0,255}(?:\w\(|\|)))"
)


def write_rows(stem: Path, rows: Sequence[Mapping[str, Any]], saved: Format) -> Path:
    """All rows have the same names."""
    path = stem.with_suffix(saved.suffix)
    if saved.suffix == ".parquet":
        import pyarrow.parquet

        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), path)
    elif saved.suffix == ".xlsx":
        _write_workbook(path, [list(rows[0])] * saved.header + [list(row.values()) for row in rows])
    elif saved.suffix in (".csv", ".tsv"):
        grid = _grid(rows, saved)
        # Excel needs the byte-order mark to read UTF-8, and some programs trip on it; so only if it matters.
        encoding = "utf-8" if all(cell.isascii() for cells in grid for cell in cells) else "utf-8-sig"
        with path.open("w", encoding=encoding, newline="") as file:
            csv.writer(file, delimiter=saved.delimiter).writerows(map(_inert, cells) for cells in grid)
    elif saved.suffix == ".txt":
        path.write_text("".join(" ".join(row["text"].splitlines()) + "\n" for row in rows), encoding="utf-8")
    else:
        lines = [json.dumps(row, default=_as_text) for row in rows]
        whole = "[\n" + ",\n".join(lines) + "\n]" if saved.suffix == ".json" else "\n".join(lines)
        path.write_text(whole + "\n", encoding="utf-8")
    return path


def _grid(rows: Sequence[Mapping[str, Any]], saved: Format) -> list[list[str]]:
    return [list(rows[0])] * saved.header + [list(map(_as_text, row.values())) for row in rows]


def _as_text(value: Any) -> str:
    if isinstance(value, str | None):
        return value or ""
    return value.isoformat() if isinstance(value, date) else json.dumps(value, ensure_ascii=False)


def _inert(cell: str) -> str:
    """An apostrophe keeps a spreadsheet from running text as a formula."""
    return cell if _NUMBER.fullmatch(cell) else _FORMULA.sub("'", cell)


def _write_workbook(path: Path, grid: list[list[Any]]) -> None:
    from xlsxwriter import Workbook

    if len(grid) > MAX_SHEET_ROWS + 1:
        raise LeakgaugeError(f"a worksheet holds {MAX_SHEET_ROWS:,} records at most; lower --count")
    with (
        path.open("wb") as file,
        Workbook(file, {"in_memory": True, "default_date_format": "yyyy-mm-dd"}) as book,
    ):
        book.set_properties({"created": datetime(1980, 1, 1)})  # the time of a run is not for release
        sheet = book.add_worksheet()
        for row, cells in enumerate(grid):
            for column, cell in enumerate(cells):
                if isinstance(cell, int | float | date | None):
                    sheet.write(row, column, cell)
                else:  # `write` would take some text for a formula or a link
                    sheet.write_string(row, column, _as_text(cell))
