"""Float32 matrix products that outrun PyTorch's default ones on a CPU."""

import timeit
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor
from transformers.pytorch_utils import Conv1D

from leakgauge.lm.types import Model

_USUAL_ROWS, _HEAD_BLOCK = 256, 1536


def wide_linear(weight: Tensor, bias: Tensor | None, x: Tensor) -> Tensor:
    """MKL is faster on blocks that stay in cache than on one product as wide as a vocabulary."""
    if x.is_cpu and x.dtype == torch.float32:
        x = x.contiguous()  # or a prompt's last positions would be multiplied one row at a time
        output = x.new_empty(*x.shape[:-1], len(weight))
        for block, out in zip(weight.split(_HEAD_BLOCK), output.split(_HEAD_BLOCK, dim=-1), strict=True):
            out.copy_(x @ block.T)
    else:
        output = x @ weight.T
    return output if bias is None else output.add_(bias)


@contextmanager
def running(layer: torch.nn.Module, forward: Callable[..., Any]) -> Iterator[None]:
    """The layer computes `forward` for a while. Its hooks still apply."""
    vars(layer)["forward"] = forward
    try:
        yield
    finally:
        delattr(layer, "forward")


@contextmanager
def fastest_products(model: Model) -> Iterator[None]:
    """For inference. For oneDNN, each weight is copied into its layout once, and not for every product."""
    with ExitStack() as stack:
        for layer in model.modules() if model.device.type == "cpu" else ():
            if type(layer) not in (torch.nn.Linear, Conv1D) or layer.weight.dtype != torch.float32:
                continue
            weight = layer.weight.detach().T if isinstance(layer, Conv1D) else layer.weight.detach()
            if _onednn_wins():
                stack.enter_context(running(layer, partial(_linear, _packed(weight), layer.bias)))
            elif layer is model.get_output_embeddings():
                stack.enter_context(running(layer, partial(wide_linear, weight, layer.bias)))
        yield


@cache
def _onednn_wins() -> bool:
    """MKL leaves some of the vector units of some AMD processors idle. Only a clear lead counts."""
    if not torch.backends.mkldnn.is_available():
        return False
    x, weight = torch.ones(_USUAL_ROWS, 768), torch.ones(_HEAD_BLOCK, 768)
    ways = partial(_linear, _packed(weight), None, x), partial(torch.nn.functional.linear, x, weight)
    onednn, usual = (min(timeit.repeat(way, number=1, repeat=12)) for way in ways)
    return 1.25 * onednn < usual


def _packed(weight: Tensor) -> Tensor:
    packed: Tensor = torch.ops.mkldnn._reorder_linear_weight(weight.contiguous(), _USUAL_ROWS)
    return packed


def _linear(weight: Tensor, bias: Tensor | None, x: Tensor) -> Tensor:
    output: Tensor = torch.ops.mkldnn._linear_pointwise(x.contiguous(), weight, bias, "none", [], "")
    return output
