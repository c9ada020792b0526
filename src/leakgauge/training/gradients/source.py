"""Per-unit gradients in micro-batches, on the path that the self-check chose."""

from collections.abc import Iterator, Mapping, Sequence
from functools import partial

from torch import Tensor

from leakgauge.models.batching import micro_batches, token_budget
from leakgauge.models.encode import Example
from leakgauge.models.products import training_products
from leakgauge.privacy.ghost import GhostGradients
from leakgauge.training.gradients.exact import exact_gradients, summed
from leakgauge.training.gradients.fast import fast_gradients
from leakgauge.training.gradients.units import Unit, length, split, unit_of
from leakgauge.training.recipe import SelfCheck
from leakgauge.training.weights import Trainable


class Gradients:
    def __init__(
        self,
        trainable: Trainable,
        users: Sequence[Sequence[Example]],
        check: SelfCheck,
        budget: int | None = None,
    ) -> None:
        """`users` holds each privacy unit's records."""
        self.trainable, self.new_gradient = trainable, trainable.new_gradient
        self.spans: Mapping[Tensor, slice] = trainable.spans
        self.products = partial(training_products, trainable.network)
        self.sizes = [len(records) for records in users]
        self.check = check
        self._records = [record for records in users for record in records]
        self._budget = budget or token_budget(trainable.network.device)

    def __call__(self, draws: Sequence[Sequence[int]]) -> Iterator[GhostGradients]:
        units = [unit_of([self._records[index] for index in draw]) for draw in draws]
        if self.check.path == "exact":
            return (summed(self.trainable, (exact_gradients(self.trainable, c) for c in u)) for u in units)
        batches = micro_batches([length(unit) for unit in units], self._budget)
        return (self._fast([units[index] for index in batch]) for batch in batches)

    def tokens(self, draw: Sequence[int]) -> int:
        return sum(len(self._records[index].ids) for index in draw)

    def _fast(self, batch: Sequence[Unit]) -> GhostGradients:
        compute = partial(fast_gradients, self.trainable, bf16=self.check.precision == "bf16")
        parts = split(batch[0], self._budget)  # a unit above the budget is alone in its batch
        return compute(batch) if len(parts) == 1 else summed(self.trainable, (compute([p]) for p in parts))
