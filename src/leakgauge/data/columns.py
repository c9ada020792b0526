"""Which columns hold the text, when the user names none."""

import re

from leakgauge.data.cells import ALPACA, SHAREGPT
from leakgauge.data.table import Table, column_key
from leakgauge.errors import LeakgaugeError

STANDARD = (("text",), ("prompt", "completion"), ("messages",))
STANDARD_NAMES = frozenset(name for names in (*STANDARD, SHAREGPT, ALPACA) for name in names)
_NAME = re.compile(r"[\w.()/#-]+( [\w()/#-]+){0,2}")
_TEXT_WORD = re.compile(
    r"(?<![a-z])(text|note|comment|body|message|review|content|sentence|summary|description|report|response|"
    r"answer|feedback|post|tweet|transcript|document|dialog(ue)?|e?mail|utterance|narrative|abstract)s?(?![a-z])"
)


def obvious_columns(table: Table, taken: set[str]) -> tuple[str, ...]:
    present = {column_key(name) for name in table.columns} - taken
    candidates: list[tuple[str, ...]] = [names for names in STANDARD if set(names) <= present]
    candidates = candidates or [names for names in (SHAREGPT, ALPACA) if set(names) - {"input"} <= present]
    if not candidates:
        lone = len(present) == 1 and (not taken or is_usual_name(*present))
        candidates = [(key,) for key in (present if lone else _prose_columns(table, present))]
        if len(candidates) == 1 and table.format.header and not _is_header(table, candidates[0][0]):
            raise LeakgaugeError(
                f"the first row ({listed(table)}) does not look like a header; give --no-header if it is a "
                "record, or else --text COLUMN"
            )
    if len(candidates) != 1:
        raise LeakgaugeError(
            f"cannot tell which column holds the text; the columns are {listed(table)}. "
            "Give --text COLUMN, or --prompt COLUMN --completion COLUMN"
        )
    return candidates[0]


def listed(table: Table) -> str:
    return ", ".join(repr(str(name)[:40]) for name in table.columns[:30])


def is_usual_name(key: str) -> bool:
    """Whether it is surely a column's name, and not the first record of a file without a header."""
    return key in STANDARD_NAMES or (could_be_name(key) and bool(_TEXT_WORD.search(key)))


def could_be_name(key: str) -> bool:
    return bool(_NAME.fullmatch(key))


def is_lone_name(key: str) -> bool:
    return is_usual_name(key) or key.isidentifier()


def _is_header(table: Table, key: str) -> bool:
    if len(table.columns) == 1:
        return is_lone_name(key)
    # A record's other cells are like those below them: the same label, or an id or a date of the same form.
    others = [name for name in table.columns if column_key(name) not in (key, "")]
    alike = any(_form(name) == _form(row.get(name, "")) for name in others for _, row in table.rows[:1000])
    return could_be_name(key) and not alike


def _form(text: str) -> str:
    return re.sub(r"\d+", "0", text.strip())


def _prose_columns(table: Table, keys: set[str]) -> list[str]:
    """Those in which most cells have four words; or else, as among many canaries, one with a usual name in
    which some have. A tie is ambiguous, so no single row can tip the choice from one column to another.
    """
    leads = {}
    for key in keys:
        cells = (row.get(name) for name in table.columns if column_key(name) == key for _, row in table.rows)
        votes = [len(cell.split(maxsplit=3)) > 3 for cell in cells if isinstance(cell, str) and cell.strip()]
        if any(votes):
            leads[key] = 2 * sum(votes) - len(votes)
    if len(leads) == 1 and is_usual_name(*leads):
        return list(leads)
    return [] if 0 in leads.values() else [key for key, lead in leads.items() if lead > 0]
