"""Samples from a model. No row is padded, rows that agree so far are read once, and a finished row leaves."""

import inspect
from collections.abc import Callable, Sequence
from functools import partial
from itertools import chain
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers.cache_utils import DynamicCache, DynamicLayer

from leakgauge import progress
from leakgauge.distributed import ranks
from leakgauge.models.batching import micro_batches
from leakgauge.models.draw import Decoding, draw
from leakgauge.models.products import fastest_products
from leakgauge.models.types import Model, Tokenizer

_LEAST_ROWS, _MOST_ROWS = 16, 1024
# Each row's next token, from its logits, its number and what it has written. It may overwrite the logits.
Choose = Callable[[Tensor, np.ndarray, Sequence[np.ndarray]], Tensor]


def sample(
    model: Model,
    tokenizer: Tokenizer,
    prompts: Sequence[Sequence[int]],
    tokens: int,
    decoding: Decoding,
    seed: int,
) -> list[str]:
    """One continuation of each prompt, of up to `tokens` tokens. The model's own settings are ignored."""
    lengths = [len(prompt) + tokens for prompt in prompts]
    rows = min(_MOST_ROWS, max(len(prompts) // ranks.size, _LEAST_ROWS)) if ranks.size > 1 else _MOST_ROWS
    batches = list(micro_batches(lengths, min(cache_tokens(model), rows * min(lengths, default=1))))
    work = partial(_continue_all, model, tokens, tokenizer.eos_token_id, decoding, seed)
    drawn = ranks.spread(work, [[prompts[index] for index in batch] for batch in batches])
    decode = partial(tokenizer.batch_decode, skip_special_tokens=True, clean_up_tokenization_spaces=False)
    texts = dict(zip(chain(*batches), chain(*map(decode, drawn)), strict=True))
    return [texts[index] for index in range(len(prompts))]


@torch.inference_mode()
def _continue_all(
    model: Model,
    tokens: int,
    end: int,
    decoding: Decoding,
    seed: int,
    batches: Sequence[Sequence[Sequence[int]]],
) -> list[list[list[int]]]:
    # A large odd stride, so that no rank repeats another's draws under a nearby seed.
    generator, drawn = torch.Generator(model.device).manual_seed((seed + ranks.rank * 0x9E3779B9) % 2**63), []
    with fastest_products(model), progress.bar("sampling", sum(map(len, batches)), "text") as bar:
        for prompts in batches:
            drawn.append(
                continuations(
                    model, prompts, tokens, end, lambda logits, *_: draw(logits, decoding, generator)
                )
            )
            bar.update(len(prompts))
    return drawn


def cache_tokens(model: Model) -> int:
    """How many tokens' keys and values may be kept. It is fixed, so that a seed gives one text."""
    config = model.config.get_text_config()
    heads = getattr(config, "num_attention_heads", 1)
    width = config.hidden_size * (getattr(config, "num_key_value_heads", None) or heads) // heads
    room = 2 << 30 if model.device.type == "cpu" else torch.cuda.mem_get_info(model.device)[1] // 4
    return int(room // (2 * 4 * width * config.num_hidden_layers))


def continuations(
    model: Model,
    prompts: Sequence[Sequence[int]],
    tokens: int,
    end: int,
    choose: Choose,
) -> list[list[int]]:
    """All rows stand at one position. One whose prompt is longer takes its next token from there."""
    starts = np.array([len(prompt) for prompt in prompts])
    ids = np.full((len(prompts), starts.max() + tokens), end)
    for row, prompt in zip(ids, prompts, strict=True):
        row[: len(prompt)] = prompt
    ends, position = starts + tokens, 0
    reader, live = _Reader(model, *ids.shape), np.arange(len(ids))
    place = np.zeros_like(live)  # of each live row in the cache
    while len(live):
        parents, first, place = _branches(place, ids[live, position])
        position += 1
        while (
            position < starts[live].min() and (ids[live, position] == ids[live[first[place]], position]).all()
        ):
            position += 1
        reader.keep(parents)
        logits = reader.logits(ids[live[first], :position])
        order = np.argsort(place, kind="stable")
        live, place = live[order], place[order]
        if not (free := starts[live] <= position).any():
            continue
        if len(logits) < len(live) or not free.all():
            logits = _rows(logits, place[free])
        rows = live[free]
        ids[rows, position] = (
            choose(logits, rows, [ids[row, starts[row] : position] for row in rows]).cpu().numpy()
        )
        ends[rows[ids[rows, position] == end]] = position
        live, place = (each[position + 1 < ends[live]] for each in (live, place))
    return [row[start:stop].tolist() for row, start, stop in zip(ids, starts, ends, strict=True)]


def _branches(place: np.ndarray, tokens: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """For each new place in the cache, its old place and one of its rows; and each row's new place.

    A place's first branch stays where it is if it can, so that few keys and values are copied.
    """
    _, first, branch = np.unique(place << 32 | tokens, return_index=True, return_inverse=True)
    old = place[first]
    stays = (np.diff(old, prepend=-1) > 0) & (old < len(old))
    new = old.copy()
    new[~stays] = np.setdiff1d(np.arange(len(old)), old[stays])
    order = new.argsort()
    return old[order], first[order], new[branch]


def _rows(logits: Tensor, rows: np.ndarray) -> Tensor:
    """In either memory layout."""
    index = torch.from_numpy(rows).to(logits.device)
    return logits.index_select(0, index) if logits.is_contiguous() else logits.T.index_select(1, index).T


class _Reader:
    """A model, and what it has read. One that keeps no keys and values reads each row again."""

    def __init__(self, model: Model, rows: int, length: int) -> None:
        self._model, self._read = model, 0
        # transformers renamed the argument within the versions that we support.
        self._name = "cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"
        # The virtual tokens of prompt tuning would be added again with every call.
        self._rereads = getattr(getattr(model, "active_peft_config", None), "is_prompt_learning", False)
        self._cache = DynamicCache(config=model.config)
        self._cache.layers[:] = [
            _Reserved(rows, length) if type(layer) is DynamicLayer else layer for layer in self._cache.layers
        ]

    def logits(self, ids: np.ndarray) -> Tensor:
        if 0 < self._read < ids.shape[1] - 1 and not all(type(x) is _Reserved for x in self._cache.layers):
            for length in range(self._read + 1, ids.shape[1]):  # a recurrent state goes on by single tokens
                self.logits(ids[:, :length])
        unread = torch.from_numpy(ids[:, self._read :]).to(self._model.device)
        with self._model.get_output_embeddings().register_forward_pre_hook(lambda _, args: args[0][:, -1:]):
            cache = {} if self._rereads else {self._name: self._cache}
            output = self._model(input_ids=unread, use_cache=not self._rereads, **cache)
        self._read = ids.shape[1] if output.get(self._name) is self._cache else 0
        logits: Tensor = output.logits[:, -1].float()
        return logits

    def keep(self, rows: np.ndarray) -> None:
        if self._read:
            self._cache.reorder_cache(torch.from_numpy(rows).to(self._model.device))


class _Reserved(DynamicLayer):  # type: ignore[misc]
    """Keys and values in space set aside beforehand. transformers' own layer copies them at every token."""

    def __init__(self, rows: int, length: int) -> None:
        super().__init__()
        self._size = length, rows
        self._spaces: list[Tensor] = []

    def update(self, key_states: Tensor, value_states: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        states = key_states, value_states
        if not self._spaces:
            self.lazy_initialization(*states)
            # Position comes first in memory, so that pages which no row reaches are never touched.
            self._spaces = [x.new_empty(*self._size, *x.shape[1::2]).permute(1, 2, 0, 3) for x in states]
        start = self.get_seq_length()
        for space, x in zip(self._spaces, states, strict=True):
            space[: len(x), :, start : start + x.shape[2]] = x
        return self._show(len(key_states), start + key_states.shape[2])

    def reorder_cache(self, beam_idx: Tensor) -> None:
        length = self.get_seq_length()
        moved = (beam_idx != torch.arange(len(beam_idx), device=beam_idx.device)).nonzero()[:, 0]
        for space in self._spaces:
            space[moved, :, :length] = space[beam_idx[moved], :, :length]
        self._show(len(beam_idx), length)

    def _show(self, rows: int, length: int) -> tuple[Tensor, Tensor]:
        self.keys, self.values = keys, values = [space[:rows, :, :length] for space in self._spaces]
        return keys, values
