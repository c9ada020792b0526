"""The optimizer loop, shared by private and ordinary training."""

import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import chain, count, islice
from pathlib import Path

import numpy as np
import torch

from leakgauge import progress
from leakgauge.lm.batching import micro_batches, token_budget
from leakgauge.lm.encode import Example
from leakgauge.privacy.ghost import GhostGradients
from leakgauge.privacy.mechanism import GradientSource, Mechanism
from leakgauge.privacy.plan import Plan
from leakgauge.training import checkpoint
from leakgauge.training.exact import exact_gradients, summed
from leakgauge.training.fast import fast_gradients
from leakgauge.training.recipe import Ordinary, SelfCheck
from leakgauge.training.units import Unit, length, split, unit_of
from leakgauge.training.weights import Trainable

MOMENTUM = 0.9
_CHECKPOINT_SECONDS = 120
_Step = Callable[[GradientSource, torch.Tensor], None]


class Gradients:
    """Per-unit gradients in micro-batches, on the path that the self-check chose."""

    def __init__(
        self,
        trainable: Trainable,
        users: Sequence[Sequence[Example]],
        check: SelfCheck,
        budget: int | None = None,
    ) -> None:
        """`users` holds each privacy unit's records."""
        self.trainable = trainable
        self.sizes = [len(records) for records in users]
        self.tokens = 0
        self.check = check
        self._records = [record for records in users for record in records]
        self._budget = budget or token_budget(trainable.network.device)

    def __call__(self, draws: Sequence[Sequence[int]]) -> Iterator[GhostGradients]:
        drawn = [[self._records[index] for index in draw] for draw in draws]
        self.tokens += sum(len(record.ids) for records in drawn for record in records)
        units = [unit_of(records) for records in drawn]
        if self.check.path == "exact":
            return (summed(self.trainable, (exact_gradients(self.trainable, c) for c in u)) for u in units)
        batches = micro_batches([length(unit) for unit in units], self._budget)
        return (self._fast([units[index] for index in batch]) for batch in batches)

    def _fast(self, batch: Sequence[Unit]) -> GhostGradients:
        compute = partial(fast_gradients, self.trainable, bf16=self.check.precision == "bf16")
        parts = split(batch[0], self._budget)  # a unit above the budget is alone in its batch
        return compute(batch) if len(parts) == 1 else summed(self.trainable, (compute([p]) for p in parts))


def fit(
    gradients: Gradients,
    plan: Plan | Ordinary,
    learning_rate: float,
    description: str,
    saved: Path | None = None,
    momentum: float = MOMENTUM,
) -> float:
    """Train in place, with Adam and a rate that falls linearly to zero. Returns tokens per second.

    `saved` is a checkpoint to resume from, if it is there, and to keep up to date.
    """
    total = gradients.trainable.attach_gradient()
    optimizer = torch.optim.Adam(
        list(gradients.trainable.spans), learning_rate, (momentum, 0.999), fused=True
    )
    first = checkpoint.restore(saved, optimizer) if saved and saved.exists() else 0
    if isinstance(plan, Plan):
        rest = replace(plan, steps=plan.steps - first)
        step: _Step = Mechanism(rest, gradients.sizes, gradients.check.cell_size).step
    else:
        step = _ordinary_step(plan, sum(gradients.sizes), first)
    started = last_saved = time.perf_counter()
    with progress.bar(description, plan.steps - first, "step") as bar:
        for done in range(first, plan.steps):
            if saved and time.perf_counter() - last_saved > _CHECKPOINT_SECONDS and done > first:
                checkpoint.save(saved, optimizer)
                last_saved = time.perf_counter()
            step(gradients, total)
            optimizer.param_groups[0]["lr"] = learning_rate * (1 - done / plan.steps)
            optimizer.step()
            bar.update()
    if total.is_cuda:
        torch.cuda.synchronize()
    seconds = time.perf_counter() - started
    optimizer.zero_grad()
    return gradients.tokens / seconds


def _ordinary_step(plan: Ordinary, records: int, first: int) -> _Step:
    generator = np.random.default_rng(plan.seed)
    epochs = chain.from_iterable(generator.permutation(records).tolist() for _ in count())
    order = islice(epochs, first * plan.batch_size, None)

    def step(gradients: GradientSource, total: torch.Tensor) -> None:
        total.zero_()
        for batch in gradients([[record] for record in islice(order, plan.batch_size)]):
            batch.add_to(total, total.new_full([len(batch)], 1 / plan.batch_size))
            del batch

    return step
