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


@dataclass(frozen=True)
class Chat:
    messages: tuple[Message, ...]
    context: int = 0  # this many opening messages are a prompt: never scored, whoever speaks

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
