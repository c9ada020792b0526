"""Per-unit gradients kept in factored form ("ghost clipping").

Each use of a weight matrix contributes Σ_t left_t ⊗ right_t to its gradient, summed over a unit's
tokens. The inner product of two uses is ⟨L₁L₂ᵀ, R₁R₂ᵀ⟩, so norms need only token-by-token Gram
matrices. Summing over all pairs of uses gives the cross terms of tied weights.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import combinations_with_replacement

import torch
from torch import Tensor

# The share of the clip norm kept for rounding. The self-check holds each model's rounding within it.
FP32_MARGIN = 0.002
BF16_MARGIN = 0.01
_VOCABULARY_SIZED = 20_000
_NORM_BLOCK = 1 << 18
_NARROW = 64  # a matrix with so short a side, as an adapter's, is cheap to multiply in float32


class Layout:
    """Which rows of a [tokens, ...] tensor belong to which unit. A unit's rows are adjacent."""

    def __init__(self, lengths: Sequence[int], device: torch.device, shape: int | None = None) -> None:
        """`shape` counts the rows of a batch that units may share. Those after the last unit are filler."""
        self.lengths, self.shape = list(lengths), shape
        counts = torch.tensor(self.lengths)
        offsets = torch.arange(max(self.lengths))
        self.unit = torch.repeat_interleave(counts).to(device)
        self.real = (offsets < counts[:, None]).to(device)
        # Padding repeats the unit's own last row, so a NaN in one unit cannot reach another.
        starts = counts.cumsum(0) - counts
        self.rows = (starts[:, None] + torch.minimum(offsets, counts[:, None] - 1)).to(device)

    def pad(self, x: Tensor) -> Tensor:
        """[tokens, ...] to [units, longest, ...]."""
        return x.index_select(0, self.rows.flatten()).view(*self.rows.shape, *x.shape[1:])

    def sum(self, x: Tensor) -> Tensor:
        """[tokens, width] to [units, width]."""
        return x.new_zeros(len(self.lengths), x.shape[1], dtype=torch.float32).index_add_(
            0, self.unit, x.float()
        )


@dataclass(frozen=True)
class Outer:
    """One use of a matrix. An integer `left` holds row numbers, standing for one-hot vectors."""

    layout: Layout
    left: Tensor
    right: Tensor

    @property
    def is_lookup(self) -> bool:
        return not self.left.is_floating_point()


@dataclass(frozen=True)
class ParameterGradients:
    """A parameter's place in the flat gradient, and either its uses or [units, size] gradients."""

    span: slice
    uses: Sequence[Outer] | Tensor


@dataclass(frozen=True)
class GhostGradients:
    parameters: Sequence[ParameterGradients]
    margin: float

    def __len__(self) -> int:
        uses = self.parameters[0].uses
        return len(uses) if isinstance(uses, Tensor) else len(uses[0].layout.lengths)

    def norms(self) -> Tensor:
        squares = [_squared_norms(parameter.uses) for parameter in self.parameters]
        # Cancellation can leave a tiny negative square; abs, unlike a clamp, keeps -inf non-finite.
        return torch.stack(squares).abs().sum(0).sqrt()

    def within(self, span: slice) -> "GhostGradients":
        """One weight's part, for a sum that holds that weight alone."""
        whole, parts = slice(0, span.stop - span.start), []
        for each in self.parameters:
            if each.span == span:
                parts.append(ParameterGradients(whole, each.uses))
            elif isinstance(each.uses, Tensor) and each.span.start <= span.start < each.span.stop:
                parts.append(
                    ParameterGradients(whole, each.uses[:, span.start - each.span.start :][:, whole])
                )
        return GhostGradients(parts, self.margin)

    def add_to(self, total: Tensor, weights: Tensor) -> None:
        # 0 * NaN is NaN, so units of weight 0 are left out by selection.
        kept = None if bool(weights.all()) else weights != 0
        for parameter in self.parameters:
            target = total[parameter.span]
            if isinstance(parameter.uses, Tensor):
                rows = slice(None) if kept is None else kept
                target.addmv_(parameter.uses[rows].T, weights[rows])
            else:
                for use in parameter.uses:
                    _add_use(target.view(-1, use.right.shape[1]), use, weights, kept)


