"""Length-sorted micro-batches, so that memory follows a token budget and not the batch size."""

from collections.abc import Iterable, Iterator, Sequence

import torch

from leakgauge.lm.encode import Example

# Some rotary embeddings rescale by the longest record in the batch, from 2,048 tokens up. That would
# let one record change another, so longer records go alone.
_LONGEST_SHARED = 2048


def token_budget(device: torch.device) -> int:
    return 4096 if device.type == "cuda" else 512


def micro_batches(examples: Sequence[Example], indices: Iterable[int], budget: int) -> Iterator[list[int]]:
    """Groups of `indices`, longest first, whose padded size is within the budget or one record."""
    order = sorted(indices, key=lambda index: -len(examples[index].ids))
    start = 0
    while start < len(order):
        longest = len(examples[order[start]].inputs)
        size = max(budget // longest, 1) if longest < _LONGEST_SHARED else 1
        yield order[start : start + size]
        start += size
