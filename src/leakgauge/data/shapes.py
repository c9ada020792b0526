"""Rows to records: which columns hold the text, and in which of TRL's shapes."""

import hashlib
import json
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from statistics import median
from typing import Any

import numpy as np
from pydantic_core import to_json

from leakgauge.data.identifiers import Identifier
from leakgauge.data.read import Source, read_table
from leakgauge.data.records import Chat, Completion, Message, Record, Shape
from leakgauge.data.table import Table, column_key
from leakgauge.data.users import as_text, person_column, user_id
from leakgauge.errors import LeakgaugeError

MAX_CHARACTERS = 1_000_000
_STANDARD = (("text",), ("prompt", "completion"), ("messages",))
_ROLES = ("system", "developer", "user", "assistant", "tool")
_COLUMN_NAME = re.compile(r"[\w.()/#-]+( [\w()/#-]+){0,2}")


@dataclass(frozen=True)
class Data:
    records: list[Record]
    shape: Shape
    columns: tuple[str, ...]
    notes: tuple[str, ...]
    users: list[str] | None  # whose each record is
    person_column: str | None  # without users, a column that seems to hold them
    rows: list[Mapping[Any, Any]]  # each record's whole row

    def identifiers(self, columns: Sequence[str]) -> list[list[Identifier]]:
        """Each record's values in these columns."""
        keys, spellings = set(map(column_key, columns)), {name for row in self.rows for name in row}
        if missing := keys - set(map(column_key, spellings)):
            raise LeakgaugeError(f"--identifiers: no column is named {min(missing)!r}")
        names = sorted((name for name in spellings if column_key(name) in keys), key=str)
        return [[Identifier(column_key(name), as_text(row.get(name))) for name in names] for row in self.rows]

    @property
    def digest(self) -> str:
        """Of the records alone, whatever their order or the file's format."""
        plain = (to_json(record) for record in self.records)
        return hashlib.sha256(b"".join(sorted(hashlib.sha256(text).digest() for text in plain))).hexdigest()


def load_records(
    source: Source, columns: tuple[str, ...] = (), encoding: str | None = None, user: str | None = None
) -> Data:
    """`columns` names the text, or the prompt and the completion; without it they must be obvious."""
    try:
        expected = {column_key(name) for name in columns} or {name for names in _STANDARD for name in names}
        return _shape(read_table(source, expected, encoding), columns, user and column_key(user))
    except LeakgaugeError as error:
        if isinstance(source, str | os.PathLike):
            raise LeakgaugeError(f"{os.fspath(source)}: {error}") from error
        raise


def _shape(table: Table, columns: tuple[str, ...], user: str | None) -> Data:
    if not table.rows:
        raise LeakgaugeError("there are no records")
    keys = tuple(map(column_key, columns)) or _obvious_columns(table, user)
    if user in keys:
        raise LeakgaugeError(f"{user!r} cannot be both the text and the user")
    present = [column_key(name) for name in table.columns]
    for key in keys if user is None else (*keys, user):
        if present.count(key) != 1:
            problem = "more than one column is" if key in present else "no column is"
            raise LeakgaugeError(f"{problem} named {key!r}; the columns are {_listed(table)}")
    records, users, rows = [], [], []
    for place, row in table.rows:
        try:
            record = _record([_cell(row, key) for key in keys], keys)
            if record is not None and user is not None:
                users.append(user_id(_cell(row, user), user))
        except LeakgaugeError as error:
            raise LeakgaugeError(f"{place}: {error}") from error
        if record is not None:
            records.append(record)
            rows.append(row)
    if not records:
        raise LeakgaugeError(f"there are no records: every {keys[-1]!r} is blank or has no assistant turn")
    if len({type(record) for record in records}) > 1:
        raise LeakgaugeError(f"{keys[-1]!r} mixes plain text with lists of messages")
    shapes: dict[type, Shape] = {str: "text", Completion: "prompt and completion", Chat: "messages"}
    blank = len(table.rows) - len(records)
    notes = [f"Skipped {blank} row(s) with nothing to learn in {keys[-1]!r}."] if blank else []
    if alike := len(set(users)) - len({name.casefold() for name in users}):
        notes.append(
            f"{alike} user id(s) differ from another only in letter case, and count as separate people."
        )
    suspect = None if users else person_column(table, keys)
    return Data(records, shapes[type(records[0])], keys, (*table.notes, *notes), users or None, suspect, rows)


