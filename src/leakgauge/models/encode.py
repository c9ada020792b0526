"""Records to tokens and loss masks. A record's encoding depends on that record alone."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike, NDArray

from leakgauge.data.records import Chat, Completion, Record
from leakgauge.models.chat import encode_chat, opens_with_bos
from leakgauge.models.types import Tokenizer

_BLOCK = 2048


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
        return [chunk for span in spans if len((chunk := example_of(self.ids[span], self.scored[span])).ids)]


Units = Sequence[Sequence[Example]]  # the records of each privacy unit


def fingerprint(units: Units) -> str:
    digest = hashlib.sha256()
    for records in units:
        digest.update(len(records).to_bytes(8))
        for example in records:
            sizes = len(example.ids), min(example.window or len(example.ids), len(example.ids))
            digest.update(repr(sizes).encode() + example.ids.tobytes() + example.scored.tobytes())
    return digest.hexdigest()


def example_of(ids: ArrayLike, scored: ArrayLike, cut: int = 0, window: int | None = None) -> Example:
    """Without the tokens after the last scored one, which teach nothing."""
    mask = np.array(scored, np.bool_)
    mask[0] = False
    tokens = np.asarray(ids, np.int32)
    if not mask[-1]:
        end = int(np.flatnonzero(mask).max(initial=-1)) + 1
        tokens, mask = tokens[:end], mask[:end]
    return Example(tokens, mask, cut, window)


def encode(
    records: Sequence[Record],
    tokenizer: Tokenizer,
    max_length: int,
    max_chunks: int = 1,
    special: bool = False,
) -> list[Example]:
    """One example per record. One whose scored tokens were all cut has no tokens.

    In plain text the name of a special token stays text, unless `special` is given.
    """
    examples, kept = [], 1 + max_chunks * (max_length - 1)
    for start in range(0, len(records), _BLOCK):
        block = records[start : start + _BLOCK]
        plain = iter(_encode_plain([r for r in block if not isinstance(r, Chat)], tokenizer, special))
        for number, record in enumerate(block, start + 1):
            ids, scored = encode_chat(record, tokenizer, number) if isinstance(record, Chat) else next(plain)
            examples.append(example_of(ids[:kept], scored[:kept], max(len(ids) - kept, 0), max_length))
    return examples


def _encode_plain(
    records: Sequence[str | Completion], tokenizer: Tokenizer, special: bool
) -> list[tuple[list[int], list[bool]]]:
    if not records:
        return []
    pairs = [("", r) if isinstance(r, str) else (r.prompt, r.completion) for r in records]
    # Prompts are tokenized alone, as they will be at inference.
    texts = list(dict.fromkeys(text for pair in pairs for text in pair))
    tokenized = tokenizer(
        texts, add_special_tokens=False, split_special_tokens=not special, return_attention_mask=False
    )
    tokens = dict(zip(texts, tokenized.input_ids, strict=True))
    end, bos = tokenizer.eos_token_id, tokenizer.bos_token_id
    opening = [bos] if opens_with_bos(tokenizer) else []
    encoded = []
    for prompt, completion in ((tokens[first], tokens[second]) for first, second in pairs):
        # A bare text gets a start token too, so that its first word is learned and attacked.
        context = opening + prompt or [end if bos is None else bos]
        encoded.append(
            ([*context, *completion, end], [False] * len(context) + [True] * (len(completion) + 1))
        )
    return encoded
