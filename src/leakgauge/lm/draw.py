"""The next token from its logits, at an exact temperature and top-p, with no sort."""

from dataclasses import dataclass

import torch
from torch import Tensor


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
    rows = max((1 << 20 if logits.is_cpu else 1 << 26) // logits.shape[1], 1)  # on a CPU, what stays in cache
    return torch.cat([_nucleus(block, decoding.top_p, generator) for block in logits.split(rows)])


def _nucleus(logits: Tensor, top_p: float, generator: torch.Generator) -> Tensor:
    """A token is in the nucleus if the likelier ones hold less than `top_p`. So draw from all, and test.

    A miss rules out every token that is no likelier, which keeps the rest in proportion and ends the loop.
    """
    chances = torch.softmax(logits, -1, out=logits)
    tokens = torch.empty(len(chances), dtype=torch.long, device=chances.device)
    rows = torch.arange(len(chances), device=chances.device)
    while len(rows):
        running = chances.cumsum(1, dtype=torch.float64)
        coins = torch.rand(len(rows), 1, dtype=torch.float64, device=chances.device, generator=generator)
        drawn = torch.searchsorted(running, coins * running[:, -1:], right=True)
        tokens[rows] = drawn.clamp_(max=chances.shape[1] - 1)[:, 0]  # the clamp is for a row of NaNs
        if top_p >= 1:
            break
        missed = chances.mul_(chances > chances.gather(1, drawn)).sum(1) >= top_p
        rows, chances = rows[missed], chances[missed]
    return tokens