def _listed(table: Table) -> str:
    return ", ".join(repr(str(name)[:40]) for name in table.columns[:30])


def _obvious_columns(table: Table, user: str | None) -> tuple[str, ...]:
    present = {column_key(name) for name in table.columns} - {user}
    found: list[tuple[str, ...]] = [names for names in _STANDARD if set(names) <= present]
    if not found:
        found = [(key,) for key in present if len(present) == 1 or _is_prose(table, key)]
        if len(found) == 1 and table.first_row_is_header and not _COLUMN_NAME.fullmatch(found[0][0]):
            raise LeakgaugeError(
                f"the first row ({_listed(table)}) does not look like a header; add one, or give --text"
            )
    if len(found) != 1:
        raise LeakgaugeError(
            f"cannot tell which column holds the text; the columns are {_listed(table)}. "
            "Give --text COLUMN, or --prompt COLUMN --completion COLUMN"
        )
    return found[0]


def _is_prose(table: Table, key: str) -> bool:
    cells = [value for _, row in table.rows[:1000] for name, value in row.items() if column_key(name) == key]
    words = [len(cell.split(maxsplit=4)) for cell in cells if isinstance(cell, str) and cell.strip()]
    return bool(words) and median(words) >= 4


def _cell(row: Mapping[Any, Any], key: str) -> Any:
    values = [value for name, value in row.items() if column_key(name) == key]
    if len(values) != 1:
        raise LeakgaugeError(f"there is {'more than one' if values else 'no'} {key!r}")
    return values[0].tolist() if isinstance(values[0], np.ndarray) else values[0]


def _record(cells: list[Any], keys: tuple[str, ...]) -> Record | None:
    if cells[-1] is None or (isinstance(cells[-1], str) and not cells[-1].strip()):
        return None
    if keys == ("messages",) or all(isinstance(cell, list) for cell in cells):
        *prompt, messages = map(_messages, cells)
        context = prompt[0] if prompt else ()
        chat = Chat((*context, *messages), len(context))
        return chat if any(map(chat.is_scored, range(len(chat.messages)))) else None
    texts = [_text(cell, key) for cell, key in zip(cells, keys, strict=True)]
    # Space between a prompt and its completion is part of the format, so only bare text is trimmed.
    return Completion(*texts) if len(texts) == 2 else texts[0].strip()


def _messages(cell: Any) -> tuple[Message, ...]:
    if isinstance(cell, str):  # a CSV cell holds the list as JSON
        try:
            cell = json.loads(cell)
        except (ValueError, RecursionError):
            cell = None
    if not isinstance(cell, list) or not all(isinstance(message, Mapping) for message in cell):
        raise LeakgaugeError("messages must be a JSON list of objects with 'role' and 'content'")
    messages = tuple(
        Message(column_key(_cell(m, "role")), _text(_cell(m, "content"), "content")) for m in cell
    )
    for message in messages:
        if message.role not in _ROLES:
            raise LeakgaugeError(f"the role {message.role[:40]!r} is not one of {', '.join(_ROLES)}")
    return messages


def _text(cell: Any, key: str) -> str:
    if cell is None:
        return ""
    if not isinstance(cell, str):
        raise LeakgaugeError(f"{key!r} should be text, not {type(cell).__name__}")
    if len(cell) > MAX_CHARACTERS:
        raise LeakgaugeError(f"{key!r} is longer than the limit of {MAX_CHARACTERS:,} characters")
    try:
        cell.encode()
    except UnicodeEncodeError as error:
        raise LeakgaugeError(f"{key!r} holds half of a Unicode character") from error
    return cell.replace("\r\n", "\n")
