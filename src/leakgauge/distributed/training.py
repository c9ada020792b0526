"""A step's sum, shared among the ranks. Only rank 0 samples, adds noise and updates the weights."""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from functools import partial
from typing import Protocol, Self

from torch import Tensor

from leakgauge.distributed import ranks
from leakgauge.privacy.mechanism import Add, Draws, GradientSource, UnitGradients


class Replica(Protocol):
    """What each rank holds: a model, and the records."""

    spans: Mapping[Tensor, slice]  # each trainable weight's place in the flat gradient

    def __call__(self, draws: Sequence[Sequence[int]]) -> Iterable[UnitGradients]: ...
    def tokens(self, draw: Sequence[int]) -> int: ...
    def new_gradient(self) -> Tensor: ...
    def products(self) -> AbstractContextManager[object]: ...


class SharedSum:
    def __init__(self, gradients: Replica) -> None:
        self._gradients = gradients
        self.tokens = 0

    def __enter__(self) -> Self:
        if ranks.size > 1:
            ranks.order(partial(_follow, self._gradients))
        return self

    def __exit__(self, failure: object, *_: object) -> None:
        if ranks.size > 1 and not failure:
            ranks.order(None)

    def __call__(self, add: Add, gradients: GradientSource, draws: Draws, total: Tensor) -> None:
        self.tokens += sum(self._gradients.tokens(draw) for draw in draws)
        with self._gradients.products():
            if ranks.size == 1:
                add(gradients, draws, total)
            else:
                ranks.order(partial(_add_share, add, draws))
                _add_share(add, draws, self._gradients, total)


def _follow(gradients: Replica) -> None:
    with gradients.products():
        ranks.serve(gradients, gradients.new_gradient())


def _add_share(add: Add, draws: Draws, gradients: Replica, total: Tensor) -> None:
    # The sum's memory first carries the weights from rank 0.
    places = [(weight.data, total[span].view_as(weight)) for weight, span in gradients.spans.items()]
    for weight, place in () if ranks.rank else places:
        place.copy_(weight)
    ranks.broadcast(total)
    for weight, place in places if ranks.rank else ():
        weight.copy_(place)
    # What is clipped together stays on one rank.
    own = slice(ranks.rank, None, ranks.size)
    add(gradients, sorted(draws, key=gradients.tokens)[own], total)
    ranks.add_up(total)
