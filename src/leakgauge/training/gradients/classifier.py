"""A classifier's passes: records end to end or, for any architecture, in rows whose width they choose."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence

import numpy as np
import torch

from leakgauge.models.embed import padded
from leakgauge.models.pooling import has_pooling_block, pooled
from leakgauge.models.products import running
from leakgauge.models.tasks import CLASSIFY, blocks_of, task_of
from leakgauge.models.types import Model
from leakgauge.privacy.ghost import Layout
from leakgauge.training.gradients.hooks import Trace, hooked, products_in
from leakgauge.training.gradients.packing import chunk_means, packed_attention, packed_inputs
from leakgauge.training.gradients.units import Batch, Chunk, Unit, length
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


def needs_rows(network: Model) -> bool:
    """A classifier's head reads each row's first token. One that pools by our block can do without rows."""
    return task_of(network) is CLASSIFY and not has_pooling_block(network.config)


def traced_rows(trainable: Trainable, batch: Sequence[Unit], bf16: bool, shape: int | None) -> Trace:
    network, chunks = trainable.network, [chunk for unit in batch for chunk in unit]
    width = width_of(chunks) if shape else max(2, *(len(chunk.inputs) for chunk in chunks))
    rows, device = shape // width if shape else len(chunks), network.device
    inputs = padded(network, [c.inputs.tolist() for c in chunks] + [[0]] * (rows - len(chunks)), width)
    tokens = Layout([len(unit) * width for unit in batch], device, shape)
    with hooked(network, tokens, trainable.recompute, Layout(list(map(len, batch)), device, rows)) as trace:
        with products_in(network, bf16):
            logits = network(**inputs).logits
        _backward(trace, logits[: len(chunks)], chunks)
    return trace


def traced_end_to_end(trainable: Trainable, batch: Sequence[Unit], bf16: bool, shape: int | None) -> Trace:
    """Every token is a row for the head, so its shape is fixed too. Only each record's first has a loss."""
    network, chunks = trainable.network, [chunk for unit in batch for chunk in unit]
    layout, block = Layout(list(map(length, batch)), network.device, shape), blocks_of(network)[-1]
    inputs = packed_inputs(
        network, [c.inputs for c in chunks], shape - len(layout.unit) if shape else 0, False
    )
    if (pad := getattr(network.base_model.embeddings, "padding_idx", None)) is not None:  # as RoBERTa counts
        counts = np.concatenate([np.cumsum(c.inputs != pad) * (c.inputs != pad) + pad for c in chunks])
        inputs["position_ids"][0, : len(counts)] = torch.from_numpy(counts)
    inputs["token_type_ids"] = torch.zeros_like(inputs["input_ids"])

    def pool(states: torch.Tensor, *_: object, **__: object) -> torch.Tensor:
        return pooled(block, states[0], chunk_means(states[0].float(), inputs["packing"]))[:, None]

    with (
        packed_attention(network),
        running(block, pool),
        hooked(network, layout, trainable.recompute) as trace,
    ):
        with products_in(network, bf16):
            logits = network(**inputs).logits
        _backward(trace, logits[np.cumsum([0, *(len(chunk.inputs) for chunk in chunks[:-1])])], chunks)
    return trace


def _backward(trace: Trace, logits: torch.Tensor, chunks: Sequence[Chunk]) -> None:
    targets = torch.tensor([int(chunk.ids[-1]) for chunk in chunks], device=logits.device)
    shares = torch.tensor([chunk.share for chunk in chunks], device=logits.device)
    loss = torch.nn.functional.cross_entropy(logits.float(), targets, reduction="none") @ shares
    torch.autograd.grad([loss], [trace.anchor], allow_unused=True)
    trace.loss = loss.detach()
