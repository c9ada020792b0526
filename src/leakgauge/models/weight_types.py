"""Frozen matrices that stay in their stored type, or in 4 bits. All else is float32."""

import copy
from importlib.util import find_spec
from typing import Any

import torch
import transformers
from torch import Tensor

from leakgauge.errors import LeakgaugeError
from leakgauge.models.tasks import blocks_of
from leakgauge.models.types import Model

_HALVES = (torch.bfloat16, torch.float16)


class _WidenedProduct(torch.autograd.Function):
    """Keeps the narrow weight for the backward pass, where autograd would keep its float32 copy."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.weight = weight
        return torch.nn.functional.linear(x, weight.float(), bias)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return gradient @ ctx.weight.float(), None, None


class NarrowLinear(torch.nn.Linear):
    """Gives the very numbers that its float32 form would, in half the memory."""

    def forward(self, input: Tensor) -> Tensor:
        if autocasts(input):
            return super().forward(input)
        output: Tensor = _WidenedProduct.apply(input, self.weight, self.bias)
        return output


def autocasts(x: Tensor) -> bool:
    return not x.is_meta and torch.is_autocast_enabled(x.device.type)


def widen(network: Model) -> None:
    """To float32, but for the blocks' frozen matrices."""
    for layer in (layer for block in blocks_of(network) for layer in block.modules()):
        frozen = not any(weight.requires_grad for weight in layer.parameters())
        if type(layer) is torch.nn.Linear and layer.weight.dtype in _HALVES and frozen:
            layer.__class__ = NarrowLinear
    for layer in network.modules():
        for name, tensor in (*layer.named_parameters(recurse=False), *layer.named_buffers(recurse=False)):
            if tensor.dtype in _HALVES and not (type(layer) is NarrowLinear and name == "weight"):
                tensor.data = tensor.data.float()


def in_float32(adapted: Model) -> Model:
    """4-bit matrices become the numbers that they stand for, so an adapter merges without rounding."""
    network = adapted.get_base_model()
    if not getattr(network, "is_quantized", False):
        return adapted
    for weight in network.parameters():
        if hasattr(weight, "quant_state"):  # or the numbers would be rounded to the stored type
            weight.quant_state.dtype = torch.float32
    from peft import PeftModel, get_peft_model_state_dict, set_peft_model_state_dict

    config, weights = (
        adapted.peft_config["default"],
        get_peft_model_state_dict(adapted, save_embedding_layers=False),
    )
    plain = PeftModel(adapted.unload().dequantize(torch.float32).float(), config)
    set_peft_model_state_dict(plain, weights)
    return plain


def four_bits() -> Any:
    if not find_spec("bitsandbytes"):
        raise LeakgaugeError("--quantize needs the library bitsandbytes: pip install 'leakgauge[4bit]'")
    return transformers.BitsAndBytesConfig(
        load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=torch.float32
    )


def twin(value: Any, model: Model) -> Any:
    """A copy of `value` whose model has layers of its own, and the same weights in the same memory."""
    tensors = (*model.parameters(), *model.buffers())
    states = (getattr(layer, "quant_state", None) for layer in model.modules())
    return copy.deepcopy(value, {id(each): each for each in (*tensors, *states)})
