"""Rows of codes with the real rows' marginals, by AIM (McKenna et al. 2022) in a fixed number of rounds.

The noise is ours. The library mbi only fits a graphical model to the noised counts, and samples from it.
"""

import math
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache, lru_cache
from itertools import combinations
from typing import Any

import numpy as np

from leakgauge.errors import LeakgaugeError
from leakgauge.methods.synthesis.features import Ask, Floats, Ints, counts_of
from leakgauge.privacy.queries import blurred, noised_scores

ROUNDS = 2  # each chooses as many pairs as there are columns
_MOST_MEGABYTES = 2


@dataclass(frozen=True)
class Marginal:
    columns: tuple[int, ...]
    counts: tuple[float, ...]
    noise: float

    def blurred(self, factor: float) -> "Marginal":
        """With so many times the noise, if it is of a pair: a single column's few cells tell little."""
        if len(self.columns) < 2:
            return self
        counts = blurred(np.array(self.counts), self.noise * math.sqrt(factor**2 - 1))
        return Marginal(self.columns, tuple(counts.tolist()), self.noise * factor)


@cache
def library() -> Any:
    try:
        with warnings.catch_warnings(action="ignore"):  # about settings that matter for far larger models
            import jax
            import mbi
    except ImportError as error:
        raise LeakgaugeError('--columns needs the extra "tables": pip install "leakgauge[tables]"') from error
    jax.config.update("jax_platforms", "cpu")
    return mbi


def cells_of(codes: Ints, sizes: Sequence[int], columns: Sequence[int]) -> Ints:
    return np.asarray(np.ravel_multi_index(tuple(codes[:, columns].T), [sizes[column] for column in columns]))


def read_marginals(codes: Ints, sizes: Sequence[int], ask: Ask, choice_noise: float) -> list[Marginal]:
    """`codes` has a row for each unit. Every round is charged, even if it finds nothing left to measure."""

    def measure(name: str, cliques: Sequence[tuple[int, ...]]) -> list[Marginal]:
        starts = np.cumsum([0, *(math.prod(sizes[column] for column in clique) for clique in cliques)])
        cells = np.stack([cells_of(codes, sizes, clique) for clique in cliques], 1) + starts[:-1]
        counts, noise = ask(name, counts_of(list(cells), starts[-1]))
        scale = math.sqrt(len(cliques))  # which brought each unit's ones to norm 1
        parts = zip(cliques, np.split(scale * counts, starts[1:-1]), strict=True)
        return [Marginal(clique, tuple(part.tolist()), scale * noise) for clique, part in parts]

    found = measure("columns", [(column,) for column in range(len(sizes))])
    pairs = list(combinations([column for column, size in enumerate(sizes) if size > 1], 2))
    for number in range(1, ROUNDS + 1) if pairs else ():
        expected = _expected(found, sizes, pairs)
        errors = noised_scores(pair_errors(codes, sizes, pairs, expected), choice_noise)
        # A large marginal's own noise would be more than the error that measuring it removes.
        gains = errors - 0.8 * found[-1].noise * np.array(list(map(len, expected)))
        chosen: list[tuple[int, ...]] = []
        for pair in (pairs[index] for index in np.argsort(-gains)):
            cliques = [*(marginal.columns for marginal in found), *chosen, pair]
            if len(chosen) < len(sizes) and _megabytes(sizes, cliques) <= _MOST_MEGABYTES:
                chosen.append(pair)
        found += measure(f"pairs of columns {number}", chosen) if chosen else []
    return found


def pair_errors(
    codes: Ints, sizes: Sequence[int], pairs: Sequence[tuple[int, int]], expected: Sequence[Floats]
) -> Floats:
    """A unit moves each by at most 1."""
    counts = (
        np.bincount(cells_of(codes, sizes, pair), minlength=len(own)) - own
        for pair, own in zip(pairs, expected, strict=True)
    )
    return np.array([np.abs(each).sum() for each in counts])


def sample_rows(marginals: Sequence[Marginal], sizes: Sequence[int], count: int, seed: int) -> Ints:
    state = np.random.get_state()  # the library draws from this one
    try:
        np.random.seed(seed % 2**32)
        columns = _fitted(tuple(marginals), tuple(sizes)).synthetic_data(count).to_dict()
    finally:
        np.random.set_state(state)
    return np.stack([columns[column] for column in range(len(sizes))], 1).astype(np.int64)


def _expected(
    marginals: Sequence[Marginal], sizes: Sequence[int], pairs: Sequence[tuple[int, int]]
) -> list[Floats]:
    """From a large sample, since the library would compile a program for each pair."""
    total, size = max(float(_fitted(tuple(marginals), tuple(sizes)).total), 1), 200_000
    rows = sample_rows(marginals, sizes, size, 0)
    return [
        np.bincount(cells_of(rows, sizes, (a, b)), minlength=sizes[a] * sizes[b]) * total / size
        for a, b in pairs
    ]


def _megabytes(sizes: Sequence[int], cliques: Sequence[tuple[int, ...]]) -> float:
    return float(library().junction_tree.hypothetical_model_size(_domain(sizes), cliques))


def _domain(sizes: Sequence[int]) -> Any:
    return library().Domain(tuple(range(len(sizes))), tuple(sizes))


@lru_cache(maxsize=1)
def _fitted(marginals: tuple[Marginal, ...], sizes: tuple[int, ...]) -> Any:
    mbi = library()
    measured = [mbi.LinearMeasurement(np.array(m.counts), m.columns, max(m.noise, 0.1)) for m in marginals]
    return mbi.estimation.MirrorDescent().estimate(_domain(sizes), measured, iters=1000)
