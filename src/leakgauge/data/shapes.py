"""A source to records, with their users, labels and identifiers."""

import hashlib
import os
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, cast

from pydantic_core import to_json

from leakgauge.data.cells import ALPACA, cell, record_of
from leakgauge.data.columns import STANDARD_NAMES, listed, obvious_columns
from leakgauge.data.identifiers import Identifier
from leakgauge.data.labelled import Labelled, flatten
from leakgauge.data.read import Hints, Source, read_table
from leakgauge.data.records import Chat, Completion, Record, Shape, other_fields, plain_form
from leakgauge.data.table import Format, Table, column_key
from leakgauge.data.users import as_text, leaf_cells, person_column, person_of, user_id
from leakgauge.data.values import Value, ambiguous, value_of
from leakgauge.errors import LeakgaugeError

MAX_LABEL = 200  # characters
_NO_HINTS = Hints()


@dataclass(frozen=True)
class Data:
    records: list[Record]
    shape: Shape
    columns: tuple[str, ...]
    notes: tuple[str, ...]
    users: list[str] | None  # whose each record is
    labels: list[str] | None  # blank where a record has none
    person_column: str | None  # without users, a column that seems to hold them
    rows: list[Mapping[Any, Any]]  # each record's whole row
    names: dict[str, str]  # every column's key and spelling, in the file's order
    format: Format
    skipped: int  # rows with nothing to learn
    released: tuple[str, ...] = ()  # the keys of the columns that synthetic records keep

    @cached_property
    def values(self) -> list[tuple[Value, ...]] | None:
        """Each record's, in the released columns."""
        cells = ((cell(row, key, False) for key in self.released) for row in self.rows)
        return [tuple(map(value_of, row)) for row in cells] if self.released else None

    def releasing(self, columns: Sequence[str], taken: Collection[str]) -> "Data":
        """`taken` holds the keys of the user's and the label's columns."""
        for key in columns:
            if key not in self.names:
                raise LeakgaugeError(f"--columns: no column is named {key!r}")
            if key in (*self.columns, *taken):
                raise LeakgaugeError(f"--columns: {key!r} is already the text, the user or the label")
        data = replace(self, released=tuple(columns))
        for key, column in zip(columns, zip(*data.values or (), strict=True), strict=True):
            if found := ambiguous(column):
                raise LeakgaugeError(
                    f"--columns: {key!r} holds {found[0]!r} beside {found[1]!r}, so it is unclear which mark "
                    "starts the decimals. Save it with decimal points and no marks between thousands"
                )
        return data

    def identifiers(self, columns: Sequence[str]) -> list[list[Identifier]]:
        """Each record's values in these columns."""
        keys = sorted(set(map(column_key, columns)))
        if missing := [key for key in keys if key not in self.names]:
            raise LeakgaugeError(f"--identifiers: no column is named {missing[0]!r}")
        return [[Identifier(key, as_text(cell(row, key, False))) for key in keys] for row in self.rows]

    def labelled(self) -> list[Labelled]:
        return list(map(Labelled, map(flatten, self.records), self.labels or [""] * len(self.records)))

    @cached_property
    def record_digests(self) -> list[bytes]:
        return [hashlib.sha256(to_json(plain_form(record))).digest() for record in self.records]

    @property
    def digest(self) -> str:
        """Of the records alone, whatever their order or the file's format."""
        return hashlib.sha256(b"".join(sorted(self.record_digests))).hexdigest()

    @property
    def rows_digest(self) -> str:
        """Skipped rows count too, or reusing a stored answer would show that an added row was one."""
        return hashlib.sha256(b"".join([self.skipped.to_bytes(8), *sorted(self.row_digests)])).hexdigest()

    @cached_property
    def row_digests(self) -> list[bytes]:
        """Of all that is used of each row."""
        rows = zip(
            self.record_digests,
            self.records,
            *filter(None, (self.people, self.labels, self.values)),
            strict=True,
        )
        return [
            hashlib.sha256(digest + to_json(rest)).digest()
            if (rest := [*cells, *other_fields(record)])
            else digest
            for digest, record, *cells in cast(Iterable[tuple[Any, ...]], rows)
        ]

    @cached_property
    def people(self) -> list[str] | None:
        spelled = {user: person_of(user) for user in set(self.users or ())}
        return [spelled[user] for user in self.users] if self.users else None


