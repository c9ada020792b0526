"""A file, a folder or an in-memory table to rows."""

import io
import json
import os
import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path, PurePath
from typing import Any

from leakgauge.data.containers import Files, archive_files, folder_files, suffix_of, unpacked
from leakgauge.data.delimited import parse_delimited, parse_lines
from leakgauge.data.nested import json_records
from leakgauge.data.table import Format, Table, column_key, table_of
from leakgauge.errors import LeakgaugeError, first_line

# A path, a pandas DataFrame, a datasets.Dataset, or a list of dicts or strings.
Source = str | os.PathLike[str] | Iterable[Any]
_WORKBOOKS, _ARROW = (".xlsx", ".xlsm", ".xls", ".ods"), (".parquet", ".arrow", ".feather")
_TABLES = (".csv", ".tsv", ".jsonl", ".ndjson", ".json", *_ARROW, *_WORKBOOKS)
_TEXTS, _ARCHIVES = (".txt", ".md"), (".zip", ".tar")
_ABOUT = re.compile(r"(readme|licen[sc]e)\.md|(dataset_(infos?|dict)|state)\.json|cache-.*\.arrow", re.I)
_SHARD = re.compile(r"(.*)-\d+-of-\d+.*|(part|data|train|chunk|shard|)[-_]?\d+(-.*)?")


@dataclass(frozen=True)
class Hints:
    """What a file cannot say about itself."""

    encoding: str | None = None
    sheet: str | None = None
    header: bool = True


def read_table(source: Source, expected: Collection[str], hints: Hints) -> Table:
    if hasattr(source, "iloc"):
        return table_of(_numbered(_frame_rows(source)))
    if not isinstance(source, str | os.PathLike):
        if isinstance(source, Mapping) or not isinstance(source, Iterable):
            raise LeakgaugeError("the data must be a path, a DataFrame, one Dataset or a list of records")
        return table_of(_numbered(source))
    path = Path(source)
    if path.is_dir():
        return _read_files(folder_files(path), expected, hints)
    if not path.is_file():
        raise LeakgaugeError("no such file")
    if (suffix := suffix_of(path)) not in (known := (*_TABLES, ".txt", *_ARCHIVES)):
        raise LeakgaugeError(f"unknown file type; the name must end in one of {', '.join(known)}")
    if suffix not in _ARCHIVES:
        return _read_file(path, path.read_bytes(), expected, hints)
    files = archive_files(suffix, unpacked(path, path.read_bytes()))
    if len(files) == 1 and suffix_of(name := next(iter(files))) == ".txt":  # a packed file, not a folder
        return _read_file(name, files[name](), expected, hints)
    return _read_files(files, expected, hints)


def _read_file(name: PurePath, packed: bytes, expected: Collection[str], hints: Hints) -> Table:
    suffix, content = suffix_of(name), unpacked(name, packed)
    if suffix in _ARROW:
        return table_of(_numbered(_arrow_rows(content, suffix)), ".parquet")
    if suffix in _WORKBOOKS:
        from leakgauge.data.workbook import read_workbook

        return read_workbook(io.BytesIO(content), expected, hints.sheet, hints.header)
    text = _decode(content, hints.encoding)
    if suffix == ".txt":
        return parse_lines(text, expected)
    if suffix in (".csv", ".tsv"):
        return parse_delimited(
            text, expected, Format(suffix, "\t" if suffix == ".tsv" else ",", hints.header)
        )
    return table_of(json_records(text), suffix)


def _read_files(files: Files, expected: Collection[str], hints: Hints) -> Table:
    """Each text file is a record. Without any, the files are one table or its shards."""
    texts, tables = (
        [name for name in files if suffix_of(name) in suffixes and not _ABOUT.fullmatch(name.name)]
        for suffixes in (_TEXTS, _TABLES)
    )
    if not texts:
        return _read_shards({name: files[name] for name in tables}, expected, hints)
    rows = []
    for name in texts:
        with _inside(name):
            text = _decode(unpacked(name, files[name]()), hints.encoding)
        rows.append((str(name), {"text": text, "folder": name.parts[0] if name.parent.name else ""}))
    others = len(files) - len(texts)
    return replace(
        table_of(rows), notes=[f"Skipped {others} file(s) that are not notes in .txt or .md."] * bool(others)
    )


def _read_shards(files: Files, expected: Collection[str], hints: Hints) -> Table:
    def whole(name: PurePath) -> object:
        """What shards of one table share. A folder named `column=value` holds some of its rows."""
        match, folders = _SHARD.fullmatch(name.name.partition(".")[0]), name.parent.parts
        return (match[1] or match[2], *(part for part in folders if "=" not in part)) if match else name

    if not files:
        raise LeakgaugeError("it holds no .txt or .md file, and no table")
    if len(wholes := {whole(name): str(name) for name in files}) > 1:
        listed = ", ".join(list(wholes.values())[:6])
        raise LeakgaugeError(f"it holds several tables or splits ({listed}); give one of them")
    rows, notes, columns = [], list[str](), list[str]()
    for name, content in files.items():
        with _inside(name):
            table = _read_file(name, content(), expected, hints)
        shared = dict(part.split("=", 1) for part in name.parent.parts if "=" in part)
        rows += [(f"{name}, {place}", {**row, **shared}) for place, row in table.rows]
        notes += table.notes
        columns += [
            c for c in (*table.columns, *shared) if column_key(c) not in set(map(column_key, columns))
        ]
    return Table(columns, rows, notes, table.format)


@contextmanager
def _inside(name: PurePath) -> Iterator[None]:
    try:
        yield
    except LeakgaugeError as error:
        raise LeakgaugeError(f"{name}: {error}") from error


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


def _frame_rows(frame: Any) -> Any:
    frame = frame.to_frame("text") if frame.ndim == 1 else frame
    # An index may hold the people's ids. Plain row numbers do not, even if joining frames repeated them.
    if (any(frame.index.names) or frame.index.dtype.kind != "i") and not {*frame.index.names} & {
        *frame.columns
    }:
        frame = frame.reset_index()
    return frame.astype(object).where(frame.notna(), None).to_dict("records")


def _arrow_rows(content: bytes, suffix: str) -> Any:
    import pyarrow.parquet

    file = pyarrow.BufferReader(content)
    try:
        if suffix == ".parquet":
            return pyarrow.parquet.ParquetFile(file).read().to_pylist()
        opened = (pyarrow.ipc.open_file if content.startswith(b"ARROW1") else pyarrow.ipc.open_stream)(file)
        return opened.read_all().to_pylist()
    except (pyarrow.ArrowException, OSError) as error:
        raise LeakgaugeError(f"not a readable {suffix[1:].capitalize()} file: {first_line(error)}") from error
