"""Whose a row is: user ids, and columns that look like them."""

import re
from collections.abc import Collection, Mapping
from statistics import median
from typing import Any

from leakgauge.data.table import Table, column_key
from leakgauge.errors import LeakgaugeError

_PEOPLE = (
    "user|usr|patient|pat|pt|person|people|individual|author|writer|customer|client|member|speaker|sender|"
    "employee|staff|student|participant|respondent|worker|caller|reviewer|owner|account|donor|candidate"
)
_ID = "id|ids|uid|uuid|guid|no|nr|num|number|key|code|hash|ref|identifier|name|handle|email|address"
_PERSON = re.compile(
    rf"(.* )?({_PEOPLE})s?( ?({_ID})){{0,2}}"
    r"|(.* )?(subj(ect)? ?(id|no|number)|mrn|ssn|uid|pid|e ?mail( address)?|phone( number)?)"
    r"|((full|first|last|sur|screen|nick|display) ?)?name|from|(nhs|medical record) (no|number)"
)
_ANY_ID = re.compile(r"(.* )?(id|uuid|guid)")
_CLASS = re.compile(r".*(label|class|category|topic|type|lang|turn|intent|tag).*")
# An e-mail address, a UUID or digest, or a number behind a few letters.
_ID_VALUE = re.compile(r"\S{1,64}@\S+|(?=.*[a-f])[0-9a-f-]{16,}|[a-z]{1,12}[-_]?\d{2,}", re.IGNORECASE)
_MANY = 10  # fewer distinct values than this are classes, unless the name says that they are people


def user_id(cell: Any, key: str) -> str:
    """Ids are text: `007`, `7` and `NA` are three users."""
    if isinstance(cell, bool | Mapping | list | tuple):
        raise LeakgaugeError(f"the user id in {key!r} should be text or a number, not {type(cell).__name__}")
    if not (text := _as_text(cell)):
        raise LeakgaugeError(f"the user id in {key!r} is blank; say whose row it is, or remove it")
    return text


def _as_text(cell: Any) -> str:
    if cell is None or cell != cell:
        return ""
    # A table may hold whole numbers as floats.
    return str(int(cell) if isinstance(cell, float) and cell.is_integer() else cell).strip()


def person_column(table: Table, used: Collection[str]) -> str | None:
    """A column that looks like a person's id and has repeats. One that is named for a person comes first."""
    found = []
    for column in table.columns:
        if (key := column_key(column)) in used:
            continue
        words = " ".join(re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", str(column))).lower()
        cells = (cell for _, row in table.rows for name, cell in row.items() if column_key(name) == key)
        ids = [text for cell in cells if (text := _as_text(cell))]
        distinct = set(ids)
        if len(distinct) == len(ids) or median(len(text.split(maxsplit=6)) for text in distinct) > 5:
            continue
        if _PERSON.fullmatch(words):
            return str(column)
        id_like = _ANY_ID.fullmatch(words) or all(map(_ID_VALUE.fullmatch, distinct))
        if id_like and len(distinct) >= _MANY and not _CLASS.fullmatch(words):
            found.append(str(column))
    return found[0] if found else None
