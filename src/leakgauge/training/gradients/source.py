"""Per-unit gradients in micro-batches, on the path that the self-check chose."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial

from torch import Tensor

from leakgauge.models.batching import token_budget
from leakgauge.models.encode import Example
from leakgauge.models.products import training_products
from leakgauge.privacy.ghost import GhostGradients
from leakgauge.privacy.mechanism import Draws
from leakgauge.training.gradients.exact import exact_gradients, summed
from leakgauge.training.gradients.fast import fast_gradients
from leakgauge.training.gradients.shapes import on_threads, packed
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
        private: bool = True,
    ) -> None:
        """`users` holds each privacy unit's records. Without privacy, a batch may have any shape."""
        self.trainable, self.new_gradient = trainable, trainable.new_gradient
        self.spans: Mapping[Tensor, slice] = trainable.spans
        self.sizes = [len(records) for records in users]
        self.check, self._private = check, private
        self._records = [record for records in users for record in records]
        self._budget = budget or token_budget(trainable.network.device)

    def __call__(self, draws: Draws) -> Iterator[GhostGradients]:
        units = [unit_of([self._records[index] for index in draw]) for draw in draws]
        if self.check.path == "exact":
            return (summed(self.trainable, (exact_gradients(self.trainable, c) for c in u)) for u in units)
        batches = packed(
            list(map(length, units)), self.check.batch_shapes if self._private else [self._budget * 3 // 4]
        )
        return (
            self._fast([units[i] for i in batch], shape if self._private else None)
            for batch, shape in batches
        )

    @contextmanager
    def products(self) -> Iterator[None]:
        """As the self-check found them."""
        with on_threads(self.check.threads), training_products(self.trainable.network):
            yield

    def tokens(self, draw: Sequence[int]) -> int:
        return sum(len(self._records[index].ids) for index in draw)

    def _fast(self, batch: Sequence[Unit], shape: int | None) -> GhostGradients:
        compute = partial(fast_gradients, self.trainable, bf16=self.check.precision == "bf16", shape=shape)
        parts = split(batch[0], self._budget)  # a unit above the budget is alone in its batch
        return compute(batch) if len(parts) == 1 else summed(self.trainable, (compute([p]) for p in parts))
