"""A forward pass over records laid end to end, so that no layer but attention computes on padding."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import AttentionInterface

from leakgauge.lm.encode import Example
from leakgauge.lm.load import Model
from leakgauge.privacy.ghost import Layout

_ATTENTION = "leakgauge_packed"


def _attend(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: None,
    *,
    packing: tuple[Layout, Tensor],
    scaling: float | None = None,
    **_: Any,
) -> tuple[Tensor, None]:
    """Causal attention with each record in a row of its own. A mask would let a NaN cross records."""
    layout, unpad = packing
    query, key, value = (layout.pad(x[0].transpose(0, 1)).transpose(1, 2) for x in (query, key, value))
    output = torch.nn.functional.scaled_dot_product_attention(
        query, key, value, is_causal=True, scale=scaling, enable_gqa=query.shape[1] != key.shape[1]
    )
    return output.transpose(1, 2).flatten(0, 1).index_select(0, unpad)[None], None


AttentionInterface.register(_ATTENTION, _attend)


def attention_window(network: Model) -> int | None:
    """The record length past which the model's attention stops being plain causal attention."""
    config = network.config.get_text_config()
    windows = [getattr(config, name, None) for name in ("sliding_window", "attention_chunk_size")]
    return min(filter(None, windows), default=None)


def packed_hidden_states(network: Model, batch: Sequence[Example], layout: Layout) -> Tensor:
    """[tokens, width]: what the model would hand to its head."""
    ids = torch.from_numpy(np.concatenate([e.inputs for e in batch])).long().to(network.device)
    rows, positions = layout.real.nonzero(as_tuple=True)
    config = network.config
    usual, config._attn_implementation = config._attn_implementation, _ATTENTION
    try:
        output = network.base_model(
            input_ids=ids[None],
            position_ids=positions[None],
            use_cache=False,
            packing=(layout, rows * layout.real.shape[1] + positions),
        )
    finally:
        config._attn_implementation = usual
    hidden: Tensor = output.last_hidden_state[0]
    return hidden
