"""Whose a row is: user ids, and columns that look like them."""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator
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
    if isinstance(cell, bool | Collection) and not isinstance(cell, str | bytes):
        raise LeakgaugeError(f"the user id in {key!r} should be text or a number, not {type(cell).__name__}")
    if not (text := as_text(cell)):
        raise LeakgaugeError(f"the user id in {key!r} is blank; say whose row it is, or remove it")
    return text


def as_text(cell: Any) -> str:
    if cell is None or (isinstance(cell, float) and math.isnan(cell)):
        return ""
    # A table may hold whole numbers as floats.
    return str(int(cell) if isinstance(cell, float) and cell.is_integer() else cell).strip()


def person_column(table: Table, used: Collection[str]) -> str | None:
    """A column that looks like a person's id and has repeats. One that is named for a person comes first."""
    names: dict[str, list[Any]] = defaultdict(list)  # each column's spellings
    for name in dict.fromkeys(name for _, row in table.rows for name in row):
        if column_key(name) not in used:
            names[column_key(name)].append(name)
    candidates = []
    for spellings in names.values():
        words = " ".join(re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", str(spellings[0]))).lower()
        named = bool(_PERSON.fullmatch(words))
        if not named and (
            _CLASS.fullmatch(words)
            or not (_ANY_ID.fullmatch(words) or all(map(_ID_VALUE.fullmatch, _values(table, spellings))))
        ):
            continue
        counts = Counter(_values(table, spellings))
        repeats = counts.total() > len(counts) >= (1 if named else _MANY)
        if repeats and median(len(text.split(maxsplit=6)) for text in counts) <= 5:  # not prose
            candidates.append((not named, str(spellings[0])))
    return min(candidates)[1] if candidates else None


def _values(table: Table, names: Collection[Any]) -> Iterator[str]:
    return (text for _, row in table.rows for name in names if (text := as_text(row.get(name))))
