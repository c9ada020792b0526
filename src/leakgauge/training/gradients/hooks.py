"""Hooks on the layers that hold trainable weights: each turns an output gradient into per-unit ones."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from peft.tuners.lora import LoraLayer
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from transformers.modeling_layers import GradientCheckpointingLayer
from transformers.pytorch_utils import Conv1D

from leakgauge.models.products import running
from leakgauge.models.weight_types import autocasts
from leakgauge.privacy.ghost import Layout, Outer, compact

Uses = list[tuple[Tensor, Outer | Tensor]]  # a parameter, and its use or its [units, size] gradients


class Unsupported(Exception):
    """The fast path does not cover this model."""


class _Hook(torch.autograd.Function):
    """The identity on a layer's output. Backward, it gives the layer's input and its gradient to `record`."""

    @staticmethod
    def forward(ctx: Any, output: Tensor, x: Tensor, _: Tensor, record: Callable[..., None]) -> Tensor:
        ctx.save_for_backward(x)
        ctx.record = record
        return output.detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None, None]:
        ctx.record(*ctx.saved_tensors, gradient)
        return gradient, None, None, None


@dataclass
class Trace:
    """Asked for the anchor's gradient alone, autograd fills in the rest, and skips the weights' own."""

    anchor: Tensor
    uses: Uses
    last_gradient: Tensor  # [tokens, ...] at the layer that was reached last, so all rounding shows in it
    loss: Tensor  # summed over the units


def products_in(network: Any, bf16: bool) -> torch.autocast:
    # Inside another autocast context, its cache would keep the first step's weights.
    kind = "cuda" if network.device.type == "cuda" else "cpu"
    return torch.autocast(kind, torch.bfloat16, bf16, cache_enabled=False)


@contextmanager
def hooked(body: nn.Module, layout: Layout, recompute: bool, pooled: Layout | None = None) -> Iterator[Trace]:
    """`pooled` is the layout of a classifier's last layers, which see one row for each record."""
    anchor = torch.zeros((), device=layout.unit.device, requires_grad=True)
    trace = Trace(anchor, [], anchor, anchor)

    def record(layer: nn.Module, adapter: bool, x: Tensor, gradient: Tensor) -> None:
        own = pooled if pooled and gradient.shape[:-1].numel() == pooled.shape else layout
        x, gradient = (_without_filler(layer, own, each) for each in (x, gradient))
        trace.last_gradient = gradient
        for parameter, use in layer_uses(layer, own, x, gradient):
            # An adapter is tied to nothing, so its factors can go as soon as its small gradients are formed.
            formed = compact([use]) if adapter and isinstance(use, Outer) else None
            trace.uses.append((parameter, formed if isinstance(formed, Tensor) else use))

    def hook(layer: nn.Module, args: tuple[Tensor, ...], output: Tensor, adapter: bool = False) -> Tensor:
        keep = partial(record, layer, adapter)
        same: Tensor = _Hook.apply(output, args[0].detach(), anchor, keep)
        return same

    with ExitStack() as stack:
        layers = [body]
        while layers:
            layer = layers.pop()
            if isinstance(layer, LoraLayer) and isinstance(layer.base_layer, nn.Linear | Conv1D):
                stack.enter_context(
                    running(layer, partial(_lora_forward, layer, partial(hook, adapter=True)))
                )
                continue
            if recompute and isinstance(layer, GradientCheckpointingLayer):
                again = partial(checkpoint, layer.forward, use_reentrant=False, preserve_rng_state=False)
                stack.enter_context(running(layer, again))
            layers.extend(layer.children())
            if any(p.requires_grad for p in layer.parameters(recurse=False)):
                stack.enter_context(layer.register_forward_hook(hook))
                if pooled and isinstance(layer, nn.Embedding):  # the rows would share one lookup of positions
                    stack.enter_context(layer.register_forward_pre_hook(partial(_for_each_row, pooled.shape)))
        yield trace


def _for_each_row(rows: int | None, _: nn.Module, args: tuple[Tensor, ...]) -> Tensor:
    return args[0].expand(rows or -1, -1)


def _without_filler(layer: nn.Module, layout: Layout, x: Tensor) -> Tensor:
    tokens = len(layout.unit)
    if (layout.shape or tokens) not in (len(x), x.shape[:2].numel()):
        raise Unsupported(f"{type(layer).__name__} does not see one row for each token")
    return (x if len(x) == (layout.shape or tokens) else x.flatten(0, 1))[:tokens]


def _lora_forward(layer: Any, hook: Callable[..., Tensor], x: Tensor) -> Tensor:
    """PEFT's forward pass, with the update added inside its product and not in two further passes."""
    (name,) = layer.active_adapters
    if layer.lora_variant:
        raise Unsupported("this kind of adapter has no fast gradient")
    down, up, scaling = layer.lora_A[name], layer.lora_B[name], layer.scaling[name]
    rows = x.flatten(0, -2)
    if autocasts(x):
        rows = rows.bfloat16()  # once, for both products and the hook
    low = hook(down, (rows,), down(rows)) * scaling
    base = layer.base_layer
    if isinstance(base, Conv1D):
        output = nn.functional.linear(rows, base.weight.T, base.bias)
    else:  # bitsandbytes returns a view, which must not be written to
        output = base(rows) if base.weight.is_floating_point() else base(rows).clone()
    output.addmm_(low, up.weight.T.contiguous().to(low.dtype))
    return hook(up, (low,), output).view(*x.shape[:-1], -1)


def layer_uses(layer: Any, layout: Layout, x: Tensor, gradient: Tensor) -> Uses:
    """What a layer's input and output gradient say about its parameters' gradients."""
    tokens = len(layout.unit)
    g = gradient.reshape(tokens, -1)
    weight: Outer | Tensor
    if isinstance(layer, nn.Embedding):
        ids = x.reshape(tokens)
        if layer.padding_idx is not None:  # autograd gives this row no gradient from lookups
            g = g.masked_fill((ids == layer.padding_idx)[:, None], 0)
        weight = Outer(layout, ids, g * getattr(layer, "embed_scale", 1))
    elif isinstance(layer, nn.Linear):
        weight = Outer(layout, g, x.reshape(tokens, layer.in_features).to(g.dtype))
    elif isinstance(layer, Conv1D):
        weight = Outer(layout, x.reshape(tokens, layer.nx).to(g.dtype), g)
    elif "Norm" in type(layer).__name__ and layer.weight.dim() == 1:
        weight = _sum_by_unit(layout, gradient * _normalised(layer, x.float()), len(layer.weight))
    else:
        raise Unsupported(f"{type(layer).__name__} layers have no fast gradient")
    uses: Uses = [(layer.weight, weight)]
    if getattr(layer, "bias", None) is not None:
        uses.append((layer.bias, _sum_by_unit(layout, g, len(layer.bias))))
    return uses


def _sum_by_unit(layout: Layout, x: Tensor, width: int) -> Tensor:
    """Sums over tokens, and over heads where a norm is applied to each."""
    return layout.sum(x.reshape(len(layout.unit), -1)).view(len(layout.lengths), -1, width).sum(1)


def _normalised(layer: Any, x: Tensor) -> Tensor:
    """The output's derivative by the weight. Any norm is affine in its weight, (1 + w)·x included."""
    if type(layer) is nn.LayerNorm:
        return nn.functional.layer_norm(x, layer.normalized_shape, eps=layer.eps)
    one, zero = (
        torch.func.functional_call(layer, {"weight": torch.full_like(layer.weight, value)}, (x,))
        for value in (1, 0)
    )
    normalised: Tensor = one - zero
    return normalised
