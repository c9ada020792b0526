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
    """Chunks padded in blocks of like length, since one user's records may be of any length."""

    shapes: list[tuple[int, int]]  # each block's chunks and width
    pad: Tensor  # the token that fills each place of the blocks
    unpad: Tensor  # each token's place


def _packing(lengths: NDArray[np.int64], device: torch.device) -> _Packing:
    starts, octaves = lengths.cumsum() - lengths, np.log2(lengths.max() / lengths).astype(int)
    blocks = [
        # Padding repeats the chunk's own last token, so a NaN in one cannot reach another.
        starts[block, None] + np.minimum(np.arange(lengths[block].max()), lengths[block, None] - 1)
        for block in (octaves == octave for octave in np.unique(octaves))
    ]
    pad = np.concatenate(blocks, axis=None)
    unpad = np.unique(pad, return_index=True)[1]
    return _Packing(
        [block.shape for block in blocks], *(torch.from_numpy(x).to(device) for x in (pad, unpad))
    )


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
    """Causal attention with each chunk in a row of its own. A mask would let a NaN cross records."""
    sizes = [count * width for count, width in packing.shapes]
    padded = (x[0].transpose(0, 1).index_select(0, packing.pad).split(sizes) for x in (query, key, value))
    outputs = []
    for shape, *parts in zip(packing.shapes, *padded, strict=True):
        q, k, v = (part.unflatten(0, shape).transpose(1, 2) for part in parts)
        output = torch.nn.functional.scaled_dot_product_attention(
            q, k, v, is_causal=True, scale=scaling, enable_gqa=q.shape[1] != k.shape[1]
        )
        outputs.append(output.transpose(1, 2).flatten(0, 1))
    return torch.cat(outputs).index_select(0, packing.unpad)[None], None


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


def packed_hidden_states(network: Model, chunks: Sequence[NDArray[np.int32]]) -> Tensor:
    """[tokens, width]: what the model would hand to its head. It needs `packed_attention`."""
    lengths = np.array([len(chunk) for chunk in chunks])
    ids, positions = (
        torch.from_numpy(np.concatenate(rows)).long().to(network.device)
        for rows in (chunks, [np.arange(length) for length in lengths])
    )
    output = network.base_model(
        input_ids=ids[None],
        position_ids=positions[None],
        use_cache=False,
        packing=_packing(lengths, network.device),
    )
    hidden: Tensor = output.last_hidden_state[0]
    return hidden
