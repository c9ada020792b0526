"""Which weights train, and their places in one flat gradient."""

import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from itertools import accumulate

import torch
from torch import Tensor
from transformers.pytorch_utils import Conv1D

from leakgauge.errors import LeakgaugeError, first_line
from leakgauge.models.types import Model
from leakgauge.training.recipe import Precision


@dataclass(frozen=True)
class Trainable:
    model: Model  # with its adapter, if any: this is what gets saved
    network: Model  # the transformers model inside it
    spans: dict[torch.Tensor, slice]  # a tied weight appears once
    recompute: bool = False  # gradient checkpointing: each block's activations are made again when needed

    def new_gradient(self) -> torch.Tensor:
        return torch.zeros(sum(p.numel() for p in self.spans), device=self.network.device)

    def attach_gradient(self) -> torch.Tensor:
        """A flat gradient of which each weight's `grad` is a view."""
        total = self.new_gradient()
        for parameter, span in self.spans.items():
            parameter.grad = total[span].view_as(parameter)
        return total


def make_trainable(model: Model, lora_r: int | None, seed: int, head: bool = False) -> Trainable:
    """Train every weight, or LoRA adapters of this rank on every linear layer but the head.

    `head` trains the head beside the adapters.
    """
    network = model
    if lora_r is not None:
        from peft import LoraConfig, get_peft_model

        config = LoraConfig(
            r=lora_r, lora_alpha=2 * lora_r, target_modules="all-linear", task_type="CAUSAL_LM"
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
    if head:
        network.get_output_embeddings().requires_grad_()
    parameters = [p for p in model.parameters() if p.requires_grad]
    ends = accumulate(p.numel() for p in parameters)
    return Trainable(
        model, network, {p: slice(e - p.numel(), e) for p, e in zip(parameters, ends, strict=True)}
    )


@contextmanager
def frozen_in(trainable: Trainable, precision: Precision) -> Iterator[None]:
    """Rounds the frozen matrices once, as bf16 products would at every use. Originals wait on the host."""
    with ExitStack() as stack:
        for layer in trainable.network.base_model.modules() if precision == "bf16" else ():
            if isinstance(layer, torch.nn.Linear | Conv1D) and not layer.weight.requires_grad:
                stack.callback(_put_back, layer.weight, layer.weight.data.cpu())
                layer.weight.data = layer.weight.data.bfloat16()
        yield


def _put_back(weight: Tensor, original: Tensor) -> None:
    weight.data = original.to(weight.device)
