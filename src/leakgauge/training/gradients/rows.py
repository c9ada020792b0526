"""A classifier's batches: each record in a padded row, whose width its own unit chooses."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence

import torch

from leakgauge.models.embed import padded
from leakgauge.privacy.ghost import Layout
from leakgauge.training.gradients.hooks import Trace, hooked, products_in
from leakgauge.training.gradients.units import Batch, Unit
from leakgauge.training.weights import Trainable

WIDTHS = (8, 12, 16, 24, 32, 48, 64, 96, 128)  # each divides a batch's tokens


def width_of(unit: Unit) -> int:
    """Wider than its text: a batch that happened to need no mask would take another kernel."""
    longest = max(len(chunk.inputs) for chunk in unit)
    return next((width for width in WIDTHS if width > longest), longest)


def in_rows(units: Sequence[Unit], row_counts: Mapping[int, Sequence[int]]) -> Iterator[Batch]:
    """`row_counts` holds the rows that a batch of each width may have, largest first."""
    by_width = defaultdict(list)
    for index, unit in enumerate(units):
        width = width_of(unit)
        if len(unit) <= max(row_counts.get(width, [0])) and max(len(c.inputs) for c in unit) < width:
            by_width[width].append(index)
        else:
            yield [index], None
    for width, waiting in by_width.items():
        (most, *_), least = row_counts[width], row_counts[width][-1]
        left = sum(len(units[index]) for index in waiting)
        while waiting:
            room = rows = least if left <= most - least and len(units[waiting[-1]]) <= least else most
            batch = []
            while waiting and len(units[waiting[-1]]) <= room:
                batch.append(waiting.pop())
                room -= len(units[batch[-1]])
            left -= rows - room
            yield batch, rows * width


def traced_rows(trainable: Trainable, batch: Sequence[Unit], bf16: bool, shape: int | None) -> Trace:
    network, chunks = trainable.network, [chunk for unit in batch for chunk in unit]
    width = width_of(chunks) if shape else max(2, *(len(chunk.inputs) for chunk in chunks))
    rows, device = shape // width if shape else len(chunks), network.device
    inputs = padded(network, [c.inputs.tolist() for c in chunks] + [[0]] * (rows - len(chunks)), width)
    tokens = Layout([len(unit) * width for unit in batch], device, shape)
    targets = torch.tensor([int(chunk.ids[-1]) for chunk in chunks], device=device)
    shares = torch.tensor([chunk.share for chunk in chunks], device=device)
    with hooked(network, tokens, trainable.recompute, Layout(list(map(len, batch)), device, rows)) as trace:
        with products_in(network, bf16):
            logits = network(**inputs).logits
        loss = (
            torch.nn.functional.cross_entropy(logits.float()[: len(chunks)], targets, reduction="none")
            @ shares
        )
        torch.autograd.grad([loss], [trace.anchor], allow_unused=True)
    trace.loss = loss.detach()
    return trace
