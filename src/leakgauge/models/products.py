"""Float32 matrix products that outrun PyTorch's default ones on a CPU."""

import timeit
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from transformers.pytorch_utils import Conv1D

from leakgauge.models.tasks import head_of
from leakgauge.models.types import Model

_USUAL_ROWS = 256
_LEAST_WIDTH, _LEAST_SIDE = 256, 32  # of a model and of a factor; below them, the detour costs the most
_PRODUCTS = (torch.ops.aten.mm.default, torch.ops.aten.addmm.default, torch.ops.aten.addmm_.default)


def wide_linear(weight: Tensor, bias: Tensor | None, x: Tensor) -> Tensor:
    """MKL is half as fast again if the result lies in memory column by column, in whole vectors of 8."""
    rows = x.flatten(0, -2)
    if x.is_cpu and x.dtype == torch.float32 and len(rows) >= 8 and not _onednn_trains(weight):
        output = (weight @ torch.nn.functional.pad(rows, (0, 0, 0, -len(rows) % 8)).T).T[: len(rows)]
    else:
        output = rows @ weight.T
    return (output if bias is None else output.add_(bias)).view(*x.shape[:-1], -1)


@contextmanager
def running(layer: torch.nn.Module, forward: Callable[..., Any]) -> Iterator[None]:
    """The layer computes `forward` for a while. Its hooks still apply."""
    own = vars(layer)
    before, own["forward"] = own.get("forward"), forward
    try:
        yield
    finally:
        own.update(forward=before) if before else own.pop("forward")


@contextmanager
def fastest_products(model: Model) -> Iterator[None]:
    """For inference. For oneDNN, each weight is copied into its layout once, and not for every product."""
    with ExitStack() as stack:
        for layer in model.modules() if model.device.type == "cpu" else ():
            if type(layer) not in (torch.nn.Linear, Conv1D) or layer.weight.dtype != torch.float32:
                continue
            weight = layer.weight.detach().T if isinstance(layer, Conv1D) else layer.weight.detach()
            if _onednn_lead() > 1.25:
                stack.enter_context(running(layer, partial(_linear, _packed(weight), layer.bias)))
            elif layer is model.get_output_embeddings():
                stack.enter_context(running(layer, partial(wide_linear, weight, layer.bias)))
        yield


def training_products(model: Model) -> AbstractContextManager[object]:
    """For the backward pass and the weights' gradients too, which no layer's `forward` reaches."""
    if _onednn_trains(head_of(model).weight):
        return _ThroughOneDNN()  # type: ignore[no-untyped-call]
    return nullcontext()


class _ThroughOneDNN(TorchDispatchMode):
    def __torch_dispatch__(self, operation: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        if operation not in _PRODUCTS or kwargs:
            return operation(*args, **kwargs or {})
        *added, left, right = args
        if right.dtype != torch.float32 or not left.numel() or min(right.shape) < _LEAST_SIDE:
            return operation(*args)
        product = _linear(right.T, None, left)
        if operation is _PRODUCTS[-1]:
            return added[0].add_(product)
        return product.add_(*added) if added else product


def _onednn_trains(head: Tensor) -> bool:
    """Training's transposed factors cost oneDNN up to a third of its rate."""
    return head.is_cpu and head.shape[1] >= _LEAST_WIDTH and _onednn_lead() > 1.5


@cache
def _onednn_lead() -> float:
    """Its rate over the default's. MKL leaves some of the vector units of some AMD processors idle."""
    if not torch.backends.mkldnn.is_available():
        return 0
    x, weight = torch.ones(_USUAL_ROWS, 768), torch.ones(1536, 768)
    ways = partial(_linear, _packed(weight), None, x), partial(torch.nn.functional.linear, x, weight)
    onednn, usual = (min(timeit.repeat(way, number=1, repeat=12)) for way in ways)
    return usual / onednn


def _packed(weight: Tensor) -> Tensor:
    packed: Tensor = torch.ops.mkldnn._reorder_linear_weight(weight.contiguous(), _USUAL_ROWS)
    return packed


def _linear(weight: Tensor, bias: Tensor | None, x: Tensor) -> Tensor:
    output: Tensor = torch.ops.mkldnn._linear_pointwise(x.contiguous(), weight, bias, "none", [], "")
    return output
