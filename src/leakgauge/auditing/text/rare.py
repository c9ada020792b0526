"""Our own text-only attack: the repeated n-grams of every order, with the most weight on the rarest.

A generator that saw a record repeats its unusual words and phrases. Common ones only add noise.
"""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from leakgauge.auditing.text.ngrams import ORDERS, Corpus, Counts
from leakgauge.privacy.gauges import Scores

_DISCOUNT = 0.3  # of an n-gram's weight, for each time that it occurs without the record's help
_FLOOR = 2  # keeps a chance repeat from counting for much where little is repeated at all


def against_references(
    queries: Corpus, target: Counts, references: Sequence[Counts], trained: NDArray[np.bool_]
) -> Scores:
    """Rarity is judged in the references that did not see the canary; the echo's size in all of them."""
    unseen = [~seen[queries.text] for seen in trained]
    usual = sum(each.occurrences * out for each, out in zip(references, unseen, strict=True))
    weights = 1 / (1 + _DISCOUNT * usual / np.maximum(sum(unseen), 1))
    own, *others = (
        queries.sum((weights * np.log1p(each.occurrences)).sum(0)) for each in (target, *references)
    )
    return np.log((own + _FLOOR) / (sum(others) / max(len(others), 1) + _FLOOR))


def against_others(queries: Corpus, synthetic: Counts, others: Counts) -> Scores:
    """The weighted share of a record's n-grams that are repeated. Other units' records judge rarity."""
    fits = queries.left > np.arange(ORDERS)[:, None]
    weights = fits / (1.0 + others.occurrences[:ORDERS]) ** 2
    repeated = queries.sum((weights * (synthetic.occurrences[:ORDERS] > 0)).sum(0))
    return repeated / (queries.sum(weights.sum(0)) + _FLOOR)
