"""Batches whose shape a chunk chooses alone, so that no other record can change how its scores round.

A gauge needs that bit for bit. Among tied scores, a change in the last digit can move many units.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

from leakgauge.models.encode import Example

_WIDTHS = np.array([4, 8, 12, 16, 20, 24, 32, 40, 48, 64, 80, 96, 128, 192, 256, 384, 512, 768, 1024])
_LEAST_ROWS = 4  # with fewer, padding costs more than sharing a batch gains
Batch = list[Example]
Tables = Callable[[list[Batch]], list[NDArray[np.float32]]]  # a column for each scored token of each batch


def width_for(length: int) -> int:
    """0 if it is longer than any."""
    return int(_WIDTHS[place]) if (place := _WIDTHS.searchsorted(length)) < len(_WIDTHS) else 0


def in_fixed_shapes(chunks: Sequence[Example], budget: int, tables: Tables) -> list[NDArray[np.float32]]:
    """Each chunk's columns. A `budget` of 0 reads every chunk alone."""
    by_width = defaultdict(list)
    for index, chunk in enumerate(chunks):
        width = width_for(len(chunk.inputs))
        by_width[width if width * _LEAST_ROWS <= budget else 0].append(index)
    shared = [width for width in sorted(by_width) if width]
    # A kernel may round the last rows of its share otherwise, so one made-up chunk is tried in every row.
    trials = tables([[_made_up(width)] * (budget // width) for width in shared]) if shared else []
    for width, table in zip(shared, trials, strict=True):
        rows = table.reshape(len(table), -1, width)
        if not (rows == rows[:, :1]).all():
            by_width[0] += by_width.pop(width)
    groups = list(_groups(by_width, budget))
    batches = [_filled([chunks[index] for index in group], width, budget) for width, group in groups]
    columns = {}
    for (width, group), table in zip(groups, tables(batches), strict=True):
        for row, index in enumerate(group):
            scored = row * width + np.flatnonzero(chunks[index].scored[1:])
            columns[index] = table[:, scored] if width else table
    return [columns[index] for index in range(len(chunks))]


def _groups(by_width: dict[int, list[int]], budget: int) -> Iterator[tuple[int, list[int]]]:
    for width, indices in by_width.items():
        rows = budget // width if width else 1
        yield from ((width, indices[start : start + rows]) for start in range(0, len(indices), rows))


def _filled(chunks: Batch, width: int, budget: int) -> Batch:
    if not width:
        return chunks
    blank = _made_up(width)
    padded = [Example(np.append(chunk.ids, blank.ids[len(chunk.ids) :]), blank.scored) for chunk in chunks]
    return padded + [blank] * (budget // width - len(chunks))


def _made_up(width: int) -> Example:
    return Example(np.arange(width + 1, dtype=np.int32) * 7 % 97, np.arange(width + 1) > 0)
