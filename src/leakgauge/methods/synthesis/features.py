"""What a record adds to each statistic. It depends on that record, and on earlier noised answers, alone."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy import sparse

from leakgauge.privacy.queries import at_norm_one

Ints = NDArray[np.int64]
Floats = NDArray[np.float64]
Rows = Any  # a sparse array, with a row for each record or unit
# Takes a statistic's name and each unit's contribution, and returns the noised sum and its noise.
Ask = Callable[[str, Rows], tuple[Floats, float]]

# The last cell of a count of tokens. It weighs the records as they were scaled, so that counts become rates.
COUNTER = 0.2
LENGTH_EDGES = np.unique(np.geomspace(1, 8192, 36).round().astype(np.int64))


@dataclass(frozen=True)
class Corpus:
    """Records as the statistics read them. A condition is a label, or a value of a released column."""

    tokens: Sequence[NDArray[np.integer]]
    conditions: Ints  # [records, columns], numbered across the columns; -1 for a value that is not released
    owner: Ints  # each record's unit

    def by_unit(self, records: Rows) -> Rows:
        """Each record counts alike within its unit."""
        own = np.arange(len(self.owner))
        shape = self.owner.max(initial=-1) + 1, len(own)
        return sparse.csr_array((np.ones(len(own)), (self.owner, own)), shape) @ at_norm_one(records)


def counts_of(cells: Sequence[NDArray[np.integer]], width: int) -> Rows:
    """How often each row names each cell."""
    ends = np.cumsum([0, *map(len, cells)])
    columns = np.concatenate([np.zeros(0, np.int64), *cells])
    rows = sparse.csr_array((np.ones(len(columns)), columns, ends), (len(cells), width))
    rows.sum_duplicates()
    return rows


def token_sets(tokens: Sequence[NDArray[np.integer]], weights: Floats) -> Rows:
    """Each distinct token, at its weight."""
    return at_norm_one(counts_of(list(map(np.unique, tokens)), len(weights)) @ sparse.diags_array(weights))


def with_counter(rows: Rows) -> Rows:
    return sparse.hstack([rows, sparse.csr_array(np.full((rows.shape[0], 1), COUNTER))], "csr")


def by_condition(rows: Rows, conditions: Ints, count: int) -> Rows:
    """A copy of each row in the block of each of its conditions."""
    rows = sparse.coo_array(rows)
    blocks = conditions[rows.row]
    entry, column = np.nonzero(blocks >= 0)
    cells = blocks[entry, column] * rows.shape[1] + rows.col[entry]
    return sparse.csr_array(
        (rows.data[entry], (rows.row[entry], cells)), (len(conditions), count * rows.shape[1])
    )


def places(known: Ints, size: int) -> Ints:
    """Each token's place among the known ones. The others share the place after them."""
    found = np.full(size, len(known))
    found[known] = np.arange(len(known))
    return found


def token_pairs(tokens: Sequence[NDArray[np.integer]], known: Ints, size: int) -> Rows:
    """How often one token follows another. After the known tokens come any other, and a record's edge."""
    place, edge = places(known, size), len(known) + 1
    padded = (np.concatenate([[edge], place[own], [edge]]) for own in tokens)
    pairs = counts_of([own[:-1] * (edge + 1) + own[1:] for own in padded], (edge + 1) ** 2)
    return pairs @ sparse.diags_array(pair_weights(len(known)).ravel())


def pair_weights(known: int) -> Floats:
    """A pair with any other token is common, and would take most of a record's norm."""
    weights = np.append(np.ones(known), [0.3, 1])
    return np.outer(weights, weights)


def lengths(corpus: Corpus, labels: int) -> Rows:
    """A record's bin of length: among all records, and then among its label's."""
    bins = np.searchsorted(LENGTH_EDGES[1:], list(map(len, corpus.tokens)), "right")
    own = counts_of(list(bins[:, None]), len(LENGTH_EDGES))
    return sparse.hstack([own, by_condition(own, corpus.conditions[:, :1], labels)], "csr")
