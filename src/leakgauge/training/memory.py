"""Fitting training into memory, by what the model needs for public text."""

from collections.abc import Sequence

import psutil
import torch
from torch import Tensor

from leakgauge.models.batching import token_budget
from leakgauge.models.encode import Example
from leakgauge.training.gradients.fast import fast_gradients
from leakgauge.training.gradients.units import length, unit_of
from leakgauge.training.weights import Trainable


def room_on(device: torch.device) -> int:
    """The bytes that training may fill. They set how every batch rounds, so no private record may move them.

    Records are in the host's memory from the start. Ask a GPU before it has computed on any.
    """
    if device.type == "cuda":
        torch.cuda.empty_cache()
        return torch.cuda.mem_get_info(device)[0]
    return int(psutil.virtual_memory().total) // 2


def tokens_that_fit(trainable: Trainable, probe: Sequence[Example], private: bool, room: int) -> int:
    """Up to the device's usual budget. Half of the spare room is left for what a pass holds only briefly."""
    network = trainable.network
    # The sum and a scratch sum. Beside them, Adam's two averages or, on a GPU, the float64 noise.
    each = 8 if private and network.device.type == "cpu" else 16
    spare = room - int(network.get_memory_footprint()) - each * sum(w.numel() for w in trainable.spans)
    return min(max(spare, 0) // (2 * _bytes_a_token(trainable, probe)), token_budget(network.device))


def _bytes_a_token(trainable: Trainable, probe: Sequence[Example]) -> int:
    """In float32: what the forward pass saves, and the factors that clipping keeps."""
    held: list[Tensor] = []

    def keep(tensor: Tensor) -> Tensor:
        held.append(tensor := tensor.detach())
        return tensor

    unit = unit_of(probe)
    with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
        gradients = fast_gradients(trainable, [unit], bf16=False)
    for uses in (parameter.uses for parameter in gradients.parameters):
        held += [uses] if isinstance(uses, Tensor) else [x for use in uses for x in (use.left, use.right)]
    sizes = {tensor.untyped_storage().data_ptr(): tensor.untyped_storage().nbytes() for tensor in held}
    for weight in trainable.network.parameters():
        sizes.pop(weight.untyped_storage().data_ptr(), None)
    logits = 4 * len(trainable.network.get_output_embeddings().weight)
    return sum(sizes.values()) // length(unit) + logits
