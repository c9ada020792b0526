"""The general path and the fast path's reference: plain autograd, one record at a time."""

import torch

from leakgauge.lm.encode import Example
from leakgauge.privacy.ghost import FP32_MARGIN, GhostGradients, ParameterGradients
from leakgauge.training.weights import Trainable


def exact_gradients(trainable: Trainable, example: Example) -> GhostGradients:
    network = trainable.network
    ids = torch.from_numpy(example.ids).long().to(network.device)
    scored = torch.from_numpy(example.scored[1:]).to(network.device)
    logits = network(input_ids=ids[None, :-1], use_cache=False).logits[0]
    loss = torch.nn.functional.cross_entropy(logits[scored], ids[1:][scored])
    gradients = torch.autograd.grad(loss, list(trainable.spans), materialize_grads=True)
    parts = zip(trainable.spans.values(), gradients, strict=True)
    return GhostGradients([ParameterGradients(span, g.reshape(1, -1)) for span, g in parts], FP32_MARGIN)
