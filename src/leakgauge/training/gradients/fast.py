"""The fast path: one backward pass that computes no weight gradients gives every unit's gradient."""

from collections import defaultdict
from collections.abc import Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor

from leakgauge.models.logits import softmax_
from leakgauge.models.products import running, wide_linear
from leakgauge.models.tasks import CLASSIFY, task_of
from leakgauge.privacy import ghost
from leakgauge.privacy.ghost import GhostGradients, Layout, Outer, ParameterGradients
from leakgauge.training.gradients.classifier import needs_rows, traced_end_to_end, traced_rows
from leakgauge.training.gradients.hooks import Trace, Uses, hooked, products_in
from leakgauge.training.gradients.packing import packed_attention, packed_hidden_states
from leakgauge.training.gradients.units import Unit, length
from leakgauge.training.weights import Trainable


def head_rows(device: torch.device) -> int:
    """The tokens whose logits are held at once."""
    return 128 if device.type == "cpu" else 1024


def fast_gradients(
    trainable: Trainable,
    batch: Sequence[Unit],
    bf16: bool,
    shape: int | None = None,
    losses: list[Tensor] | None = None,
) -> GhostGradients:
    """The gradient of each unit's loss. Trust it only on a model that passed the self-check.

    With a `shape`, the batch is filled up to that many tokens. The sum of its losses is appended to `losses`.
    """
    trace = traced(trainable, batch, bf16, shape)
    if losses is not None:
        losses.append(trace.loss)
    with torch.no_grad():
        return GhostGradients(
            _by_parameter(trainable, trace.uses), ghost.BF16_MARGIN if bf16 else ghost.FP32_MARGIN
        )


def traced(trainable: Trainable, batch: Sequence[Unit], bf16: bool, shape: int | None) -> Trace:
    if task_of(trainable.network) is CLASSIFY:
        return (traced_rows if needs_rows(trainable.network) else traced_end_to_end)(
            trainable, batch, bf16, shape
        )
    network, chunks = trainable.network, [chunk.inputs for unit in batch for chunk in unit]
    layout = Layout([length(unit) for unit in batch], network.device, shape)
    with packed_attention(network), hooked(network.base_model, layout, trainable.recompute) as trace:
        body = partial(packed_hidden_states, network, chunks, shape - len(layout.unit) if shape else 0)
        with products_in(network, bf16), running(network, body):  # called so, it gathers any shards
            hidden = network()
        with torch.no_grad():
            hidden_gradient, trace.uses, trace.loss = _head(
                network.get_output_embeddings(), hidden, batch, bf16, shape
            )
        torch.autograd.grad([hidden], [trace.anchor], [hidden_gradient], allow_unused=True)
    return trace


def _head(
    head: torch.nn.Linear, hidden: Tensor, batch: Sequence[Unit], bf16: bool, shape: int | None
) -> tuple[Tensor, Uses, Tensor]:
    """Cross-entropy's gradient, softmax minus one-hot, computed in place at scored positions only."""
    device, chunks = hidden.device, [chunk for unit in batch for chunk in unit]
    rows = torch.from_numpy(np.flatnonzero(np.concatenate([c.scored[1:] for c in chunks]))).to(device)
    targets = torch.from_numpy(np.concatenate([c.targets for c in chunks])).long().to(device)
    shares = np.repeat([c.share for c in chunks], [len(c.targets) for c in chunks])
    share = torch.from_numpy(shares).float().to(device)[:, None]
    inputs, weight = hidden[rows].float(), head.weight.detach()
    if bf16:
        # Softmax ignores a shift. Without one, bf16 rounds GPT-2's logits (near -100) by up to 0.25.
        weight = torch.sub(weight, weight.mean(0), out=torch.empty_like(weight, dtype=torch.bfloat16))
    # Blocks of a fixed size, since the number of scored tokens follows the whole batch.
    size = min(head_rows(device), shape) if shape else len(rows)
    gradient, kept, chances = torch.zeros_like(hidden), None, []
    for start in range(0, len(rows), size):
        own = slice(start, start + size)
        count = len(rows[own])
        block = torch.nn.functional.pad(inputs[own], (0, 0, 0, size - count)).to(weight.dtype)
        errors = softmax_(wide_linear(weight, head.bias, block))
        right = torch.arange(count, device=device), targets[own]
        chances.append(errors[right])
        errors[right] = chances[-1] - 1
        gradient[rows[own]] = ((errors @ weight)[:count] * share[own]).to(hidden.dtype)
        if head.weight.requires_grad and count == len(rows):
            kept = errors[:count]
        elif head.weight.requires_grad:
            kept = _rows_like(errors, len(rows)) if kept is None else kept
            kept[own] = errors[:count]
    uses: Uses = []
    if kept is not None:
        layout = Layout([sum(len(chunk.targets) for chunk in unit) for unit in batch], device, shape)
        uses.append((head.weight, Outer(layout, kept, (inputs * share).to(kept.dtype))))
        if head.bias is not None:
            uses.append((head.bias, layout.sum(kept * share)))
    return gradient, uses, -(torch.cat(chances).float().clamp(min=1e-30).log() * share[:, 0]).sum()


def _rows_like(block: Tensor, rows: int) -> Tensor:
    """In the block's order in memory, so that copying it in is no transposition."""
    columns = block.shape[1]
    return block.new_empty(rows, columns) if block.is_contiguous() else block.new_empty(columns, rows).T


def _by_parameter(trainable: Trainable, uses: Uses) -> list[ParameterGradients]:
    outers: dict[Tensor, list[Outer]] = defaultdict(list)
    formed: dict[Tensor, Tensor] = {}
    for parameter, use in uses:
        if isinstance(use, Outer):
            outers[parameter].append(use)
        else:
            formed[parameter] = formed[parameter] + use if parameter in formed else use
    return [
        *(ParameterGradients(trainable.spans[p], gradients) for p, gradients in formed.items()),
        *(ParameterGradients(trainable.spans[p], ghost.compact(group)) for p, group in outers.items()),
    ]
