"""The general path and the fast path's reference: plain autograd, one chunk at a time."""

from collections.abc import Iterable

import torch

from leakgauge.privacy.ghost import FP32_MARGIN, GhostGradients, ParameterGradients
from leakgauge.training.gradients.units import Chunk
from leakgauge.training.weights import Trainable


def exact_gradients(trainable: Trainable, chunk: Chunk) -> GhostGradients:
    network = trainable.network
    ids = torch.from_numpy(chunk.ids).long().to(network.device)
    scored = torch.from_numpy(chunk.scored[1:]).to(network.device)
    logits = network(input_ids=ids[None, :-1], use_cache=False).logits[0]
    loss = chunk.share * torch.nn.functional.cross_entropy(logits[scored], ids[1:][scored], reduction="sum")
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
