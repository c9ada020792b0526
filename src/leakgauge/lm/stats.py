"""Per-token statistics of one model on some records: all that an attack may use."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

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

    @property
    def position(self) -> NDArray[np.int64]:
        starts: NDArray[np.int64] = self.counts.cumsum() - self.counts
        return np.arange(len(self.record)) - starts[self.record]

    @property
    def loss(self) -> NDArray[np.float64]:
        return -self.sum(self.log_prob) / self.counts

    def sum(self, values: NDArray[np.floating] | NDArray[np.bool_]) -> NDArray[np.float64]:
        """A per-token quantity, added up within each record."""
        return np.bincount(self.record, values, len(self.counts)).astype(np.float64)

    def save(self, path: Path) -> None:
        save_file({name: getattr(self, name) for name in self.__dataclass_fields__}, path)


def load_stats(path: Path) -> TokenStats:
    return TokenStats(**load_file(path))
