"""What synthetic text is good for, beside real text of the same amount."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import chain, islice, pairwise

import numpy as np
from numpy.typing import NDArray
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.pipeline import make_pipeline
from sklearn.svm import LinearSVC

from leakgauge.auditing import statistics
from leakgauge.auditing.findings import Accuracy, Profile, Utility
from leakgauge.auditing.phrases import words
from leakgauge.auditing.text.echo import Embed
from leakgauge.data.labelled import Labelled

Classify = Callable[[Sequence[Labelled], Sequence[str]], Sequence[str]]
Loss = Callable[[Sequence[str]], float]
_COMPARED = 500  # texts a side, for embeddings


def linear_classifier(train: Sequence[Labelled], test: Sequence[str]) -> list[str]:
    def features(text: str) -> list[str]:
        return ["", *(own := words(text)), *map(" ".join, pairwise(own))]  # the blank, so that none is empty

    if len({record.label for record in train}) == 1:
        return [train[0].label] * len(test)
    model = make_pipeline(TfidfVectorizer(analyzer=features, sublinear_tf=True), LinearSVC(random_state=0))
    return list(model.fit([r.text for r in train], [r.label for r in train]).predict(test))


def utility(
    synthetic: Sequence[Labelled],
    real: Sequence[Labelled],
    held_out: Sequence[Labelled],
    classify: Classify,
    embed: Embed | None,
    loss: Loss | None = None,
) -> Utility:
    """`real` is what the generator was trained on."""
    generator = np.random.default_rng(0)
    made, known, unseen = (
        [records[i].text for i in generator.permutation(len(records)).tolist()]
        for records in (synthetic, real, held_out)
    )
    # Diversity falls and distances shrink with the amount of text, so both sides get the same.
    spelled = [[words(text) for text in texts] for texts in (made, known)]
    pairs = min(sum(max(len(text) - 1, 0) for text in texts) for texts in spelled)
    size, distances = min(len(made), len(known), len(unseen), _COMPARED), [None, None]
    if embed and size > 1:
        goal = embed(unseen[:size])
        distances = [frechet(embed(texts[:size]), goal) for texts in (made, known)]  # type: ignore[misc]
    own, theirs = (
        replace(
            _profile(texts, pairs, min(len(made), len(known)), distance), loss=loss(whole) if loss else None
        )
        for texts, whole, distance in zip(spelled, (made, known), distances, strict=True)
    )
    return Utility(_accuracy(synthetic, real, held_out, classify), own, theirs)


def _profile(texts: Sequence[list[str]], pairs: int, size: int, distance: float | None) -> Profile:
    low, median, high = np.quantile([len(text) for text in texts], [0.05, 0.5, 0.95]).tolist()
    distinct = set(islice(chain.from_iterable(map(pairwise, texts)), pairs))
    repeated = 1 - len(set(map(tuple, texts[:size]))) / size
    return Profile((low, median, high), len(distinct) / max(pairs, 1), repeated, distance)


def frechet(first: NDArray[np.float32], second: NDArray[np.float32]) -> float:
    """The squared Fréchet distance between Gaussians fitted to two sets of vectors."""
    a, b = ((x - x.mean(0, dtype=np.float64)) / np.sqrt(len(x) - 1) for x in (first, second))
    # The trace of the root of the covariances' product is this matrix's nuclear norm.
    shared = np.linalg.norm(a @ b.T, "nuc")
    shift = np.square(first.mean(0) - second.mean(0)).sum()
    return float(shift + np.square(a).sum() + np.square(b).sum() - 2 * shared)


def _accuracy(
    synthetic: Sequence[Labelled], real: Sequence[Labelled], held_out: Sequence[Labelled], classify: Classify
) -> Accuracy | None:
    made, known, test = ([r for r in records if r.label] for records in (synthetic, real, held_out))
    if not (made and known and test):
        return None

    def accuracy(guesses: Sequence[str]) -> statistics.Estimate:
        return statistics.share(sum(r.label == g for r, g in zip(test, guesses, strict=True)), len(test))

    def tested(train: Sequence[Labelled]) -> statistics.Estimate:
        single = len({record.label for record in train}) == 1
        return accuracy([train[0].label] * len(test) if single else classify(train, [r.text for r in test]))

    commonest = Counter(record.label for record in known).most_common(1)[0][0]
    return Accuracy(tested(made), tested(known), accuracy([commonest] * len(test)))
