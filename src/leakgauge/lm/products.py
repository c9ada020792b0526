"""A model's matrix products through oneDNN, which outruns PyTorch's default float32 kernels on a CPU."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial

import torch
from torch import Tensor
from transformers.pytorch_utils import Conv1D

from leakgauge.lm.types import Model

_USUAL_ROWS = 256


@contextmanager
def prepacked(model: Model) -> Iterator[None]:
    """For inference. Each weight is copied once into the kernel's own layout, not once for every product."""
    with ExitStack() as stack:
        if model.device.type == "cpu" and torch.backends.mkldnn.is_available():
            for layer in model.modules():
                if type(layer) in (torch.nn.Linear, Conv1D) and layer.weight.dtype == torch.float32:
                    weight = layer.weight.detach().T if isinstance(layer, Conv1D) else layer.weight.detach()
                    packed = torch.ops.mkldnn._reorder_linear_weight(weight.contiguous(), _USUAL_ROWS)
                    vars(layer)["forward"] = partial(_linear, packed, layer.bias)
                    stack.callback(delattr, layer, "forward")
        yield


def _linear(weight: Tensor, bias: Tensor | None, x: Tensor) -> Tensor:
    output: Tensor = torch.ops.mkldnn._linear_pointwise(x.contiguous(), weight, bias, "none", [], "")
    return output
