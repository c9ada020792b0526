"""Before training, prove the fast path on the user's own model and public text, or do without it."""

import time
import timeit
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Literal

import numpy as np
import torch

from leakgauge.errors import LeakgaugeError, first_line
from leakgauge.models.batching import token_budget
from leakgauge.models.encode import Example
from leakgauge.models.products import training_products
from leakgauge.models.tasks import GENERATE, task_of
from leakgauge.privacy.ghost import GhostGradients
from leakgauge.privacy.mechanism import clipped_sum
from leakgauge.training.gradients.exact import exact_gradients
from leakgauge.training.gradients.fast import fast_gradients
from leakgauge.training.gradients.hooks import Unsupported
from leakgauge.training.gradients.packing import attention_window
from leakgauge.training.gradients.shapes import with_shapes
from leakgauge.training.gradients.units import Chunk, Unit, length, unit_of
from leakgauge.training.recipe import Precision, SelfCheck
from leakgauge.training.weights import Trainable, frozen_in

# Unequal lengths and repeated words, which exercise padding and the cross term of tied embeddings.
PROBES = (
    "The ferry left at nine, and the next ferry left at ten, in the rain.",
    "Salt the water, then salt the beans.",
    "No, no, not yet.",  # the last two are one user's
    "Not yet, no.",
)
# Of a gradient, against plain autograd's. Past it, the model would learn less; privacy rests on the norm.
_MOST_ERROR = {False: 0.011, True: 0.1}
_BF16_LEAD = 1.03  # a tie goes to the more accurate


def self_check(
    trainable: Trainable,
    probes: Sequence[Example],
    precision: Precision | Literal["faster"],
    max_length: int,
    budget: int | None = None,
) -> SelfCheck:
    """`budget` is the tokens in a fixed shape. Ordinary training needs none."""
    with _nonzero_adapters(trainable):
        try:
            window = attention_window(trainable.network) if task_of(trainable.network) is GENERATE else None
            if window and window < max_length:
                raise Unsupported(f"--max-length is above the model's attention window of {window}")
            check = _compare(trainable, probes, bf16=False)
        # An architecture that the fast path does not know can fail in any way; none of them is fatal.
        except Exception as error:
            if not exact_gradients(trainable, unit_of(probes)[0]).norms().isfinite():
                raise LeakgaugeError("the model's gradients are not finite on plain text") from error
            return SelfCheck("exact", "fp32", note=first_line(error))
        try:
            if precision == "bf16" or (
                precision == "faster" and _bf16_is_faster(trainable, probes[0], budget)
            ):
                check = _compare(trainable, probes, bf16=True)
        except (Unsupported, RuntimeError) as error:
            check = replace(check, note=f"in bf16, {first_line(error)}")
        with frozen_in(trainable, check.precision):
            return with_shapes(trainable, check, probes[0], budget, max_length) if budget else check


def _bf16_is_faster(trainable: Trainable, probe: Example, budget: int | None) -> bool:
    unit, total = unit_of([probe]), trainable.new_gradient()
    batch = [unit] * max((budget or token_budget(total.device)) // (1 + total.is_cpu) // length(unit), 1)

    def seconds(precision: Precision) -> float:
        def step() -> None:
            clipped_sum([fast_gradients(trainable, batch, precision == "bf16")], 1, total)
            total[0].item()  # waits for a GPU

        with frozen_in(trainable, precision), training_products(trainable.network):
            return min(timeit.repeat(step, timer=time.perf_counter, number=1, repeat=2))

    return seconds("fp32") > _BF16_LEAD * seconds("bf16")


def _compare(trainable: Trainable, probes: Sequence[Example], bf16: bool) -> SelfCheck:
    units = [unit_of(records) for records in (probes[:1], probes[1:2], probes[2:])]
    total = trainable.new_gradient()
    products = partial(training_products, trainable.network)  # as in training, but not for the reference

    def measure(batch: Sequence[Unit]) -> tuple[GhostGradients, torch.Tensor]:
        with products():
            gradients = fast_gradients(trainable, batch, bf16)
            return gradients, gradients.norms()

    def add_fast(weights: torch.Tensor) -> None:
        with products():
            fast.add_to(total, weights)

    fast, norms = measure(units)
    gradient_errors, norm_errors = [], []
    for unit, weights in enumerate(torch.eye(len(units), device=total.device)):
        total.zero_()
        add_fast(weights)
        norm_errors.append(abs(_norm(total) / float(norms[unit]) - 1))
        total.zero_()  # one sum serves all, since each is as large as the trainable weights
        for chunk in units[unit]:
            _covered(exact_gradients(trainable, chunk), fast).add_to(total, total.new_ones(1))
        exact = _norm(total)
        add_fast(-weights)
        gradient_errors.append(_norm(total) / exact)
    gradient_error, norm_error = float(np.max(gradient_errors)), float(np.max(norm_errors))
    if not gradient_error <= _MOST_ERROR[bf16]:
        raise Unsupported(f"the fast gradients differ from autograd's by {gradient_error:.1e}")
    if not norm_error <= fast.margin / 4:
        raise Unsupported(f"the fast norms are off by {norm_error:.1e}")
    # With the same shapes, the middle record must not notice that its neighbours' words changed.
    others = [[c if i == 1 else _reworded(c) for c in unit] for i, unit in enumerate(units)]
    if not abs(float(measure(others)[1][1] / norms[1]) - 1) <= 1e-5:
        raise Unsupported("records in one batch influence each other")
    return SelfCheck("fast", "bf16" if bf16 else "fp32", gradient_error, norm_error)


def _reworded(chunk: Chunk) -> Chunk:
    return replace(chunk, ids=np.append(np.full_like(chunk.inputs, chunk.inputs[-1]), chunk.ids[-1]))


def _covered(exact: GhostGradients, fast: GhostGradients) -> GhostGradients:
    """A missed weight with a small gradient would pass the tolerance, and then train on noise alone."""
    seen = {parameter.span.start for parameter in fast.parameters}
    missed = [parameter for parameter in exact.parameters if parameter.span.start not in seen]
    if missed and replace(exact, parameters=missed).norms().any():
        raise Unsupported("a trainable weight is used outside its own layer")
    return exact


def _norm(flat: torch.Tensor) -> float:
    return float(torch.stack([block.double().norm() for block in flat.split(1 << 20)]).norm())


@contextmanager
def _nonzero_adapters(trainable: Trainable) -> Iterator[None]:
    """LoRA's B starts at zero, which makes A's gradient zero and would leave it unchecked."""
    zeros = [p for name, p in trainable.model.named_parameters() if "lora_B" in name and not p.any()]
    generator = torch.Generator().manual_seed(0)
    for parameter in zeros:
        parameter.data.copy_(torch.randn(parameter.shape, generator=generator) * 0.01)
    try:
        yield
    finally:
        for parameter in zeros:
            parameter.data.zero_()
