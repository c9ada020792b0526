"""What is clipped together: a record's chunks or, under ULS, those of a user's drawn records."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from leakgauge.models.encode import Example


@dataclass(frozen=True)
class Chunk(Example):
    share: float = 1.0  # of each scored token in the unit's loss


Unit = Sequence[Chunk]
Batch = tuple[list[int], int | None]  # units, and the tokens that they are filled up to


def unit_of(records: Sequence[Example]) -> Unit:
    """The loss is the mean over records of each one's token mean, however many chunks it has."""
    return [
        Chunk(chunk.ids, chunk.scored, share=1 / (len(records) * len(record.targets)))
        for record in records
        for chunk in record.chunks
    ]


def length(unit: Unit) -> int:
    return sum(len(chunk.inputs) for chunk in unit)


def split(unit: Unit, budget: int) -> list[Unit]:
    """Parts of like size, each within the budget but for its last chunk."""
    total, filled = length(unit), 0
    parts: list[list[Chunk]] = [[] for _ in range(math.ceil(total / budget))]
    for chunk in unit:
        parts[filled * len(parts) // total].append(chunk)
        filled += len(chunk.inputs)
    return [part for part in parts if part]
