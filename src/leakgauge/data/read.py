"""A file or an in-memory table to rows."""

import json
import os
import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from leakgauge.data.delimited import parse_delimited
from leakgauge.data.table import Table, table_of
from leakgauge.errors import LeakgaugeError, first_line

# A path, a pandas DataFrame, a datasets.Dataset, or a list of dicts or strings.
Source = str | os.PathLike[str] | Iterable[Any]
_SUFFIXES = (".csv", ".tsv", ".jsonl", ".ndjson", ".json", ".parquet", ".txt")
_CONTENT = re.compile(r"\S")


def read_table(source: Source, expected: Collection[str], encoding: str | None) -> Table:
    if not isinstance(source, str | os.PathLike):
        if hasattr(source, "iloc"):
            frame: Any = source
            frame = frame.astype(object).where(frame.notna(), None)
            source = frame.tolist() if frame.ndim == 1 else frame.to_dict("records")
        if isinstance(source, Mapping) or not isinstance(source, Iterable):
            raise LeakgaugeError("the data must be a path, a DataFrame, one Dataset or a list of records")
        return table_of(_numbered(source))
    path = Path(source)
    suffix = path.suffix.lower()
    if not path.is_file():
        raise LeakgaugeError("this is a folder, not a file" if path.is_dir() else "no such file")
    if suffix not in _SUFFIXES:
        raise LeakgaugeError(f"unknown file type; the name must end in one of {', '.join(_SUFFIXES)}")
    if suffix == ".parquet":
        return table_of(_numbered(_parquet_rows(path)))
    text = _decode(path.read_bytes(), encoding)
    if suffix == ".txt":
        return table_of((f"line {n}", line) for n, line in enumerate(text.split("\n"), 1) if line.strip())
    if suffix in (".csv", ".tsv"):
        return parse_delimited(text, expected, "\t" if suffix == ".tsv" else ",")
    values = list(_json_values(text))
    return table_of(_unwrap(*values[0]) if len(values) == 1 else values)


def _decode(content: bytes, encoding: str | None) -> str:
    try:
        text = content.decode(encoding or json.detect_encoding(content))
    except UnicodeError as error:
        raise LeakgaugeError(
            f"cannot read the text ({error}); save it as UTF-8 or give --encoding, "
            "such as cp1252 for Western Windows"
        ) from error
    return text.removeprefix("\ufeff").replace("\r\n", "\n").replace("\r", "\n")


def _numbered(items: Iterable[Any]) -> Iterator[tuple[str, Any]]:
    return ((f"record {number}", item) for number, item in enumerate(items, 1))


def _parquet_rows(path: Path) -> Any:
    import pyarrow.parquet

    try:
        return pyarrow.parquet.ParquetFile(path).read().to_pylist()
    except (pyarrow.ArrowException, OSError) as error:
        raise LeakgaugeError(f"not a readable Parquet file: {first_line(error)}") from error


def _json_values(text: str) -> Iterator[tuple[str, Any]]:
    """Every top-level value, so that JSON and JSON Lines read alike under either suffix."""
    decoder, line, start, end = json.JSONDecoder(), 1, 0, 0
    while found := _CONTENT.search(text, end):
        line += text.count("\n", start, found.start())
        start = found.start()
        try:
            value, end = decoder.raw_decode(text, start)
        except json.JSONDecodeError as error:
            raise LeakgaugeError(
                f"the value that starts on line {line} is not valid JSON: {error}"
            ) from error
        except (RecursionError, ValueError) as error:
            raise LeakgaugeError(f"line {line} is nested too deeply or holds an endless number") from error
        yield f"line {line}", value


def _unwrap(place: str, value: Any) -> Iterable[tuple[str, Any]]:
    """A file with one value: a list of records, an object around such a list, or a single record."""
    if isinstance(value, dict) and not {"text", "messages", "prompt"} & {key.casefold() for key in value}:
        lists = [inner for inner in value.values() if isinstance(inner, list)]
        value = lists[0] if len(lists) == 1 else value
    return _numbered(value) if isinstance(value, list) else [(place, value)]
