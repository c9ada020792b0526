"""JSON and JSON Lines, which read alike under either suffix."""

import json
import re
from collections.abc import Iterable, Iterator
from typing import Any

from leakgauge.errors import LeakgaugeError

MAX_DEPTH = 64
_CONTENT = re.compile(r"\S")
_RECORD_KEYS = {"text", "messages", "prompt", "conversations", "instruction"}


def json_records(text: str) -> Iterable[tuple[str, Any]]:
    """Every top-level value. A lone one may hold all the records."""
    values = list(_values(text))
    if len(values) != 1:
        return values
    value = values[0][1]
    value = _rows_of(value) if isinstance(value, dict) else value
    return [(f"record {n}", item) for n, item in enumerate(value, 1)] if isinstance(value, list) else values


def _rows_of(whole: dict[str, Any]) -> Any:
    """As pandas saves a table, or from an object around one list. Any other object is a single record."""
    values, named = list(whole.values()), bool(_RECORD_KEYS & {key.casefold() for key in whole})
    lists = [value for value in values if isinstance(value, list)]
    if {"columns", "data"} <= whole.keys() <= {"columns", "data", "index"} and len(lists) == len(values):
        names = whole["columns"]
        if all(isinstance(row, list) and len(row) == len(names) for row in whole["data"]):
            return [dict(zip(map(str, names), row, strict=True)) for row in whole["data"]]
    if len(lists) == 1 and not named:
        return lists[0]
    if len(lists) == len(values) and len(set(map(len, lists))) == 1 and not any(map(_holds_messages, lists)):
        return [dict(zip(whole, cells, strict=True)) for cells in zip(*lists, strict=True)]
    if not (values and all(isinstance(value, dict) for value in values)):
        return whole
    if not named and (all(map(str.isdecimal, whole)) or _RECORD_KEYS & {key.casefold() for key in values[0]}):
        return values
    index = dict.fromkeys(place for column in values for place in column)
    return [{name: column.get(place) for name, column in whole.items()} for place in index]


def _holds_messages(values: list[Any]) -> bool:
    return any(isinstance(value, dict) and {"role", "from"} & value.keys() for value in values[:1])


def _values(text: str) -> Iterator[tuple[str, Any]]:
    decoder, line, start, end = json.JSONDecoder(), 1, 0, 0
    while match := _CONTENT.search(text, end):
        line += text.count("\n", start, match.start())
        start = match.start()
        try:
            value, end = decoder.raw_decode(text, start)
            if text.count("[", start, end) + text.count("{", start, end) > MAX_DEPTH:
                _descend(value, MAX_DEPTH)
        except json.JSONDecodeError as error:
            raise LeakgaugeError(
                f"the value that starts on line {line} is not valid JSON: {error}"
            ) from error
        except RecursionError as error:
            raise LeakgaugeError(
                f"line {line} is nested too deeply; the limit is {MAX_DEPTH} levels"
            ) from error
        except ValueError as error:
            raise LeakgaugeError(f"line {line} holds a number with thousands of digits") from error
        yield f"line {line}", value


def _descend(value: Any, levels: int) -> None:
    if isinstance(value, list | dict):
        if not levels:
            raise RecursionError
        for inner in value.values() if isinstance(value, dict) else value:
            _descend(inner, levels - 1)
