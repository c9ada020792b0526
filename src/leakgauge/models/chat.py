"""A chat as its template prints it, and the places of the turns that are scored."""

import json
from bisect import bisect_left
from collections.abc import Sequence
from datetime import date
from typing import Any

import numpy as np
from jinja2 import TemplateError

from leakgauge.data.cells import message_fields
from leakgauge.data.records import Chat, Message
from leakgauge.errors import LeakgaugeError, first_line
from leakgauge.models.types import Tokenizer

# For tokenizers without a chat template. It is saved with the tuned model.
_PLAIN_TEMPLATE = (
    "{% for m in messages %}{{ m.role | capitalize }}:\n"
    "{% set thought = m.reasoning_content or m.thinking or m.reasoning %}"
    "{% if thought %}<think>{{ thought }}</think>{% endif %}{{ m.content }}"
    "{% if m.tool_calls %}{{ m.tool_calls | tojson }}{% endif %}"
    "{{ eos_token if m.role == 'assistant' else '' }}\n{% endfor %}"
    "{% if add_generation_prompt %}Assistant:\n{% endif %}"
)
# Some templates print today's date. With a fixed one, a record reads alike on any day.
_DATE_PARTS = "".join(f" | replace('%{code}', '{date(2025, 1, 1):%{code}}')" for code in "aAbBdmyYHMS")
_FIXED_DATE = "{% macro strftime_now(f) %}{{ f" + _DATE_PARTS + " }}{% endmacro %}"
_MARK = "\ue000\ue001"


def opens_with_bos(tokenizer: Tokenizer) -> bool:
    return bool(tokenizer("a").input_ids[0] == tokenizer.bos_token_id)


def encode_chat(chat: Chat, tokenizer: Tokenizer, number: int) -> tuple[list[int], list[bool]]:
    text, spans = _render(chat, tokenizer, number)
    encoded = tokenizer(text, add_special_tokens=False, return_offsets_mapping=True)
    starts, ends = np.array(encoded.offset_mapping).T
    scored = np.zeros(len(starts), np.bool_)
    for start, end in spans:
        # The turn ends with the first token after it that is not white space, if that one is special.
        last = after = int(np.searchsorted(starts, end))
        while last < len(starts) - 1 and not text[starts[last] : ends[last]].strip():
            last += 1
        closed = last < len(starts) and encoded.input_ids[last] in tokenizer.added_tokens_decoder
        scored[np.searchsorted(ends, start, side="right") : (last if closed else after) + 1] = True
    return encoded.input_ids, scored.tolist()


def end_of_turn(tokenizer: Tokenizer) -> list[int]:
    """The special token with which the template closes the assistant's turn, if there is one."""
    if not tokenizer.chat_template:
        return []
    try:
        ids, scored = encode_chat(Chat((Message("user", "a"), Message("assistant", "b"))), tokenizer, 0)
    except LeakgaugeError:
        return []
    return [int(token) for token in np.array(ids)[scored][-1:] if token in tokenizer.added_tokens_decoder]


def _render(chat: Chat, tokenizer: Tokenizer, number: int) -> tuple[str, list[tuple[int, int]]]:
    """A turn's place is where the text changes if the turn is replaced by a mark. That takes in whatever
    the template makes of its reasoning and its tool calls, and leaves out whatever it drops.
    """
    if not tokenizer.chat_template:
        tokenizer.chat_template = "{{ bos_token }}" * opens_with_bos(tokenizer) + _PLAIN_TEMPLATE
    fields, messages = json.loads(chat.fields), list(map(message_fields, chat.messages))
    template = _FIXED_DATE + tokenizer.get_chat_template(tools=fields.get("tools"))

    def render(turns: Sequence[Any]) -> str:
        try:
            return str(tokenizer.apply_chat_template(turns, tokenize=False, chat_template=template, **fields))
        except (TemplateError, TypeError, ValueError) as error:
            raise LeakgaugeError(f"the chat template refuses record {number}: {first_line(error)}") from error

    text, spans = render(messages), []
    for index in filter(chat.is_scored, range(len(messages))):
        marked = render([*messages[:index], {"role": "assistant", "content": _MARK}, *messages[index + 1 :]])
        if marked != text:
            start = _shared_length(text, marked)
            turn = text[start : len(text) - _shared_length(text[start:][::-1], marked[start:][::-1])]
            start += turn.index(turn.strip())  # inside the white space, which some templates trim
            spans.append((start, start + len(turn.strip())))
    return text, spans


def _shared_length(first: str, second: str) -> int:
    """Of their common opening."""
    return bisect_left(range(len(first)), True, key=lambda end: not second.startswith(first[: end + 1]))
