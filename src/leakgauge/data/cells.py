"""A row's cells to a record, and back. TRL's three shapes, ShareGPT and Alpaca are known."""

import json
from collections.abc import Mapping
from typing import Any

import numpy as np

from leakgauge.data.records import ROLES, Chat, Completion, Message, Record
from leakgauge.data.table import column_key
from leakgauge.errors import LeakgaugeError

MAX_CHARACTERS = 1_000_000
SHAREGPT, ALPACA = ("conversations",), ("instruction", "input", "output")
_SPEAKERS = {"human": "user", "gpt": "assistant", "chatgpt": "assistant", "observation": "tool"}


def cell(row: Mapping[Any, Any], key: str, required: bool = True) -> Any:
    values = [value for name, value in row.items() if column_key(name) == key]
    if not values and "." in key:  # a field inside a cell, such as metadata.user_id
        outer, inner = key.split(".", 1)
        if isinstance(nested := cell(row, outer, required=False), Mapping):
            return cell(nested, inner, required)
    if len(values) > 1 or (required and not values):
        raise LeakgaugeError(f"there is {'more than one' if values else 'no'} {key!r}")
    return None if not values else values[0].tolist() if isinstance(values[0], np.ndarray) else values[0]


def record_of(row: Mapping[Any, Any], keys: tuple[str, ...]) -> Record | None:
    """None if the row holds nothing to learn."""
    cells = [cell(row, key, (keys, key) != (ALPACA, "input")) for key in keys]
    if cells[-1] is None or (isinstance(cells[-1], str) and not cells[-1].strip()):
        return None
    if keys == ALPACA:
        return _alpaca(row, *map(_text, cells, keys))
    if keys in (("messages",), SHAREGPT) or all(isinstance(value, list) for value in cells):
        *prompt, messages = map(_messages, cells)
        context = prompt[0] if prompt else ()
        shown = {key: _parsed(cell(row, key, required=False)) for key in ("tools", "documents")}
        fields = _as_json({key: value for key, value in shown.items() if isinstance(value, list) and value})
        chat = Chat((*context, *messages), len(context), fields)
        return chat if any(map(chat.is_scored, range(len(chat.messages)))) else None
    texts = list(map(_text, cells, keys))
    # Space between a prompt and its completion is part of the format, so only bare text is trimmed.
    return Completion(*texts) if len(texts) == 2 else texts[0].strip()


def cells_of(record: Record, keys: tuple[str, ...]) -> list[Any]:
    if not isinstance(record, Chat):
        return [record.prompt, record.completion] if isinstance(record, Completion) else [record]
    if keys == ALPACA:
        asked, answered = ([m.content for m in record.messages if m.role == r] for r in ("user", "assistant"))
        return [*(asked[0] if asked else "").partition("\n\n")[::2], answered[0]]
    if keys == SHAREGPT:
        speakers = {"user": "human", "assistant": "gpt"}
        return [[{"from": speakers.get(m.role, m.role), "value": m.content} for m in record.messages]]
    messages = [message_fields(message) for message in record.messages]
    cut = record.context or max(index for index in range(len(messages)) if record.is_scored(index))
    return [messages] if len(keys) == 1 else [messages[:cut], messages[cut:]]


def _alpaca(row: Mapping[Any, Any], instruction: str, context: str, output: str) -> Chat:
    if cell(row, "history", required=False) not in (None, "", [], "[]"):
        raise LeakgaugeError("an Alpaca 'history' is not read; save such dialogues as messages")
    system = _text(cell(row, "system", required=False), "system")
    asked = Message("user", f"{instruction}\n\n{context}" if context.strip() else instruction)
    return Chat((*[Message("system", system)] * bool(system.strip()), asked, Message("assistant", output)))


def message_fields(message: Message) -> dict[str, Any]:
    return {"role": message.role, "content": message.content, **json.loads(message.fields)}


def _parsed(value: Any) -> Any:
    """A CSV cell holds a list as JSON."""
    try:
        return json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError):
        return None


def _messages(cell: Any) -> tuple[Message, ...]:
    value = _parsed(cell)
    if not isinstance(value, list) or not all(isinstance(message, Mapping) for message in value):
        raise LeakgaugeError("messages must be a JSON list of objects with 'role' and 'content'")
    return tuple(map(_message, value))


def _message(turn: Mapping[Any, Any]) -> Message:
    speaker, words = ("role", "content") if cell(turn, "from", required=False) is None else ("from", "value")
    role = str(cell(turn, speaker)).strip().casefold()
    if (role := _SPEAKERS.get(role, role)) not in ROLES:
        raise LeakgaugeError(f"the role {role[:40]!r} is not one of {', '.join((*ROLES, *_SPEAKERS))}")
    others = {name: value for name, value in turn.items() if column_key(name) not in (speaker, words)}
    content = cell(turn, words, required=not others)
    parts = map(_part, content) if isinstance(content, list) else [content]
    return Message(role, "".join(_text(part, words) for part in parts), _as_json(others))


def _part(part: Any) -> Any:
    if isinstance(part, Mapping) and not isinstance(part.get("text"), str):
        raise LeakgaugeError(
            f"a message has a part of type {str(part.get('type'))[:40]!r}; only text is read"
        )
    return part["text"] if isinstance(part, Mapping) else part


def _as_json(fields: Mapping[Any, Any]) -> str:
    def given(value: Any) -> Any:
        """Parquet gives each row all the others' fields, as nulls."""
        if isinstance(value, Mapping):
            return {str(name): given(inner) for name, inner in value.items() if inner is not None}
        if isinstance(value, list | np.ndarray):
            return list(map(given, value))
        return int(value) if isinstance(value, float) and value.is_integer() else value

    return _text(json.dumps(given(fields), ensure_ascii=False, default=str), "fields") if fields else "{}"


def _text(value: Any, key: str) -> str:
    if value is None:
        return ""
    if not isinstance(value, str):
        raise LeakgaugeError(f"{key!r} should be text, not {type(value).__name__}")
    if len(value) > MAX_CHARACTERS:
        raise LeakgaugeError(f"{key!r} is longer than the limit of {MAX_CHARACTERS:,} characters")
    try:
        value.encode()
    except UnicodeEncodeError as error:
        raise LeakgaugeError(f"{key!r} holds half of a Unicode character") from error
    return value.replace("\r\n", "\n")
