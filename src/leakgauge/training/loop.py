"""The optimizer loop, shared by private and ordinary training."""

import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from itertools import chain, count, islice
from pathlib import Path

import numpy as np
import torch

from leakgauge import progress
from leakgauge.distributed.training import SharedSum
from leakgauge.privacy.mechanism import Draws, GradientSource, Mechanism, Spread
from leakgauge.privacy.plan import Plan
from leakgauge.training import checkpoint
from leakgauge.training.gradients.source import Gradients
from leakgauge.training.optimizer import optimizer_for
from leakgauge.training.recipe import Ordinary
from leakgauge.training.weights import frozen_in

_CHECKPOINT_SECONDS = 120
_Step = Callable[[GradientSource, torch.Tensor], None]


def fit(
    gradients: Gradients,
    plan: Plan | Ordinary,
    learning_rate: float,
    description: str,
    saved: Path | None = None,
) -> float:
    """Train in place, at a rate that falls linearly to zero. Returns tokens per second.

    `saved` is a checkpoint to resume from, if it is there, and to keep up to date.
    """
    total = gradients.trainable.attach_gradient()
    optimizer = optimizer_for(plan, list(gradients.trainable.spans), learning_rate)
    first = checkpoint.restore(saved, optimizer) if saved and saved.exists() else 0
    shared = SharedSum(gradients)
    if isinstance(plan, Plan):
        rest = replace(plan, steps=plan.steps - first)
        step: _Step = Mechanism(rest, gradients.sizes, shared).step
    else:
        step = _ordinary_step(plan, sum(gradients.sizes), first, shared)
    started = last_saved = time.perf_counter()
    with (
        frozen_in(gradients.trainable, gradients.check.precision),
        shared,
        progress.bar(description, plan.steps - first, "step") as bar,
    ):
        for done in range(first, plan.steps):
            if saved and time.perf_counter() - last_saved > _CHECKPOINT_SECONDS and done > first:
                checkpoint.save(saved, optimizer, done)
                last_saved = time.perf_counter()
            step(gradients, total)
            optimizer.param_groups[0]["lr"] = learning_rate * (1 - done / plan.steps)
            optimizer.step()
            bar.update()
    if total.is_cuda:
        torch.cuda.synchronize()
    seconds = time.perf_counter() - started
    optimizer.zero_grad()
    return shared.tokens / seconds


def _ordinary_step(plan: Ordinary, records: int, first: int, spread: Spread) -> _Step:
    generator = np.random.default_rng(plan.seed)
    epochs = chain.from_iterable(generator.permutation(records).tolist() for _ in count())
    order = islice(epochs, first * plan.batch_size, None)

    def step(gradients: GradientSource, total: torch.Tensor) -> None:
        spread(
            partial(_add_mean, plan.batch_size),
            gradients,
            [[i] for i in islice(order, plan.batch_size)],
            total,
        )

    return step


def _add_mean(size: int, gradients: GradientSource, draws: Draws, total: torch.Tensor) -> None:
    total.zero_()
    for batch in gradients(draws):
        batch.add_to(total, total.new_full([len(batch)], 1 / size))
        del batch
