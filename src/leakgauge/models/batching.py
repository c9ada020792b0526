"""Length-sorted micro-batches, so that memory follows a token budget and not the batch size."""

from collections.abc import Iterator, Sequence

import torch

# Some rotary embeddings rescale by the longest record in the batch, from 2,048 tokens up. That would
# let one record change another, so longer records go alone.
LONGEST_SHARED = 2048


def token_budget(device: torch.device) -> int:
    return 4096 if device.type == "cuda" else 512


def training_budget(device: torch.device) -> int:
    """A GPU waits for the host between small batches, so it takes more wherever its memory allows."""
    return token_budget(device) if device.type == "cpu" else 16_384


def micro_batches(lengths: Sequence[int], budget: int) -> Iterator[list[int]]:
    """Groups of indices, longest first, whose padded size is within the budget or one item."""
    order = sorted(range(len(lengths)), key=lambda index: -lengths[index])
    start = 0
    while start < len(order):
        longest = lengths[order[start]]
        size = max(budget // longest, 1) if longest < LONGEST_SHARED else 1
        yield order[start : start + size]
        start += size
