"""Fitting training into memory, by what the model needs for public text."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import psutil
import torch
from torch import Tensor

from leakgauge.models.batching import training_budget
from leakgauge.models.encode import Example
from leakgauge.models.tasks import blocks_of, head_of
from leakgauge.training.gradients.fast import fast_gradients, head_rows
from leakgauge.training.gradients.units import length, unit_of
from leakgauge.training.weights import Trainable

GIB = 1 << 30
CUDA_CONTEXT = 0.6 * GIB  # what the driver and the libraries take of a card
_LEAST_ON_A_GPU = 2048  # tokens a batch; with fewer, recomputing is the faster way


@dataclass(frozen=True)
class Batching:
    tokens: int  # that a batch may hold
    recompute: bool
    peak: int = 0  # bytes, with the weights

    @property
    def shape(self) -> int:
        """A private step's batches are full, and short records take more memory a token."""
        return max(self.tokens * 3 // 4, 1)


def room_on(device: torch.device, limit: float | None = None) -> int:
    """The bytes that training may fill. They set how every batch rounds, so no private record may move them.

    Records are in the host's memory from the start. Ask a GPU before it has computed on any.
    """
    if device.type == "cuda":
        torch.cuda.empty_cache()
    room = torch.cuda.mem_get_info(device)[0] if device.type == "cuda" else psutil.virtual_memory().total // 2
    return int(min(room, limit * GIB - CUDA_CONTEXT) if limit else room)


def batching(
    trainable: Trainable, probe: Sequence[Example], private: bool, room: int, max_length: int, weights: int
) -> Batching:
    """Up to the device's usual budget. A third of the spare room is left for what a pass holds briefly."""
    network, head = trainable.network, head_of(trainable.network).weight
    usual = training_budget(network.device)
    # The sum and a scratch sum, or Adam's two averages; and the head's logits and its copy in bf16.
    fixed = weights + (8 if private else 16) * sum(w.numel() for w in trainable.spans)
    fixed += 4 * len(head) * head_rows(network.device) + 2 * head.numel()
    least, plain = min(max_length, usual), _bytes_a_token(trainable, probe)

    def within(each: float, recompute: bool) -> Batching:
        tokens = min(max(int((room - fixed) / (1.5 * each)), least if recompute else 1), usual)
        fitted = Batching(1 << tokens.bit_length() - 1, recompute)
        return replace(fitted, peak=int(fixed + max(fitted.shape, least) * each))

    enough = max(1 << least.bit_length() - 1, 0 if network.device.type == "cpu" else _LEAST_ON_A_GPU)
    if (whole := within(plain, False)).tokens >= enough:
        return whole
    one_block = plain / max(len(blocks_of(network)), 1)
    return within(_bytes_a_token(replace(trainable, recompute=True), probe) + 2 * one_block, True)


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
    # By identity, since a model that is only being sized has no addresses.
    sizes = {tensor.untyped_storage()._cdata: tensor.untyped_storage().nbytes() for tensor in held}
    for weight in trainable.network.parameters():
        sizes.pop(weight.untyped_storage()._cdata, None)
    return sum(sizes.values()) // length(unit)
