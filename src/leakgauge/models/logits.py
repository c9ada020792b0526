"""Passes over logits, in either memory layout, a block of the vocabulary at a time."""

import torch
from torch import Tensor

_CACHED_COLUMNS = 512
_GPU_CELLS = 1 << 26  # bounds what a pass holds beside the logits


def block_width(logits: Tensor) -> int:
    return min(_CACHED_COLUMNS if logits.is_cpu else _GPU_CELLS // len(logits), logits.shape[1])


def exponentiate_(logits: Tensor) -> Tensor:
    """Turns logits into odds against each row's likeliest token. Returns their sums, [rows, blocks]."""
    top = logits.amax(1, keepdim=True)
    return torch.stack([block.sub_(top).exp_().sum(1) for block in logits.split(block_width(logits), 1)], 1)


def softmax_(logits: Tensor) -> Tensor:
    if logits.is_contiguous():  # PyTorch's would copy any other
        return torch.softmax(logits, -1, out=logits)
    return logits.div_(exponentiate_(logits).sum(1, keepdim=True))