def compact(uses: Sequence[Outer]) -> Sequence[Outer] | Tensor:
    """Form the gradients outright where they are smaller than their factors, as LoRA's are."""
    use = uses[0]
    if len(uses) > 1 or use.is_lookup:
        return uses
    layout, rows, columns = use.layout, use.left.shape[1], use.right.shape[1]
    # A GPU rounds a wide matrix's two forms differently, so other units' lengths must not choose its form.
    if (layout.shape and min(rows, columns) > _NARROW) or rows * columns > max(layout.lengths) * (
        rows + columns
    ):
        return uses
    # The product is four times faster on a CPU with the narrow factor first.
    narrow, wide = (use.left, use.right) if rows <= columns else (use.right, use.left)
    product = _product(layout.pad(narrow).mul_(layout.real[:, :, None]).mT, layout.pad(wide))
    return (product if rows <= columns else product.mT).flatten(1)


def _product(a: Tensor, b: Tensor) -> Tensor:
    """a @ b, accumulated and returned in float32."""
    if a.is_cuda and torch.bfloat16 in (a.dtype, b.dtype):
        multiply = torch.bmm if a.dim() == 3 else torch.mm
        return multiply(a.bfloat16(), b.bfloat16(), out_dtype=torch.float32)
    return a.float() @ b.float()


def _gram(a: Layout, x: Tensor, b: Layout, y: Tensor) -> Tensor:
    """[units, a's longest, b's longest]: the inner products of each unit's rows of x and y."""
    if not y.is_floating_point():
        if not x.is_floating_point():
            return a.pad(x)[:, :, None] == b.pad(y)[:, None, :]
        return x[a.rows[:, :, None], b.pad(y)[:, None, :]]
    if not x.is_floating_point():
        return _gram(b, y, a, x).mT
    if x.shape[1] < _VOCABULARY_SIZED:
        padded = a.pad(x)
        return _product(padded, (padded if y is x else b.pad(y)).mT)
    # A padded copy of the logit gradient would be the largest tensor of the step.
    gram = x.new_zeros(*a.rows.shape, b.rows.shape[1], dtype=torch.float32)
    for unit, (u, v) in enumerate(zip(x.split(a.lengths), y.split(b.lengths), strict=True)):
        gram[unit, : len(u), : len(v)] = _product(u, v.T)
    return gram


def _inner(a: Outer, b: Outer) -> Tensor:
    terms = _gram(a.layout, a.left, b.layout, b.left) * _gram(a.layout, a.right, b.layout, b.right)
    return torch.where(a.layout.real[:, :, None] & b.layout.real[:, None, :], terms, 0).sum((1, 2))


def _squared_norms(uses: Sequence[Outer] | Tensor) -> Tensor:
    if isinstance(uses, Tensor):
        # In one float32 pass over an embedding's gradient, a CPU loses more of the norm than the margin.
        norms = [torch.linalg.vector_norm(block, dim=1) for block in uses.split(_NORM_BLOCK, dim=1)]
        return torch.stack(norms).square().sum(0)
    pairs = combinations_with_replacement(uses, 2)
    return torch.stack([_inner(a, b) if a is b else 2 * _inner(a, b) for a, b in pairs]).sum(0)


def _add_use(target: Tensor, use: Outer, weights: Tensor, kept: Tensor | None) -> None:
    left, right, unit = use.left, use.right, use.layout.unit
    if kept is not None:
        left, right, unit = left[kept[unit]], right[kept[unit]], unit[kept[unit]]
    scale = weights[unit][:, None]
    if use.is_lookup:
        target.index_add_(0, left, right * scale)
        return
    if left.shape[1] < right.shape[1]:
        left = left * scale
    else:
        right = right * scale
    if target.is_cuda and use.left.dtype == torch.bfloat16 and min(target.shape) > _NARROW:
        target.add_(_product(left.T.bfloat16(), right))
    else:
        target.addmm_(left.T.float(), right.float())
