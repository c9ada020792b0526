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
    """Every top-level value. A lone one may be a list of records, or an object around such a list."""
    values = list(_values(text))
    if len(values) != 1:
        return values
    value = values[0][1]
    if isinstance(value, dict) and not _RECORD_KEYS & {key.casefold() for key in value}:
        lists = [inner for inner in value.values() if isinstance(inner, list)]
        value = lists[0] if len(lists) == 1 else value
    return [(f"record {n}", item) for n, item in enumerate(value, 1)] if isinstance(value, list) else values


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
