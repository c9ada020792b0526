"""Per-token statistics of one model on some records: all that an attack may use."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray
from safetensors.numpy import load_file, save_file


@dataclass(frozen=True)
class TokenStats:
    """Scored tokens of all records, end to end; `counts` gives each record's share."""

    counts: NDArray[np.int64]
    log_prob: NDArray[np.float32]
    top1: NDArray[np.bool_]  # the token was the model's first choice
    mean: NDArray[np.float32]  # of log p(v), with v drawn from the model
    std: NDArray[np.float32]

    @cached_property
    def record(self) -> NDArray[np.int64]:
        return np.repeat(np.arange(len(self.counts)), self.counts)

    @cached_property
    def position(self) -> NDArray[np.int64]:
        starts: NDArray[np.int64] = self.counts.cumsum() - self.counts
        return np.arange(len(self.record)) - starts[self.record]

    @property
    def loss(self) -> NDArray[np.float64]:
        return -self.sum(self.log_prob) / self.counts

    def sum(self, values: NDArray[np.floating] | NDArray[np.bool_]) -> NDArray[np.float64]:
        """A per-token quantity, added up within each record."""
        return np.bincount(self.record, values, len(self.counts)).astype(np.float64)


@dataclass(frozen=True)
class Passes:
    """A tuned model and its base model on the same tokens."""

    target: TokenStats
    base: TokenStats
    divergence: NDArray[np.float32]  # KL(base ‖ target) at each token

    @classmethod
    def alone(cls, stats: TokenStats) -> Self:
        """A model that is its own base."""
        return cls(stats, stats, np.zeros_like(stats.log_prob))

    @property
    def shift(self) -> NDArray[np.float32]:
        """How much tuning raised each token's log-probability."""
        return self.target.log_prob - self.base.log_prob

    def save(self, path: Path) -> None:
        sides = {f"{side}.{name}": getattr(getattr(self, side), name) for side in _SIDES for name in _FIELDS}
        save_file(sides | {"divergence": self.divergence}, path)


_SIDES, _FIELDS = ("target", "base"), tuple(TokenStats.__dataclass_fields__)


def load_passes(path: Path) -> Passes:
    stored: dict[str, Any] = load_file(path)
    target, base = (TokenStats(*(stored[f"{side}.{name}"] for name in _FIELDS)) for side in _SIDES)
    return Passes(target, base, stored["divergence"])
