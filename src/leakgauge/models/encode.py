"""Records to tokens and loss masks. A record's encoding depends on that record alone."""

import hashlib
import re
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import date

import numpy as np
from jinja2 import TemplateError
from numpy.typing import ArrayLike, NDArray

from leakgauge.data.records import Chat, Completion, Record
from leakgauge.errors import LeakgaugeError, first_line
from leakgauge.models.types import Tokenizer

# For tokenizers without a chat template. It is saved with the tuned model.
PLAIN_TEMPLATE = (
    "{% for m in messages %}{{ m.role | capitalize }}:\n{{ m.content }}"
    "{{ eos_token if m.role == 'assistant' else '' }}\n{% endfor %}"
    "{% if add_generation_prompt %}Assistant:\n{% endif %}"
)
_MARK = "\ue000leakgauge\ue001"
_BLOCK = 2048
# Some templates print today's date. With a fixed one, a record reads alike on any day.
_FIXED_DATE = (
    "{% macro strftime_now(f) %}{{ f"
    + "".join(f" | replace('%{code}', '{date(2025, 1, 1):%{code}}')" for code in "aAbBdmyYHMS")
    + " }}{% endmacro %}"
)


@dataclass(frozen=True)
class Example:
    ids: NDArray[np.int32]
    scored: NDArray[np.bool_]  # whether the loss covers each token; never the first
    cut: int = 0  # tokens lost to the length limit
    window: int | None = None  # the most tokens that the model reads at once

    @property
    def inputs(self) -> NDArray[np.int32]:
        """The last token predicts nothing, so the model need not read it."""
        return self.ids[:-1]

    @property
    def targets(self) -> NDArray[np.int32]:
        return self.ids[self.scored]

    @property
    def chunks(self) -> list["Example"]:
        """Pieces that fit the window. They overlap by a token, so each scored token is scored once."""
        if self.window is None or len(self.ids) <= self.window:
            return [self]
        # Cut from the end, so that a completion keeps as much of its prompt as fits.
        ends = reversed(range(len(self.ids), 1, 1 - self.window))
        spans = (slice(max(end - self.window, 0), end) for end in ends)
        return [chunk for span in spans if len((chunk := _example(self.ids[span], self.scored[span])).ids)]


Units = Sequence[Sequence[Example]]  # the records of each privacy unit


def fingerprint(units: Units) -> str:
    digest = hashlib.sha256()
    for records in units:
        digest.update(len(records).to_bytes(8))
        for example in records:
            sizes = len(example.ids), min(example.window or len(example.ids), len(example.ids))
            digest.update(repr(sizes).encode() + example.ids.tobytes() + example.scored.tobytes())
    return digest.hexdigest()


def _example(ids: ArrayLike, scored: ArrayLike, cut: int = 0, window: int | None = None) -> Example:
    """Without the tokens after the last scored one, which teach nothing."""
    mask = np.array(scored, np.bool_)
    mask[0] = False
    tokens = np.asarray(ids, np.int32)
    if not mask[-1]:
        end = int(np.flatnonzero(mask).max(initial=-1)) + 1
        tokens, mask = tokens[:end], mask[:end]
    return Example(tokens, mask, cut, window)


def encode(
    records: Sequence[Record], tokenizer: Tokenizer, max_length: int, max_chunks: int = 1
) -> list[Example]:
    """One example per record. One whose scored tokens were all cut has no tokens."""
    examples, kept = [], 1 + max_chunks * (max_length - 1)
    for start in range(0, len(records), _BLOCK):
        block = records[start : start + _BLOCK]
        plain = iter(_encode_plain([r for r in block if not isinstance(r, Chat)], tokenizer))
        for number, record in enumerate(block, start + 1):
            ids, scored = _encode_chat(record, tokenizer, number) if isinstance(record, Chat) else next(plain)
            examples.append(_example(ids[:kept], scored[:kept], max(len(ids) - kept, 0), max_length))
    return examples


def _encode_plain(
    records: Sequence[str | Completion], tokenizer: Tokenizer
) -> list[tuple[list[int], list[bool]]]:
    if not records:
        return []
    pairs = [("", r) if isinstance(r, str) else (r.prompt, r.completion) for r in records]
    # Prompts are tokenized alone, as they will be at inference. A special token's name stays text.
    texts = list(dict.fromkeys(text for pair in pairs for text in pair))
    tokenized = tokenizer(
        texts, add_special_tokens=False, split_special_tokens=True, return_attention_mask=False
    )
    tokens = dict(zip(texts, tokenized.input_ids, strict=True))
    end, bos = tokenizer.eos_token_id, tokenizer.bos_token_id
    opening = [bos] if tokenizer("a").input_ids[0] == bos else []
    encoded = []
    for prompt, completion in ((tokens[first], tokens[second]) for first, second in pairs):
        # A bare text gets a start token too, so that its first word is learned and attacked.
        context = opening + prompt or [end if bos is None else bos]
        encoded.append(
            ([*context, *completion, end], [False] * len(context) + [True] * (len(completion) + 1))
        )
    return encoded


def _encode_chat(chat: Chat, tokenizer: Tokenizer, number: int) -> tuple[list[int], list[bool]]:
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


def _render(chat: Chat, tokenizer: Tokenizer, number: int) -> tuple[str, list[tuple[int, int]]]:
    """The chat as text, and the scored turns' places in it, found by rendering marks around them."""
    if not tokenizer.chat_template:
        tokenizer.chat_template = PLAIN_TEMPLATE
    template = _FIXED_DATE + tokenizer.get_chat_template()

    def render(mark: str) -> str:
        messages = []
        for index, message in enumerate(chat.messages):
            content, core = message.content, message.content.strip()
            if chat.is_scored(index):  # inside the white space, which some templates trim
                content = content.replace(core, mark + core + mark, 1)
            messages.append({"role": message.role, "content": content})
        try:
            return str(tokenizer.apply_chat_template(messages, tokenize=False, chat_template=template))
        except TemplateError as error:
            raise LeakgaugeError(f"the chat template refuses record {number}: {first_line(error)}") from error

    text, marked = render(""), render(_MARK)
    places = [m.start() - i * len(_MARK) for i, m in enumerate(re.finditer(_MARK, marked))]
    if marked.replace(_MARK, "") != text or len(places) % 2:
        raise LeakgaugeError(f"the chat template rewrites the assistant's words in record {number}")
    return text, list(zip(places[::2], places[1::2], strict=True))
