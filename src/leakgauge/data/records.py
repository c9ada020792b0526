"""A record in one of TRL's three shapes."""

from dataclasses import dataclass
from typing import Any, Literal


@dataclass(frozen=True)
class Completion:
    prompt: str
    completion: str


@dataclass(frozen=True)
class Message:
    role: str
    content: str
    fields: str = "{}"  # its other fields as JSON, such as reasoning and tool calls


@dataclass(frozen=True)
class Chat:
    messages: tuple[Message, ...]
    context: int = 0  # this many opening messages are a prompt: never scored, whoever speaks
    fields: str = "{}"  # what else a chat template may print, as JSON: tools and documents

    def is_scored(self, index: int) -> bool:
        return index >= self.context and self.messages[index].role == "assistant"


ROLES = ("system", "developer", "user", "assistant", "tool")
Record = str | Completion | Chat
Shape = Literal["text", "prompt and completion", "messages"]


def plain_form(record: Record) -> Any:
    """The ledger knows data by this form, so it must never change."""
    if isinstance(record, Chat):
        messages = [{"role": message.role, "content": message.content} for message in record.messages]
        return {"messages": messages, "context": record.context}
    return record if isinstance(record, str) else {"prompt": record.prompt, "completion": record.completion}


def other_fields(record: Record) -> list[str]:
    """What `plain_form` leaves out."""
    parts: list[Chat | Message] = [record, *record.messages] if isinstance(record, Chat) else []
    return [part.fields for part in parts] if any(part.fields != "{}" for part in parts) else []
