"""The fast path: one backward pass that computes no weight gradients gives every unit's gradient."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from leakgauge.models.logits import softmax_
from leakgauge.models.products import wide_linear
from leakgauge.privacy import ghost
from leakgauge.privacy.ghost import GhostGradients, Layout, Outer, ParameterGradients
from leakgauge.training.gradients.hooks import Uses, hooked
from leakgauge.training.gradients.packing import packed_attention, packed_hidden_states
from leakgauge.training.gradients.units import Unit, length
from leakgauge.training.weights import Trainable


def fast_gradients(trainable: Trainable, batch: Sequence[Unit], bf16: bool) -> GhostGradients:
    """The gradient of each unit's loss. Trust it only on a model that passed the self-check."""
    network = trainable.network
    layout = Layout([length(unit) for unit in batch], network.device)
    uses: Uses = []
    with packed_attention(network), hooked(network.base_model, layout, uses, trainable.recompute) as anchor:
        # Inside another autocast context, its cache would keep the first step's weights.
        with torch.autocast(network.device.type, torch.bfloat16, bf16, cache_enabled=False):
            hidden = packed_hidden_states(network, [chunk.inputs for unit in batch for chunk in unit])
        with torch.no_grad():
            hidden_gradient, head_uses = _head(network.get_output_embeddings(), hidden, batch, bf16)
        uses += head_uses
        torch.autograd.grad([hidden], [anchor], [hidden_gradient], allow_unused=True)
    with torch.no_grad():
        return GhostGradients(
            _by_parameter(trainable, uses), ghost.BF16_MARGIN if bf16 else ghost.FP32_MARGIN
        )


def _head(head: torch.nn.Linear, hidden: Tensor, batch: Sequence[Unit], bf16: bool) -> tuple[Tensor, Uses]:
    """Cross-entropy's gradient, softmax minus one-hot, computed in place at scored positions only."""
    device, chunks = hidden.device, [chunk for unit in batch for chunk in unit]
    rows = torch.from_numpy(np.flatnonzero(np.concatenate([c.scored[1:] for c in chunks]))).to(device)
    targets = torch.from_numpy(np.concatenate([c.targets for c in chunks])).long().to(device)
    layout = Layout([sum(len(chunk.targets) for chunk in unit) for unit in batch], device)
    shares = np.repeat([c.share for c in chunks], [len(c.targets) for c in chunks])
    share = torch.from_numpy(shares).float().to(device)[:, None]
    inputs, weight = hidden[rows].float(), head.weight.detach()
    if bf16:
        # Softmax ignores a shift. Without one, bf16 rounds GPT-2's logits (near -100) by up to 0.25.
        weight = torch.sub(weight, weight.mean(0), out=torch.empty_like(weight, dtype=torch.bfloat16))
    logits = wide_linear(weight, head.bias, inputs.to(weight.dtype))
    errors = softmax_(logits)
    errors[torch.arange(len(targets), device=device), targets] -= 1
    gradient = torch.zeros_like(hidden).index_copy_(0, rows, (errors @ weight * share).to(hidden.dtype))
    uses: Uses = []
    if head.weight.requires_grad:
        uses.append((head.weight, Outer(layout, errors, inputs * share)))
        if head.bias is not None:
            uses.append((head.bias, layout.sum(errors * share)))
    return gradient, uses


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
