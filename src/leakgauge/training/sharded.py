"""One rank's part of a training. A unit is clipped by its whole gradient on one rank, before any sum."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np
from torch import Tensor

from leakgauge.distributed import ranks
from leakgauge.distributed.sharding import Shards
from leakgauge.models.tasks import blocks_of
from leakgauge.privacy.ghost import GhostGradients
from leakgauge.privacy.mechanism import Draws
from leakgauge.training.gradients.source import Gradients, Work
from leakgauge.training.gradients.units import Chunk
from leakgauge.training.weights import spans_of

_IDLE: Work = [[Chunk(np.zeros(2, np.int32), np.array([False, True]))]], None


class ShardedGradients:
    """A source of gradients for a sum that holds only this rank's shards."""

    def __init__(self, gradients: Gradients) -> None:
        network = gradients.trainable.network
        self.shards, self._gradients = Shards(network, blocks_of(network)), gradients
        gradients.trainable = replace(gradients.trainable, spans=spans_of(self.shards.gathered))
        self._spans = list(
            zip(gradients.trainable.spans.values(), spans_of(self.shards.own).values(), strict=True)
        )

    def __call__(self, draws: Draws) -> Iterator["_Batch"]:
        """Only rank 0's coins count. Every rank makes as many passes, since each pass gathers weights."""
        gradients = self._gradients
        batches = gradients.batches(ranks.from_leader(draws))
        for start in range(0, len(batches), ranks.size):
            passes = [len(gradients.parts(work)) for work in batches[start : start + ranks.size]]
            busy = ranks.rank < len(passes)
            for _ in range(max(passes) - (passes[ranks.rank] if busy else 1)):
                gradients.compute(_IDLE, counted=False)
            yield _Batch(self, gradients.compute(batches[start + ranks.rank] if busy else _IDLE, busy), busy)

    def add_to(self, total: Tensor, batch: GhostGradients, weights: Tensor) -> None:
        """A weight at a time, so that no rank holds a whole sum."""
        for index, (span, own) in enumerate(self._spans):
            flat = total.new_zeros(span.stop - span.start)
            batch.within(span).add_to(flat, weights)
            total[own] += self.shards.summed(index, flat).flatten()


@dataclass(frozen=True)
class _Batch:
    source: ShardedGradients
    gradients: GhostGradients
    counts: bool

    @property
    def margin(self) -> float:
        return self.gradients.margin

    def __len__(self) -> int:
        return len(self.gradients)

    def norms(self) -> Tensor:
        return self.gradients.norms()

    def add_to(self, total: Tensor, weights: Tensor) -> None:
        self.source.add_to(total, self.gradients, weights * self.counts)
