"""The optimizer loop, shared by private and ordinary training."""

import time
from collections.abc import Callable, Iterator, Sequence
from itertools import chain, count, islice

import numpy as np
import torch

from leakgauge import progress
from leakgauge.lm.batching import micro_batches, token_budget
from leakgauge.lm.encode import Example
from leakgauge.privacy.ghost import GhostGradients
from leakgauge.privacy.mechanism import GradientSource, Mechanism
from leakgauge.privacy.plan import Plan
from leakgauge.training.exact import exact_gradients
from leakgauge.training.fast import fast_gradients
from leakgauge.training.recipe import Ordinary, SelfCheck
from leakgauge.training.weights import Trainable

_Step = Callable[[GradientSource, torch.Tensor], None]


class Gradients:
    """Per-record gradients in micro-batches, on the path that the self-check chose."""

    def __init__(
        self, trainable: Trainable, examples: Sequence[Example], check: SelfCheck, budget: int | None = None
    ) -> None:
        self.trainable = trainable
        self.examples = examples
        self.tokens = 0
        self.check = check
        self._budget = budget or token_budget(trainable.network.device)

    def __call__(self, indices: Sequence[int]) -> Iterator[GhostGradients]:
        self.tokens += sum(len(self.examples[index].ids) for index in indices)
        if self.check.path == "exact":
            return (exact_gradients(self.trainable, self.examples[index]) for index in indices)
        return (
            fast_gradients(self.trainable, [self.examples[i] for i in batch], self.check.precision == "bf16")
            for batch in micro_batches(self.examples, indices, self._budget)
        )


def fit(gradients: Gradients, plan: Plan | Ordinary, learning_rate: float, description: str) -> float:
    """Train in place, with Adam and a rate that falls linearly to zero. Returns tokens per second."""
    trainable, units = gradients.trainable, len(gradients.examples)
    total = trainable.attach_gradient()
    if isinstance(plan, Plan):
        step: _Step = Mechanism(plan, units, gradients.check.cell_size).step
    else:
        step = _ordinary_step(plan, units)
    optimizer = torch.optim.Adam(list(trainable.spans), learning_rate, fused=True)
    started = time.perf_counter()
    with progress.bar(description, plan.steps, "step") as bar:
        for done in range(plan.steps):
            step(gradients, total)
            optimizer.param_groups[0]["lr"] = learning_rate * (1 - done / plan.steps)
            optimizer.step()
            bar.update()
    if total.is_cuda:
        torch.cuda.synchronize()
    seconds = time.perf_counter() - started
    optimizer.zero_grad()
    return gradients.tokens / seconds


def _ordinary_step(plan: Ordinary, units: int) -> _Step:
    generator = np.random.default_rng(plan.seed)
    order = chain.from_iterable(generator.permutation(units).tolist() for _ in count())

    def step(gradients: GradientSource, total: torch.Tensor) -> None:
        total.zero_()
        for batch in gradients(list(islice(order, plan.batch_size))):
            batch.add_to(total, total.new_full([len(batch)], 1 / plan.batch_size))
            del batch

    return step
