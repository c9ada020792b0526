"""Rows of named values, whatever file or object they came from."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any

from leakgauge.errors import LeakgaugeError


@dataclass(frozen=True)
class Format:
    """How a table was saved, so that another can be saved alike."""

    suffix: str = ".jsonl"
    delimiter: str = ","
    header: bool = False  # the first row was taken for the columns' names


@dataclass(frozen=True)
class Table:
    columns: Sequence[Any]
    rows: Sequence[tuple[str, Mapping[Any, Any]]]  # each with its place, such as "line 7", for messages
    notes: Sequence[str] = ()
    format: Format = field(default_factory=Format)


@lru_cache(maxsize=4096, typed=True)
def column_key(name: object) -> str:
    return str(name).strip().casefold()


def table_of(items: Iterable[tuple[str, Any]], suffix: str = ".jsonl") -> Table:
    """From placed mappings or strings."""
    rows = []
    for place, item in items:
        if not isinstance(item, Mapping | str | None):
            raise LeakgaugeError(f"{place} should be an object or a string, not {type(item).__name__}")
        rows.append((place, item if isinstance(item, Mapping) else {"text": item}))
    columns = {column_key(name): name for name in dict.fromkeys(name for _, row in rows for name in row)}
    return Table(list(columns.values()), rows, format=Format(suffix))
