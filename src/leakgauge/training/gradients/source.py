"""Per-unit gradients in micro-batches, on the path that the self-check chose."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from torch import Tensor

from leakgauge.models.batching import token_budget
from leakgauge.models.encode import Example
from leakgauge.models.products import training_products
from leakgauge.privacy.ghost import GhostGradients
from leakgauge.privacy.mechanism import Draws
from leakgauge.training.gradients.classifier import WIDTHS, in_rows, needs_rows
from leakgauge.training.gradients.exact import exact_gradients, summed
from leakgauge.training.gradients.fast import fast_gradients
from leakgauge.training.gradients.shapes import on_threads, packed
from leakgauge.training.gradients.units import Unit, length, split, unit_of
from leakgauge.training.recipe import SelfCheck
from leakgauge.training.weights import Trainable

Work = tuple[Sequence[Unit], int | None]  # a batch's units, and its shape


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
        self.trainable, self.check, self._private = trainable, check, private
        self.sizes = [len(records) for records in users]
        self.records = [record for records in users for record in records]
        self._budget = budget or token_budget(trainable.network.device)
        self.tokens, self._losses, self._units = 0, list[Tensor](), 0

    def __call__(self, draws: Draws) -> Iterator[GhostGradients]:
        return map(self.compute, self.batches(draws))

    def batches(self, draws: Draws) -> list[Work]:
        self.tokens += sum(len(self.records[index].ids) for draw in draws for index in draw)
        units, usual = (
            [unit_of([self.records[index] for index in draw]) for draw in draws],
            self._budget * 3 // 4,
        )
        if self.check.path == "exact":
            return [([unit], None) for unit in units]
        if needs_rows(self.trainable.network):
            batches = in_rows(
                units, self.check.row_counts if self._private else {w: [usual // w] for w in WIDTHS}
            )
        else:
            batches = packed(list(map(length, units)), self.check.batch_shapes if self._private else [usual])
        return [([units[i] for i in batch], shape if self._private else None) for batch, shape in batches]

    def parts(self, work: Work) -> list[Sequence[Unit]]:
        """What each pass of the model reads. A unit above the budget is alone in its batch."""
        parts = (
            [[chunk] for chunk in work[0][0]]
            if self.check.path == "exact"
            else split(work[0][0], self._budget)
        )
        return [work[0]] if len(parts) == 1 else [[part] for part in parts]

    def compute(self, work: Work, counted: bool = True) -> GhostGradients:
        parts, losses = self.parts(work), self._losses if counted else None
        self._units += len(work[0]) * counted
        if self.check.path == "exact":
            return summed(
                self.trainable, (exact_gradients(self.trainable, unit[0], losses) for (unit,) in parts)
            )
        bf16 = self.check.precision == "bf16"
        each = (fast_gradients(self.trainable, part, bf16, work[1], losses) for part in parts)
        return next(each) if len(parts) == 1 else summed(self.trainable, each)

    def mean_loss(self) -> float | None:
        """Of the units since the last call. It is exact, and so confidential."""
        mean = float(sum(self._losses)) / self._units if self._units else math.nan
        self._losses, self._units = [], 0
        return mean if math.isfinite(mean) else None

    @contextmanager
    def products(self) -> Iterator[None]:
        """As the self-check found them."""
        with on_threads(self.check.threads), training_products(self.trainable.network):
            yield
