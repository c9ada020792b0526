"""Each query's similarities to its nearest texts in a corpus, largest first."""

import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy import sparse

from leakgauge.auditing.text.ngrams import Corpus

NEIGHBOURS = 25  # the paper's k
Nearest = NDArray[np.float32]
_QUERIES, _TEXTS = 64, 2048  # a block that stays in cache


def jaccard(queries: Corpus, corpus: Corpus, neighbours: int = NEIGHBOURS) -> Nearest:
    width = int(max(queries.words.max(initial=0), corpus.words.max(initial=0))) + 1
    asked, texts = (_word_sets(each, width) for each in (queries, corpus))
    sizes = np.diff(texts.indptr).astype(np.float32)
    parts = [texts[start : start + _TEXTS] for start in range(0, len(sizes), _TEXTS)]

    def block(rows: slice) -> NDArray[np.float32]:
        own = asked[rows].T.toarray(order="C")
        own_sizes = np.maximum(np.diff(asked[rows].indptr), 1).astype(np.float32)[:, None]
        similarities = np.empty((own.shape[1], len(sizes)), np.float32)
        for start, part in zip(range(0, len(sizes), _TEXTS), parts, strict=True):
            shared, at = np.ascontiguousarray((part @ own).T, np.float32), slice(start, start + _TEXTS)
            np.divide(shared, sizes[at] + own_sizes - shared, out=similarities[:, at])
        return similarities

    return _largest(block, len(queries.lengths), neighbours)


def cosine(
    queries: NDArray[np.float32], corpus: NDArray[np.float32], neighbours: int = NEIGHBOURS
) -> Nearest:
    """Of unit vectors, moved to between 0 and 1 as in the paper."""
    cosines = _largest(lambda rows: queries[rows] @ corpus.T, len(queries), neighbours)
    return ((1 + cosines) / 2).astype(np.float32)


def _word_sets(corpus: Corpus, width: int) -> Any:
    ones = np.ones(len(corpus.words), np.bool_)
    present = sparse.csr_array((ones, (corpus.text, corpus.words)), (len(corpus.lengths), width))
    # Narrow integers make the product several times faster. No overlap can exceed a text's length.
    return present.astype(np.int16 if corpus.lengths.max() < 2**15 else np.int32)


def _largest(block: Callable[[slice], NDArray[np.float32]], queries: int, neighbours: int) -> Nearest:
    def best(start: int) -> Nearest:
        similarities = block(slice(start, start + _QUERIES))
        similarities.partition(max(similarities.shape[1] - neighbours, 0), axis=1)
        return np.sort(similarities[:, -neighbours:], axis=1)[:, ::-1]

    with ThreadPoolExecutor(min(os.cpu_count() or 1, 8)) as pool:
        return np.concatenate(list(pool.map(best, range(0, queries, _QUERIES))))
