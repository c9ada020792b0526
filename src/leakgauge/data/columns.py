"""Which columns hold the text, when the user names none."""

import re
from statistics import median

from leakgauge.data.cells import ALPACA, SHAREGPT
from leakgauge.data.table import Table, column_key
from leakgauge.errors import LeakgaugeError

STANDARD = (("text",), ("prompt", "completion"), ("messages",))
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
        candidates = [(key,) for key in present if len(present) == 1 or _is_prose(table, key)]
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
    known = key in (*(name for names in STANDARD for name in names), *SHAREGPT, *ALPACA)
    return known or bool(_NAME.fullmatch(key) and _TEXT_WORD.search(key))


def _is_header(table: Table, key: str) -> bool:
    if len(table.columns) == 1:
        return is_usual_name(key) or key.isidentifier()
    # A record's other cells are like those below them: the same label, or an id or a date of the same form.
    others = [name for name in table.columns if column_key(name) not in (key, "")]
    alike = any(_form(name) == _form(row.get(name, "")) for name in others for _, row in table.rows[:1000])
    return bool(_NAME.fullmatch(key)) and not alike


def _form(text: str) -> str:
    return re.sub(r"\d+", "0", text.strip())


def _is_prose(table: Table, key: str) -> bool:
    cells = [value for _, row in table.rows[:1000] for name, value in row.items() if column_key(name) == key]
    words = [len(cell.split(maxsplit=4)) for cell in cells if isinstance(cell, str) and cell.strip()]
    return bool(words) and median(words) >= 4