@dataclass(frozen=True)
class DataSummary:
    records: int
    users: int | None
    shape: Shape
    columns: tuple[str, ...]
    usable: int
    tokens: int
    records_cut: int
    tokens_cut: int
    notes: tuple[str, ...]


def load_records(
    source: Source,
    columns: tuple[str, ...] = (),
    hints: Hints = _NO_HINTS,
    user: str | None = None,
    label: str | None = None,
) -> Data:
    """`columns` names the text, or the prompt and the completion; without it they must be obvious."""
    keys = tuple(map(column_key, columns))
    try:
        table = read_table(source, keys or STANDARD_NAMES, hints)
        return _shape(table, keys, user and column_key(user), label and column_key(label))
    except LeakgaugeError as error:
        if isinstance(source, str | os.PathLike):
            raise LeakgaugeError(f"{os.fspath(source)}: {error}") from error
        raise


def _shape(table: Table, keys: tuple[str, ...], user: str | None, label: str | None) -> Data:
    if not table.rows:
        raise LeakgaugeError("there are no records")
    keys = _checked(table, keys, [key for key in (user, label) if key is not None])
    records, users, labels, rows = [], [], [], []
    for place, row in table.rows:
        try:
            if (record := record_of(row, keys)) is not None:
                records.append(record)
                rows.append(row)
                users += [] if user is None else [user_id(cell(row, user), user)]
                labels += [] if label is None else [_label(cell(row, label, required=False), label)]
        except LeakgaugeError as error:
            raise LeakgaugeError(f"{place}: {error}") from error
    if not records:
        raise LeakgaugeError(f"there are no records: every {keys[-1]!r} is blank or has no assistant turn")
    if len({type(record) for record in records}) > 1:
        raise LeakgaugeError(f"{keys[-1]!r} mixes plain text with lists of messages")
    shapes: dict[type, Shape] = {str: "text", Completion: "prompt and completion", Chat: "messages"}
    blank = len(table.rows) - len(records)
    notes = [f"Skipped {blank} row(s) with nothing to learn in {keys[-1]!r}."] if blank else []
    if alike := len(set(users)) - len(set(map(person_of, set(users)))):
        notes.append(
            f"{alike:,} user id(s) are another's in other case, spacing or digits, and count as that user."
        )
    return Data(
        records,
        shapes[type(records[0])],
        keys,
        (*table.notes, *notes),
        users or None,
        labels or None,
        None if users else person_column(table, (*keys, label or "")),
        rows,
        {column_key(name): str(name).strip() for name in table.columns},
        table.format,
        blank,
    )


def _checked(table: Table, keys: tuple[str, ...], others: list[str]) -> tuple[str, ...]:
    keys, present = keys or obvious_columns(table, set(others)), [column_key(name) for name in table.columns]
    present += {column_key(name) for name, _ in leaf_cells(table.rows[0][1])} - set(present)
    for key in (*keys, *others):
        if key in others and [*keys, *others].count(key) > 1:
            raise LeakgaugeError(f"{key!r} can be only one of the text, the user and the label")
        if present.count(key) > 1 or (key not in present and (keys, key) != (ALPACA, "input")):
            problem = "more than one column is" if key in present else "no column is"
            raise LeakgaugeError(f"{problem} named {key!r}; the columns are {listed(table)}")
    return keys


def _label(value: Any, key: str) -> str:
    text = as_text(value).encode(errors="replace").decode()
    if isinstance(value, list | Mapping) or len(text) > MAX_LABEL:
        raise LeakgaugeError(f"the label in {key!r} should be one value of up to {MAX_LABEL} characters")
    return text
