"""The next token from its logits, at an exact temperature and top-p, with no sort."""

from dataclasses import dataclass

import torch
from torch import Tensor

from leakgauge.models.logits import block_width, exponentiate_


@dataclass(frozen=True)
class Decoding:
    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int | None = None


def draw(logits: Tensor, decoding: Decoding, generator: torch.Generator) -> Tensor:
    """One token for each row of `logits`, which are overwritten."""
    if decoding.temperature != 1:
        logits /= decoding.temperature
    if decoding.top_k:
        best, tokens = logits.topk(min(decoding.top_k, logits.shape[1]))
        return tokens.gather(1, _nucleus(best, decoding.top_p, generator)[:, None])[:, 0]
    return _nucleus(logits, decoding.top_p, generator)


def _nucleus(logits: Tensor, top_p: float, generator: torch.Generator) -> Tensor:
    """A token is in the nucleus if the likelier ones hold less than `top_p`. So draw from all, and test.

    A miss rules out every token that is no likelier, which keeps the rest in proportion and ends the loop.
    """
    width, size, masses = block_width(logits), logits.shape[1], exponentiate_(logits)
    odds, limits = logits, top_p * masses.sum(1)
    rows = torch.arange(len(odds), device=odds.device)
    tokens = torch.empty_like(rows)
    while len(rows):
        # A block, then a token in it: a running sum over the whole vocabulary is slow.
        columns = _pick(masses, generator) * width + torch.arange(width, device=odds.device)
        inside = columns < size
        drawn = columns.gather(1, _pick(odds.gather(1, columns.clamp_(max=size - 1)) * inside, generator))
        tokens[rows] = drawn[:, 0]
        if top_p >= 1:
            break
        own = odds.gather(1, drawn)
        likelier = (b.mul_(torch.gt(b, own, out=torch.empty_like(b))) for b in odds.split(width, 1))
        masses = torch.stack([block.sum(1) for block in likelier], 1)
        missed = masses.sum(1) >= limits
        rows, odds, masses, limits = (x[missed] for x in (rows, odds, masses, limits))
    return tokens


def _pick(odds: Tensor, generator: torch.Generator) -> Tensor:
    """[rows, 1]: a column of each row, in proportion."""
    running = odds.cumsum(1, dtype=torch.float64)
    coins = torch.rand(len(odds), 1, dtype=torch.float64, device=odds.device, generator=generator)
    drawn = torch.searchsorted(running, coins * running[:, -1:], right=True)
    return drawn.clamp_(max=odds.shape[1] - 1)  # for a row of NaNs
