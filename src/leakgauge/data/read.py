"""A file, a folder or an in-memory table to rows."""

import gzip
import io
import json
import os
import zlib
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from leakgauge.data.delimited import parse_delimited
from leakgauge.data.nested import json_records
from leakgauge.data.table import Format, Table, table_of
from leakgauge.errors import LeakgaugeError, first_line

# A path, a pandas DataFrame, a datasets.Dataset, or a list of dicts or strings.
Source = str | os.PathLike[str] | Iterable[Any]
MAX_UNPACKED = 2 << 30
_WORKBOOKS = (".xlsx", ".xlsm", ".xls", ".ods")
_SUFFIXES = (".csv", ".tsv", ".jsonl", ".ndjson", ".json", ".parquet", ".txt", *_WORKBOOKS)


@dataclass(frozen=True)
class Hints:
    """What a file cannot say about itself."""

    encoding: str | None = None
    sheet: str | None = None
    header: bool = True


def read_table(source: Source, expected: Collection[str], hints: Hints) -> Table:
    if not isinstance(source, str | os.PathLike):
        if hasattr(source, "iloc"):
            frame: Any = source
            frame = frame.astype(object).where(frame.notna(), None)
            source = frame.tolist() if frame.ndim == 1 else frame.to_dict("records")
        if isinstance(source, Mapping) or not isinstance(source, Iterable):
            raise LeakgaugeError("the data must be a path, a DataFrame, one Dataset or a list of records")
        return table_of(_numbered(source))
    path = Path(source)
    if path.is_dir():
        return _read_folder(path, hints.encoding)
    suffix = Path(path.name.lower().removesuffix(".gz")).suffix
    if not path.is_file():
        raise LeakgaugeError("no such file")
    if suffix not in _SUFFIXES:
        raise LeakgaugeError(f"unknown file type; the name must end in one of {', '.join(_SUFFIXES)}")
    if suffix == ".parquet":
        return table_of(_numbered(_parquet_rows(_content(path))), suffix)
    if suffix in _WORKBOOKS:
        from leakgauge.data.workbook import read_workbook

        return read_workbook(io.BytesIO(_content(path)), expected, hints.sheet, hints.header)
    text = _decode(_content(path), hints.encoding)
    if suffix == ".txt":
        lines = enumerate(text.split("\n"), 1)
        return table_of(((f"line {n}", line) for n, line in lines if line.strip()), suffix)
    if suffix in (".csv", ".tsv"):
        return parse_delimited(
            text, expected, Format(suffix, "\t" if suffix == ".tsv" else ",", hints.header)
        )
    return table_of(json_records(text), suffix)


def _read_folder(root: Path, encoding: str | None) -> Table:
    """Each .txt file is a record. The column `folder` holds the name of its top folder, if it has one."""
    rows, others = [], 0
    for path in _files(root):
        name = path.relative_to(root)
        if path.suffix.lower() != ".txt":
            others += 1
            continue
        try:
            text = _decode(path.read_bytes(), encoding)
        except LeakgaugeError as error:
            raise LeakgaugeError(f"{name}: {error}") from error
        rows.append((str(name), {"text": text, "folder": name.parts[0] if name.parent.name else ""}))
    if not rows:
        raise LeakgaugeError("this folder holds no .txt file")
    return replace(table_of(rows), notes=[f"Skipped {others} file(s) that are not .txt."] * bool(others))


def _files(folder: Path) -> Iterator[Path]:
    for path in sorted(folder.iterdir()):
        if not (
            path.name.startswith(".") or (path / "leakgauge.json").is_file()
        ):  # or a run would read its own output
            yield from _files(path) if path.is_dir() else [path]


def _content(path: Path) -> bytes:
    if path.suffix.lower() != ".gz":
        return path.read_bytes()
    try:
        with gzip.open(path) as file:
            size = file.seek(MAX_UNPACKED + 1)  # which keeps nothing in memory
            if size > MAX_UNPACKED:
                raise LeakgaugeError(f"it unpacks to more than the limit of {MAX_UNPACKED >> 30} GiB")
            file.seek(0)
            return file.read()
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise LeakgaugeError(f"not a whole gzip file: {first_line(error)}") from error


def _decode(content: bytes, encoding: str | None) -> str:
    try:
        text = content.decode(encoding or json.detect_encoding(content))
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise LeakgaugeError(
            f"line {line} is not {error.encoding} text; save the file as UTF-8 or give --encoding, "
            "such as cp1252 for Western Windows"
        ) from error
    return text.removeprefix("\ufeff").replace("\r\n", "\n").replace("\r", "\n")


def _numbered(items: Iterable[Any]) -> Iterator[tuple[str, Any]]:
    return ((f"record {number}", item) for number, item in enumerate(items, 1))


def _parquet_rows(content: bytes) -> Any:
    import pyarrow.parquet

    try:
        return pyarrow.parquet.ParquetFile(pyarrow.BufferReader(content)).read().to_pylist()
    except (pyarrow.ArrowException, OSError) as error:
        raise LeakgaugeError(f"not a readable Parquet file: {first_line(error)}") from error
