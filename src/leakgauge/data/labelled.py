"""A record as the generator sees it: one text, after a prompt that names its label."""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from leakgauge.data.records import ROLES, Chat, Completion, Message, Record, Shape, other_fields

_COMPLETION = "\nCompletion: "
_TURN = re.compile(rf"(?:^|\n)({'|'.join(role.capitalize() for role in ROLES)}): ")


@dataclass(frozen=True)
class Labelled:
    text: str
    label: str = ""  # blank for none

    def prompted(self, template: str) -> Completion:
        return Completion(template.replace("{label}", self.label) if self.label else "", self.text)


def flatten(record: Record) -> str:
    """Prompts and users' turns are private too, so the generator learns and writes them."""
    if isinstance(record, Chat):
        return "\n".join(f"{message.role.capitalize()}: {message.content}" for message in record.messages)
    return record.prompt + _COMPLETION + record.completion if isinstance(record, Completion) else record


def searchable(record: Record) -> str:
    """All the words of a record, for a search of synthetic text."""

    def leaves(value: Any) -> Iterator[str]:
        if not isinstance(value, dict | list):
            yield str(value)
            return
        for inner in value.values() if isinstance(value, dict) else value:
            yield from leaves(inner)

    return "\n".join([flatten(record), *leaves(list(map(json.loads, other_fields(record))))])


def missing_part(text: str, shape: Shape) -> str:
    """What to append to a sample that stopped before its completion or the assistant's turn."""
    mark = {"text": "", "prompt and completion": _COMPLETION, "messages": "\nAssistant: "}[shape]
    return "" if mark in text else mark.rstrip(" ")


def unflatten(text: str, shape: Shape) -> Record | None:
    """None if the sample holds nothing to learn from."""
    if shape == "text":
        return text.strip() or None
    if shape == "prompt and completion":
        prompt, _, completion = text.partition(_COMPLETION.rstrip(" "))
        return Completion(prompt, completion.removeprefix(" ")) if completion.strip() else None
    parts = ["User", *_TURN.split(text)]
    turns = zip(parts[::2], parts[1::2], strict=True)
    chat = Chat(tuple(Message(role.lower(), words.strip()) for role, words in turns if words.strip()))
    return chat if any(map(chat.is_scored, range(len(chat.messages)))) else None
