"""Membership attacks on each statistic, as the writer gets it. Whoever has only the text knows less."""

from collections.abc import Sequence

import numpy as np

from leakgauge.auditing import statistics as estimates
from leakgauge.auditing.detection import ATTACK_ALPHA, detect
from leakgauge.auditing.findings import PositiveControl
from leakgauge.data.labelled import Labelled
from leakgauge.data.values import Value
from leakgauge.methods.synthesis import features, table
from leakgauge.methods.synthesis.columns import Column
from leakgauge.methods.synthesis.features import Corpus, Floats, Ints, Rows
from leakgauge.methods.synthesis.meaning import Meaning, Vectors, read_meaning
from leakgauge.methods.synthesis.statistics import Domain, Reader, Row, Statistics, Units
from leakgauge.methods.synthesis.wording import Wording, read_wording
from leakgauge.privacy.gauges import Scores
from leakgauge.privacy.queries import at_norm_one

_CONTROL_UNITS, _CONTROL_VALUES, _CONTROL_TOKENS = 400, 200, 3000


def attack_scores(found: Statistics, units: Units, reader: Reader) -> dict[str, Scores]:
    """By the statistic's name. No unit's score depends on another unit."""
    rows, domain = [row for unit in units for row in unit], found.domain
    corpus = domain.corpus(units, reader)
    label = corpus.conditions[:, 0]
    scores = _wording_scores(found.wording, corpus)
    if "" not in domain.labels or len(domain.labels) > 1:
        scores["labels"] = np.append(list(domain.labels.values()), 0)[label]
    if found.meaning and reader.embed:
        scores |= _meaning_scores(found.meaning, reader.embed([row.record.text for row in rows]), label)
    if domain.columns:
        scores["columns"] = _column_scores(domain, rows)
    return {name: np.bincount(corpus.owner, own) / np.bincount(corpus.owner) for name, own in scores.items()}


def _wording_scores(wording: Wording, corpus: Corpus) -> dict[str, Floats]:
    sets, paired = wording.sets(corpus.tokens), wording.steered[: wording.paired]
    own = features.by_condition(sets, corpus.conditions, len(wording.rates))
    pairs = at_norm_one(features.token_pairs(corpus.tokens, paired, len(wording.weights)))
    lengths = features.lengths(corpus, len(wording.lengths))[:, wording.lengths.shape[1] :]
    # The rarer a token that the statistic knows, the likelier that this very record put it there.
    rarity = wording.weights[wording.steered] ** 2
    return {
        "tokens": sets @ rarity,
        "tokens by label": own @ wording.lift.ravel(),
        "tokens by label, as a likelihood": own @ np.log(wording.rates).ravel() / (own.sum(1) + 1e-9),
        "token pairs": pairs @ (wording.followers > 0).ravel() / pairs.sum(1),
        "lengths": lengths @ wording.lengths.ravel(),
    }


def _meaning_scores(meaning: Meaning, vectors: Vectors, label: Ints) -> dict[str, Floats]:
    # Sums along each row, since a matrix product may round a row by its place.
    own, length = meaning.means[label], np.linalg.norm(meaning.means, axis=1)[label] + 1e-12
    along = (meaning.directions(vectors) * own).sum(1) / length
    return {
        "mean embedding": (vectors * meaning.centre).sum(1),
        "class means": np.where(label < 0, -2, along),
        "class means, calibrated": np.where(label < 0, -2, along - length),
    }


def _column_scores(domain: Domain, rows: Sequence[Row]) -> Floats:
    codes = np.maximum(domain.codes(rows), 0)
    scores = [
        np.log1p(np.maximum(marginal.counts, 0))[table.cells_of(codes, domain.sizes, marginal.columns)]
        for marginal in domain.marginals
    ]
    for index, column in enumerate(domain.columns):
        parts = [column.part(row.values[index]) for row in rows] if column.ranges else []
        scores += (
            [np.log([1e-4 + (0 if part is None else column.shares[part]) for part in parts])] if parts else []
        )
    return np.asarray(sum(scores))


def positive_control() -> PositiveControl:
    """Every attack must find the members of made-up statistics without noise. The weakest is reported."""
    generator, member = np.random.default_rng(0), np.arange(_CONTROL_UNITS) % 2 == 0
    drawn = generator.integers(0, _CONTROL_VALUES, (_CONTROL_UNITS, 2))
    tokens = [
        generator.integers(0, _CONTROL_TOKENS, size) for size in generator.integers(2, 12, _CONTROL_UNITS)
    ]
    vectors = at_norm_one(generator.normal(size=(_CONTROL_UNITS, 384))).toarray().astype(np.float32)
    units = [[Row(Labelled(str(i), str(label)), [Value(int(cell))])] for i, (label, cell) in enumerate(drawn)]
    reader = Reader(
        lambda texts: [tokens[int(text)] for text in texts],
        _CONTROL_TOKENS,
        lambda texts: vectors[list(map(int, texts))],
    )

    def exact(_: str, rows: Rows) -> tuple[Floats, float]:
        return at_norm_one(rows).sum(0), 0

    labels, cells = (
        np.bincount(own, minlength=_CONTROL_VALUES).astype(np.float64) for own in drawn[member].T
    )
    domain = Domain(
        {str(label): count for label, count in enumerate(labels)},
        (Column(tuple(range(_CONTROL_VALUES))),),
        (table.Marginal((1,), tuple(cells), 0),),
    )
    corpus = domain.corpus(units[::2], reader)
    wording = read_wording(corpus, sum(domain.sizes), len(labels), _CONTROL_TOKENS, None, exact)
    found = Statistics(domain, wording, read_meaning(corpus, vectors[member], labels, len(units) // 2, exact))
    scores = attack_scores(found, units, reader)
    aucs = {name: estimates.auc(own[member], own[~member]) for name, own in scores.items()}
    weakest = min(aucs, key=lambda name: aucs[name].value)
    return PositiveControl(
        detect({weakest: scores[weakest]}, member, ATTACK_ALPHA, ()).detected, aucs[weakest]
    )
