"""Whose a row is: user ids, and columns that look like them."""

import math
import re
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping
from decimal import Decimal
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
# Names that explain why numbers or words repeat.
_NOT_PEOPLE = re.compile(
    r".*(label|class|categor|topic|type|lang|turn|intent|tag|section|header|genre|emotion|sentiment|countr).*"
    r"|(.* )?(age|year|month|week|day|hour|date|time|score|rating|stars|count|length|size|price|amount|dose|"
    r"weight|height|words|tokens|likes|votes|rank|position|page|city|state|target)s?( .*)?"
)
# An e-mail address, a UUID or digest, or a number behind a few letters.
_ID_VALUE = re.compile(r"\S{1,64}@\S+|(?=.*[a-f])[0-9a-f-]{16,}|(?!label|class)[a-z]{1,12}[-_]?\d{2,}")
_MEASURE = re.compile(r"[-+]?\d*[.,]\d+|\d{1,4}[-/.]\d{1,2}([-/.]\d{1,4}([-t:+.z\d]*))?|\d\d?:\d\d.*")
_MANY = 10  # fewer distinct values than this are classes, unless the name says that they are people
_FEW_EACH = 30  # so are words that each stand in more rows than this, on average


def user_id(cell: Any, key: str) -> str:
    if isinstance(cell, bool | Collection) and not isinstance(cell, str | bytes):
        raise LeakgaugeError(f"the user id in {key!r} should be text or a number, not {type(cell).__name__}")
    if not (text := as_text(cell)):
        raise LeakgaugeError(f"the user id in {key!r} is blank; say whose row it is, or remove it")
    return text


def person_of(user: str) -> str:
    """One spelling for all of an id's. Taking two people for one costs a little use, and no privacy."""
    if not user.isascii():
        signs = ((sign, unicodedata.category(sign)) for sign in unicodedata.normalize("NFKC", user))
        user = "".join("-" if kind == "Pd" else sign for sign, kind in signs if kind != "Cf")
    text = "".join(unicodedata.normalize("NFKC", user.casefold()).split()).strip("'\"")
    if re.fullmatch(r"[1-9]\d{0,2}(,\d{3})+(\.0+)?", text):
        text = text.replace(",", "")
    if re.fullmatch(r"\d\.\d{1,20}e\+?\d\d?", text):  # as a spreadsheet shows a long number
        text = f"{Decimal(text):f}"
    return match[1] if (match := re.fullmatch(r"\+?0*(\d+)([.,]0+)?", text)) else text


def as_text(cell: Any) -> str:
    if cell is None or (isinstance(cell, float) and math.isnan(cell)):
        return ""
    # A table may hold whole numbers as floats.
    return str(int(cell) if isinstance(cell, float) and cell.is_integer() else cell).strip()


def person_column(table: Table, used: Collection[str]) -> str | None:
    """A column that looks like a person's id and has repeats. One that is named for a person comes first."""
    columns: dict[str, list[str]] = defaultdict(list)
    spellings: dict[str, str] = {}
    for _, row in table.rows:
        for name, value in leaf_cells(row):
            if (key := column_key(name)) not in used and len(text := as_text(value)) in range(1, 200):
                columns[spellings.setdefault(key, name)].append(text)
    candidates = []
    for name, values in columns.items():
        words = " ".join(re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", name)).lower()
        named, distinct = bool(_PERSON.fullmatch(words)), set(values)
        if median(len(text.split(maxsplit=6)) for text in distinct) > 5:  # prose
            continue
        people = set(map(person_of, distinct))
        if len(values) > len(people) and (named or _could_be_ids(people, len(values), words)):
            candidates.append((not named, name))
    return min(candidates)[1] if candidates else None


def _could_be_ids(values: Collection[str], rows: int, name: str) -> bool:
    def mostly(test: Callable[[str], object]) -> bool:
        return 2 * sum(bool(test(value)) for value in values) > len(values)

    if len(values) < _MANY:
        return mostly(lambda value: "@" in value and _ID_VALUE.fullmatch(value))
    if mostly(_ID_VALUE.fullmatch):
        return True
    if _NOT_PEOPLE.fullmatch(name) or mostly(_MEASURE.fullmatch):
        return False
    return bool(_ANY_ID.fullmatch(name)) or mostly(str.isdecimal) or 1.5 <= rows / len(values) <= _FEW_EACH


def leaf_cells(row: Mapping[Any, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """With the fields of nested objects, under dotted names."""
    for name, value in row.items():
        if isinstance(value, dict):
            yield from leaf_cells(value, f"{prefix}{name}.")
        elif not isinstance(value, list):
            yield f"{prefix}{name}", value
