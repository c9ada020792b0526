"""The general path and the fast path's reference: plain autograd, one chunk at a time."""

from collections.abc import Iterable

import torch

from leakgauge.models.tasks import task_of
from leakgauge.privacy.ghost import FP32_MARGIN, GhostGradients, ParameterGradients
from leakgauge.training.gradients.units import Chunk
from leakgauge.training.weights import Trainable


def exact_gradients(
    trainable: Trainable, chunk: Chunk, losses: list[torch.Tensor] | None = None
) -> GhostGradients:
    """The chunk's share of its unit's loss is appended to `losses`."""
    logits = task_of(trainable.network).logits(trainable.network, chunk)
    targets = torch.from_numpy(chunk.targets).long().to(logits.device)
    loss = chunk.share * torch.nn.functional.cross_entropy(logits, targets, reduction="sum")
    if losses is not None:
        losses.append(loss.detach())
    gradients = torch.autograd.grad(loss, list(trainable.spans), materialize_grads=True)
    parts = zip(trainable.spans.values(), gradients, strict=True)
    return GhostGradients([ParameterGradients(span, g.reshape(1, -1)) for span, g in parts], FP32_MARGIN)


def summed(trainable: Trainable, parts: Iterable[GhostGradients]) -> GhostGradients:
    """One unit's gradient, formed outright from its parts."""
    total = trainable.new_gradient()
    for part in parts:
        part.add_to(total, total.new_ones(1))
        del part
    return GhostGradients([ParameterGradients(slice(0, len(total)), total[None])], FP32_MARGIN)
