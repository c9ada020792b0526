"""Batches of a fixed number of tokens, so that no record can change how another's gradient rounds."""

from bisect import bisect_right
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

import numpy as np
import torch

from leakgauge.models.batching import LONGEST_SHARED
from leakgauge.models.embed import widest_shared
from leakgauge.models.encode import Example
from leakgauge.models.products import training_products
from leakgauge.models.tasks import CLASSIFY, has_experts, labelled_example, task_of
from leakgauge.training.gradients.classifier import WIDTHS, needs_rows
from leakgauge.training.gradients.fast import traced
from leakgauge.training.gradients.units import Batch, Unit, length, unit_of
from leakgauge.training.recipe import SelfCheck
from leakgauge.training.weights import Trainable

_SMALL_SHAPE = 3  # times fewer tokens, for what is left of a step
_PADDED_TOKENS = 8192  # norms pad each unit to the longest, so a long one takes few short ones along


def longest_shared(shape: int) -> int:
    """A longer unit fills a batch well enough alone, in a shape that is its own."""
    return min(shape // 2, LONGEST_SHARED - 1)


def packed(lengths: Sequence[int], shapes: Sequence[int]) -> Iterator[Batch]:
    """Each batch takes the longest units that still fit."""
    order = sorted(range(len(lengths)), key=lengths.__getitem__)
    while order and not (shapes and lengths[order[-1]] <= longest_shared(shapes[0])):
        yield [order.pop()], None
    left = sum(lengths[index] for index in order)
    while order:
        small = lengths[order[-1]] <= shapes[-1] and left <= shapes[0] - shapes[-1]
        room = shape = shapes[-1] if small else shapes[0]
        batch: list[int] = []
        most = max(2 * shape, _PADDED_TOKENS) // max(lengths[order[-1]], 1)
        while len(batch) < most and (fitting := bisect_right(order, room, key=lengths.__getitem__)):
            batch.append(order.pop(fitting - 1))
            room -= lengths[batch[-1]]
        left -= shape - room
        yield batch, shape


@contextmanager
def on_threads(count: int | None) -> Iterator[None]:
    usual = torch.get_num_threads()
    if count:
        torch.set_num_threads(count)
    try:
        yield
    finally:
        if count:
            torch.set_num_threads(usual)


def with_shapes(
    trainable: Trainable, check: SelfCheck, probe: Example, budget: int, window: int
) -> SelfCheck:
    """Tries copies of public text in every place of a batch, and then in other company."""
    if has_experts(trainable.network):
        return replace(
            check, note="experts compute on the tokens of a whole batch, so each record goes alone"
        )
    # A thread rounds the last few numbers of its share otherwise, unless the shares are whole vectors.
    usual, even = torch.get_num_threads(), 1 << torch.get_num_threads().bit_length() - 1
    for threads in (None, even) if even < usual and trainable.network.device.type == "cpu" else (None,):
        with on_threads(threads), training_products(trainable.network):
            if needs_rows(trainable.network):
                if counts := _steady_rows(trainable, check.precision == "bf16", probe, budget):
                    return replace(check, row_counts=counts, threads=threads)
            elif shapes := _steady_shapes(trainable, check.precision == "bf16", probe, budget, window):
                return replace(check, batch_shapes=shapes, threads=threads)
    return replace(check, note="records round differently by their place in a batch, so each goes alone")


def _steady_shapes(
    trainable: Trainable, bf16: bool, probe: Example, budget: int, window: int
) -> tuple[int, ...]:
    def unit(tokens: int, shift: int = 0) -> Unit:
        ids = np.resize(np.roll(probe.ids, shift), max(min(tokens, window - 1), 1) + 1)
        if task_of(trainable.network) is CLASSIFY:
            return unit_of([labelled_example(ids[:-1].tolist(), 0)])
        return unit_of([Example(ids, np.arange(len(ids)) > 0)])

    def rows(batch: Sequence[Unit], shape: int) -> tuple[torch.Tensor, ...]:
        return tuple(traced(trainable, batch, bf16, shape).last_gradient.split(list(map(length, batch))))

    small = max(budget // _SMALL_SHAPE, 4)
    long, short = unit(min(small // 2 + 3, small - 2, 99)), unit(min(small // 4, 7))
    copies = [short, long] * (budget // (length(long) + length(short)))
    copies += [short] * ((budget - sum(map(length, copies))) // length(short))
    if not copies:
        return ()
    first = rows(copies, budget)
    if not all(torch.equal(own, first[each is long]) for each, own in zip(copies, first, strict=True)):
        return ()
    for shapes in ((budget, small), (budget,)) if small < budget else ((budget,),):
        if all(map(torch.equal, rows([unit(1, 2), long, short], shapes[-1])[:0:-1], first)):
            return shapes
    return ()


def _steady_rows(trainable: Trainable, bf16: bool, probe: Example, budget: int) -> dict[int, tuple[int, ...]]:
    def unit(tokens: int, label: int) -> Unit:
        return unit_of([labelled_example(np.resize(probe.inputs, tokens).tolist(), label)])

    def rows(batch: Sequence[Unit], shape: int) -> torch.Tensor:
        gradient = traced(trainable, batch, bf16, shape).last_gradient
        return gradient.reshape(len(batch), -1)

    counts: dict[int, tuple[int, ...]] = {}
    for width in (each for each in WIDTHS if each <= min(widest_shared(trainable.network), budget // 2)):
        own, most = unit(width - 1, 0), budget // width
        first = rows([own] * most, most * width)
        if (first == first[0]).all():
            few = most // _SMALL_SHAPE
            alike = few > 1 and torch.equal(rows([unit(width - 2, 1), own], few * width)[1], first[0])
            counts[width] = (most, few) if alike else (most,)
    return counts
