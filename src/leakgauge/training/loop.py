"""The optimizer loop, shared by private and ordinary training."""

import copy
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain, count, islice
from pathlib import Path

import numpy as np
import torch

from leakgauge import progress
from leakgauge.distributed import ranks
from leakgauge.models.weight_types import twin
from leakgauge.privacy.mechanism import GradientSource, Mechanism
from leakgauge.privacy.plan import Plan
from leakgauge.training import checkpoint
from leakgauge.training.checkpoint import State
from leakgauge.training.gradients.source import Gradients
from leakgauge.training.optimizer import optimizer_for
from leakgauge.training.recipe import Ordinary
from leakgauge.training.weights import attach_gradient, frozen_in

_CHECKPOINT_SECONDS = 120
_Step = Callable[[GradientSource, torch.Tensor], None]


@dataclass(frozen=True)
class Fitted:
    tokens_per_second: float
    losses: tuple[float | None, ...]  # of the steps that this call took


def fit(
    gradients: Gradients,
    plan: Plan | Ordinary,
    learning_rate: float,
    description: str,
    saved: Path | None = None,
) -> Fitted:
    """Train in place, at a rate that falls linearly to zero.

    `saved` is a checkpoint to resume from, if it is there, and to keep up to date.
    """
    weights = list(gradients.trainable.spans)
    first, states = checkpoint.restore(saved, weights) if saved and saved.exists() else (0, [])
    steps = partial(_steps, plan, learning_rate, description, first, states)
    if ranks.size == 1:
        return steps(gradients, saved)
    with ranks.contact():
        ranks.order(partial(steps, gradients))
        # FSDP2 cannot be taken off a model, so it gets a twin. The whole weights go until it is done.
        sharded = copy.copy(gradients)
        sharded.trainable = twin(gradients.trainable, gradients.trainable.model)
        return steps(sharded, saved, weights)


def _steps(
    plan: Plan | Ordinary,
    rate: float,
    description: str,
    first: int,
    states: list[State],
    gradients: Gradients,
    saved: Path | None = None,
    originals: Sequence[torch.Tensor] = (),
) -> Fitted:
    """On every rank. Each adds the noise of its own shards, and updates them."""
    source: GradientSource = gradients
    weights, shards = list(gradients.trainable.spans), None
    if ranks.size > 1:
        from leakgauge.training.sharded import ShardedGradients

        source = sharded = ShardedGradients(gradients)
        for weight in weights:
            weight.data = weight.new_empty(0)
        weights, shards = sharded.shards.own, sharded.shards
    total, optimizer = attach_gradient(weights), optimizer_for(plan, weights, rate)
    for index, (weight, state) in enumerate(zip(weights, states, strict=False)):
        for name in list(state):
            value = state.pop(name).detach().to(weight.device)
            optimizer.state[weight][name] = (
                shards.part(index, value) if shards and value.dim() else value
            ).clone()

    def whole(index: int, value: torch.Tensor) -> torch.Tensor:
        """On rank 0's host. The others only help to gather it."""
        value = shards.whole(index, value) if shards and value.dim() else value.detach()
        return value.new_empty(0) if ranks.rank else value.cpu()

    if isinstance(plan, Plan):
        step: _Step = Mechanism(replace(plan, steps=plan.steps - first), gradients.sizes).step
    else:
        step = _ordinary_step(plan, sum(gradients.sizes), first)
    started = last_saved = time.perf_counter()
    losses, tokens = [], gradients.tokens
    with (
        frozen_in(gradients.trainable, gradients.check.precision),
        progress.bar(description, plan.steps - first, "step") as bar,
    ):
        for done in range(first, plan.steps):
            due = saved and time.perf_counter() - last_saved > _CHECKPOINT_SECONDS and done > first
            if ranks.from_leader(bool(due)):
                kept = ({"weight": weight, **optimizer.state[weight]} for weight in weights)
                wholes = [
                    {name: whole(i, value) for name, value in own.items()} for i, own in enumerate(kept)
                ]
                if saved:
                    checkpoint.save(saved, wholes, done)
                last_saved, wholes = time.perf_counter(), []
            with gradients.products():
                step(source, total)
            optimizer.param_groups[0]["lr"] = rate * (1 - done / plan.steps)
            optimizer.step()
            losses.append(gradients.mean_loss())
            bar.update()
    if total.is_cuda:
        torch.cuda.synchronize()
    speed = (gradients.tokens - tokens) / (time.perf_counter() - started)
    optimizer.zero_grad()
    for index, weight in enumerate(weights) if shards else ():
        gathered = whole(index, weight)
        if originals:
            originals[index].data = gathered.to(weight.device)
    return Fitted(speed, tuple(losses))


def _ordinary_step(plan: Ordinary, records: int, first: int) -> _Step:
    generator = np.random.default_rng(plan.seed)
    epochs = chain.from_iterable(generator.permutation(records).tolist() for _ in count())
    order = islice(epochs, first * plan.batch_size, None)

    def step(gradients: GradientSource, total: torch.Tensor) -> None:
        total.zero_()
        for batch in gradients([[index] for index in islice(order, plan.batch_size)]):
            batch.add_to(total, total.new_full([len(batch)], 1 / plan.batch_size))
            del batch

    return step
