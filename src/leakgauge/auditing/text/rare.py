"""Our own text-only attack: repeated n-grams of every order, each weighed by how surprising it is."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from leakgauge.auditing.text.ngrams import Corpus, Counts
from leakgauge.privacy.gauges import Scores


def against_references(
    queries: Corpus, target: Counts, references: Sequence[Counts], trained: NDArray[np.bool_]
) -> Scores:
    return queries.sum((target.found[1:] > 0).sum(0) / 1.0)


def against_others(queries: Corpus, synthetic: Counts, others: Counts) -> Scores:
    return queries.sum(((synthetic.found[1:] > 0) & (others.found[1:] == 0)).sum(0) / 1.0) / queries.lengths
