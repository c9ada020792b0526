"""The signals of The Canary's Echo, each calibrated by the reference generators."""

from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import NDArray
from scipy import special

from leakgauge.auditing.text import ngrams, rare, similarity
from leakgauge.privacy.gauges import Scores

Embed = Callable[[Sequence[str]], NDArray[np.float32]]


def calibrated(logs: Sequence[Scores]) -> Scores:
    """The target's signal, which comes first, over the references' mean; in logs.

    Each canary is in half of the references, so this is the paper's mean of the IN and OUT means.
    """
    target, *references = logs
    return target - special.logsumexp(references, axis=0, b=1 / len(references)) if references else target


def beyond(values: Sequence[Scores]) -> Scores:
    """The target's value, which comes first, less the references' mean."""
    target, *references = values
    return target - np.mean(references, axis=0) if references else target


def text_attacks(
    canaries: Sequence[str], corpora: Sequence[Sequence[str]], trained: NDArray[np.bool_], embed: Embed | None
) -> dict[str, Scores]:
    """The target's corpus comes first. `trained` says which canaries each reference saw."""
    queries, *others = ngrams.numbered([canaries, *corpora], ngrams.paper_words)
    counts = ngrams.count_in(queries, others)
    scores = {"rare_ngrams": rare.against_references(queries, counts[0], counts[1:], trained)}
    for order in range(1, ngrams.ORDERS + 1):
        scores[f"{order}_gram"] = calibrated([ngrams.log_likelihood(queries, c, order) for c in counts])
    queries, *others = ngrams.numbered([canaries, *corpora], str.split)
    nearest = {"jaccard": [similarity.jaccard(queries, corpus) for corpus in others]}
    if embed:
        vectors = embed(canaries)
        nearest["embedding"] = [similarity.cosine(vectors, embed(corpus)) for corpus in corpora]
    for name, closest in nearest.items():
        scores[name] = calibrated([np.log(each.mean(1, dtype=np.float64) + 1e-12) for each in closest])
    return scores
