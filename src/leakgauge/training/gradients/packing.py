"""A forward pass over records laid end to end, so that no layer but attention computes on padding."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from transformers import AttentionInterface

from leakgauge.models.types import Model

_ATTENTION = "leakgauge_packed"


@dataclass(frozen=True)
class _Packing:
    """Chunks padded in blocks. A chunk's own length chooses its width, so no other changes its rounding."""

    shapes: list[tuple[int, int]]  # each block's chunks and width
    pad: Tensor  # the token that fills each place of the blocks
    unpad: Tensor  # each token's place
    real: list[Tensor] | None  # [chunks, width] of each block, if tokens see later ones and so need a mask


def _packing(lengths: NDArray[np.int64], filler: int, device: torch.device, causal: bool) -> _Packing:
    starts, step = lengths.cumsum() - lengths, np.select([lengths <= 8, lengths <= 32], [8, 16], 32)
    widths = -(-lengths // step) * step
    blocks = [
        # Padding repeats the chunk's own last token, so a NaN in one cannot reach another.
        starts[widths == width, None] + np.minimum(np.arange(width), lengths[widths == width, None] - 1)
        for width in np.unique(widths)
    ]
    pad = np.concatenate(blocks, axis=None)
    # Filler has no loss, so it may take any token's output: it sends back a gradient of zero.
    unpad = np.pad(np.unique(pad, return_index=True)[1], (0, filler))
    real = (
        None if causal else [torch.from_numpy(np.diff(block, prepend=-1) > 0).to(device) for block in blocks]
    )
    shapes = [block.shape for block in blocks]
    return _Packing(shapes, torch.from_numpy(pad).to(device), torch.from_numpy(unpad).to(device), real)


def _attend(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: None,
    *,
    packing: _Packing,
    scaling: float | None = None,
    **_: Any,
) -> tuple[Tensor, None]:
    """Attention with each chunk in a row of its own. In one row, a NaN would cross records."""
    sizes = [count * width for count, width in packing.shapes]
    padded = (x[0].transpose(0, 1).index_select(0, packing.pad).split(sizes) for x in (query, key, value))
    outputs = []
    for index, (shape, *parts) in enumerate(zip(packing.shapes, *padded, strict=True)):
        own = packing.real[index][:, None, None] if packing.real else None
        q, k, v = (part.unflatten(0, shape).transpose(1, 2) for part in parts)
        output = torch.nn.functional.scaled_dot_product_attention(
            q, k, v, own, is_causal=own is None, scale=scaling, enable_gqa=q.shape[1] != k.shape[1]
        )
        outputs.append(output.transpose(1, 2).flatten(0, 1))
    return torch.cat(outputs).index_select(0, packing.unpad)[None], None


def chunk_means(states: Tensor, packing: _Packing) -> Tensor:
    """[tokens, width]: each token gets the mean of its chunk."""
    assert packing.real
    blocks = states.index_select(0, packing.pad).split([count * width for count, width in packing.shapes])
    means = (
        (
            (block.view(*real.shape, -1) * real[:, :, None]).sum(1) / real.sum(1, keepdim=True)
        ).repeat_interleave(real.shape[1], 0)
        for block, real in zip(blocks, packing.real, strict=True)
    )
    return torch.cat(list(means)).index_select(0, packing.unpad)


AttentionInterface.register(_ATTENTION, _attend)


def attention_window(network: Model) -> int | None:
    """The record length past which the model's attention stops being plain causal attention."""
    config = network.config.get_text_config()
    windows = [getattr(config, name, None) for name in ("sliding_window", "attention_chunk_size")]
    return min(filter(None, windows), default=None)


@contextmanager
def packed_attention(network: Model) -> Iterator[None]:
    config = network.config
    usual, config._attn_implementation = config._attn_implementation, _ATTENTION
    try:
        yield
    finally:
        config._attn_implementation = usual


def packed_inputs(
    network: Model, chunks: Sequence[NDArray[np.int32]], filler: int, causal: bool = True
) -> dict[str, Any]:
    """For a forward pass within `packed_attention`."""
    lengths = np.array([len(chunk) for chunk in chunks])
    ids, positions = (
        torch.from_numpy(np.pad(np.concatenate(rows), (0, filler))).long().to(network.device)[None]
        for rows in (chunks, [np.arange(length) for length in lengths])
    )
    return {
        "input_ids": ids,
        "position_ids": positions,
        "packing": _packing(lengths, filler, network.device, causal),
    }


def packed_hidden_states(network: Model, chunks: Sequence[NDArray[np.int32]], filler: int) -> Tensor:
    """[tokens + filler, width]: what a language model would hand to its head."""
    hidden: Tensor = network.base_model(
        **packed_inputs(network, chunks, filler), use_cache=False
    ).last_hidden_state[0]
    return hidden
