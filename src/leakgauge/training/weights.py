"""Which weights train, and their places in one flat gradient."""

import warnings
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from itertools import accumulate

import torch
from torch import Tensor
from transformers.pytorch_utils import Conv1D

from leakgauge.errors import LeakgaugeError, UsageError, first_line
from leakgauge.models.pooling import tuned_blocks
from leakgauge.models.tasks import CLASSIFY, head_of, network_of, task_of
from leakgauge.models.types import Model
from leakgauge.training.recipe import Precision

_MATRICES = (torch.nn.Linear, Conv1D)


@dataclass(frozen=True)
class Trainable:
    model: Model  # with its adapter, if any: this is what gets saved
    network: Model  # the transformers model inside it
    spans: dict[torch.Tensor, slice]  # a tied weight appears once
    recompute: bool = False  # gradient checkpointing: each block's activations are made again when needed

    def new_gradient(self) -> torch.Tensor:
        return torch.zeros(sum(p.numel() for p in self.spans), device=self.network.device)

    def attach_gradient(self) -> torch.Tensor:
        return attach_gradient(list(self.spans))


def spans_of(weights: Sequence[Tensor]) -> dict[Tensor, slice]:
    ends = accumulate(weight.numel() for weight in weights)
    return {weight: slice(end - weight.numel(), end) for weight, end in zip(weights, ends, strict=True)}


def attach_gradient(weights: Sequence[Tensor]) -> Tensor:
    """A flat gradient of which each weight's `grad` is a view."""
    total = weights[0].new_zeros(sum(weight.numel() for weight in weights))
    for weight, span in spans_of(weights).items():
        weight.grad = total[span].view_as(weight)
    return total


def make_trainable(
    model: Model, lora_r: int | None, seed: int, head: bool = False, targets: Sequence[str] = ()
) -> Trainable:
    """Train every weight, or LoRA adapters of this rank on `targets`: by default the blocks' linear layers.

    `head` trains the head beside the adapters, as a classifier's always is.
    """
    network, classifies = model, task_of(model) is CLASSIFY
    if lora_r is not None:
        from peft import LoraConfig, get_peft_model

        # The rest of PEFT's handling of a classifier is not needed, since its adapters are merged.
        config = LoraConfig(
            r=lora_r,
            lora_alpha=2 * lora_r,
            target_modules=_targets(network, targets) if targets or classifies else "all-linear",
            task_type=None if classifies else "CAUSAL_LM",
        )
        with torch.random.fork_rng(devices=[]), warnings.catch_warnings():
            warnings.filterwarnings("ignore", message="fan_in_fan_out")  # PEFT corrects it for GPT-2
            torch.default_generator.manual_seed(seed)
            try:
                model = get_peft_model(model, config).eval()
            except ValueError as error:
                raise LeakgaugeError(
                    f"LoRA does not fit this model; try --tune full ({first_line(error)})"
                ) from error
    if head or classifies:
        head_of(network).requires_grad_()
    return as_trainable(model)


def as_trainable(model: Model) -> Trainable:
    """With the weights that ask for a gradient."""
    spans = spans_of([weight for weight in model.parameters() if weight.requires_grad])
    return Trainable(model, network_of(model), spans)


def _targets(network: Model, wanted: Sequence[str]) -> list[str]:
    """PEFT would pass over a name that matches nothing, if another does."""
    inside = {layer for block in tuned_blocks(network) for layer in block.modules()}
    names = [n for n, layer in network.named_modules() if layer in inside and isinstance(layer, _MATRICES)]
    for target in wanted:
        if not any(f".{name}".endswith(f".{target}") for name in names):
            known = ", ".join(sorted({name.rpartition(".")[2] for name in names}))
            raise UsageError(
                f"--target-modules: the model's blocks have no layer {target!r}; they have {known}"
            )
    return [n for n in names if not wanted or any(f".{n}".endswith(f".{target}") for target in wanted)]


@contextmanager
def frozen_in(trainable: Trainable, precision: Precision) -> Iterator[None]:
    """Rounds the frozen matrices once, as bf16 products would at every use. Originals wait on the host."""
    with ExitStack() as stack:
        for layer in trainable.network.base_model.modules() if precision == "bf16" else ():
            if hasattr(layer, "compute_dtype"):  # in 4 bits
                stack.callback(setattr, layer, "compute_dtype", layer.compute_dtype)
                layer.compute_dtype = torch.bfloat16
            elif (
                isinstance(layer, _MATRICES)
                and not layer.weight.requires_grad
                and layer.weight.dtype != torch.bfloat16
            ):
                stack.callback(_put_back, layer.weight, layer.weight.data.cpu())
                layer.weight.data = layer.weight.data.bfloat16()
        yield


def _put_back(weight: Tensor, original: Tensor) -> None:
    weight.data = original.to(weight.device)
