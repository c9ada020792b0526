"""Membership attacks on a classifier's logits. A higher score says "member"."""

import numpy as np
from numpy.typing import NDArray
from scipy import sparse, special, stats
from sklearn.ensemble import HistGradientBoostingRegressor
from sklearn.feature_extraction.text import TfidfTransformer
from sklearn.linear_model import RidgeCV
from sklearn.preprocessing import normalize

from leakgauge.auditing.combined import cross_fit
from leakgauge.auditing.findings import Exposed, Membership
from leakgauge.auditing.membership import SHOWN_RECORDS, measure
from leakgauge.auditing.sample import Sample
from leakgauge.privacy.gauges import Scores

Logits = NDArray[np.float32]  # [records, labels]


def margins(logits: Logits, labels: NDArray[np.int64]) -> Scores:
    """The log-odds of each record's own label. Unlike its loss, they do not round to 0 when it is sure."""
    own, wide = np.arange(logits.shape[1]) == labels.clip(0)[:, None], logits.astype(np.float64)
    return np.asarray(wide[own] - special.logsumexp(np.where(own, -np.inf, wide), 1))


def right_answers(logits: Logits, sample: Sample) -> Scores:
    """Each unit's share."""
    return sample.by_unit((logits.argmax(1) == sample.labels).astype(np.float64))


def lone_scores(logits: Logits, sample: Sample, start: Logits | None = None) -> dict[str, Scores]:
    """Each uses one unit's records alone, as the privacy gauge needs. `start` is the model before tuning."""
    margin, chances = margins(logits, sample.labels), special.softmax(logits.astype(np.float64), 1)
    own = np.arange(logits.shape[1]) == sample.labels.clip(0)[:, None]
    agreement = np.where(own, chances, 1 - chances).clip(min=1e-300)
    scores = {
        "confidence": margin,  # Carlini et al. 2022
        "modified_entropy": ((1 - agreement) * np.log(agreement)).sum(1),  # Song and Mittal 2021
    }
    if start is not None:
        before = margins(start, sample.labels)
        scores |= {"reference": margin - before, "class_means": before}
    return {name: sample.by_unit(values) for name, values in scores.items()}


def attack_classifier(
    logits: Logits, sample: Sample, start: Logits | None = None
) -> tuple[Membership, tuple[Exposed, ...]]:
    """Adds the attacks that compare records with each other, and so must steer no release."""
    residual = _calibrated(logits, sample, start)
    scores = {"calibrated": sample.by_unit(residual)} | lone_scores(logits, sample, start)
    ranks = stats.rankdata(np.stack(list(scores.values()), axis=1), axis=0)
    combined = cross_fit(
        RidgeCV(np.geomspace(10, 10_000, 4)), special.ndtri(ranks / (len(ranks) + 1)), sample.member
    )
    member = sample.member[sample.owner]
    shown = np.flatnonzero(member)[np.argsort(-residual[member])[:SHOWN_RECORDS]]
    exposed = (
        Exposed(float((residual[~member] < residual[i]).mean()), ((sample.texts[i][:1200], 0),))
        for i in shown
    )
    return measure({"combined": combined} | scores, sample.member), tuple(exposed)


def _calibrated(logits: Logits, sample: Sample, start: Logits | None) -> Scores:
    """Each margin, less what the record's class and difficulty predict. Membership plays no part in that."""
    labels, margin = sample.labels.clip(0), np.nan_to_num(margins(logits, sample.labels), posinf=0, neginf=0)
    counts = np.bincount(labels)[labels]
    class_mean = (np.bincount(labels, margin)[labels] + margin.mean()) / (counts + 1)
    columns = [class_mean, _ease(sample, labels), [len(example.ids) for example in sample.examples]]
    columns += [] if start is None else [margins(start, labels)]
    model = HistGradientBoostingRegressor(
        max_iter=60, max_leaf_nodes=8, min_samples_leaf=40, early_stopping=False
    )
    features = np.nan_to_num(np.array(columns).T)
    return np.asarray(margin - model.fit(features, margin).predict(features))


def _ease(sample: Sample, labels: NDArray[np.int64]) -> Scores:
    """How much more a record's words are like the others' of its class than like any other class's."""
    tokens = np.concatenate([example.inputs for example in sample.examples])
    rows = np.repeat(np.arange(len(labels)), [len(example.inputs) for example in sample.examples])
    words = TfidfTransformer(sublinear_tf=True).fit_transform(
        sparse.csr_matrix((np.ones(len(rows)), (rows, tokens)))
    )
    own = np.arange(labels.max() + 2) == labels[:, None]
    sums = sparse.csr_matrix(own.T, dtype=np.float64) @ words
    likeness = (words @ normalize(sums).T).toarray()
    itself = 1 / np.sqrt(np.asarray(sums.multiply(sums).sum(1)).ravel()[labels])
    return np.asarray(likeness[own] - itself - np.where(own, 0, likeness).max(1))
