"""Which tokens each condition's records use, which follow which, and how long records are."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from leakgauge.methods.synthesis import features
from leakgauge.methods.synthesis.features import COUNTER, LENGTH_EDGES, Ask, Corpus, Floats, Ints, Rows
from leakgauge.methods.synthesis.meaning import Lexicon, Meaning
from leakgauge.methods.synthesis.shrinkage import denoised, octaves

_MOST_CELLS = 1 << 24  # of conditions and candidate tokens
_MOST_STEERED, _MOST_PAIRED = 6000, 1200


@dataclass(frozen=True)
class Wording:
    """All that the writer knows of the records' words. What did not stand out of the noise is gone."""

    weights: Floats  # of every token in a record's contribution; a rare one counts for more
    steered: Ints  # the tokens whose rates are known. The first ones are paired
    rates: Floats  # [conditions, steered]: the mean of a record's contribution
    certainty: Floats  # of each rate, from 0 to 1
    shares: Floats  # of each condition among the records
    followers: (
        Floats  # [paired + 2, paired + 2]: the chance of one token after another, or 0 if it is unknown
    )
    unpaired: float  # the share of all tokens that are not among the paired
    lengths: Floats  # [labels, bins]

    @property
    def paired(self) -> int:
        return len(self.followers) - 2

    @property
    def lift(self) -> Floats:
        """[conditions, steered]: the log of a token's rate over its rate among all records."""
        lift: Floats = np.log(self.rates * self.shares.sum() / (self.shares @ self.rates))
        return lift

    def sets(self, tokens: Sequence[NDArray[np.integer]]) -> Rows:
        return features.token_sets(tokens, self.weights)[:, self.steered]


def read_wording(
    corpus: Corpus,
    conditions: int,
    labels: int,
    vocabulary: int,
    topics: tuple[Lexicon, Meaning] | None,
    ask: Ask,
) -> Wording:
    """The labels are the first of the conditions.

    A word that lies near the records' embeddings is likelier to be used, so less evidence shows its count.
    """
    counts, noise = ask("tokens", corpus.by_unit(features.token_sets(corpus.tokens, np.ones(vocabulary))))
    # A tokenizer numbers common tokens first.
    kinds = octaves(np.arange(vocabulary, dtype=np.float64), 256)
    if topics:
        near = topics[0].affinities(topics[1].centre[None], np.arange(vocabulary))[:, 0]
        kinds = kinds // 2 * 6 + np.where(near == 0, 5, np.digitize(near, [0, 1, 2, 3]))
    overall = denoised(counts, noise, kinds)
    # A common token needs little of a record's norm to stand out of the noise.
    weights = (1 + overall / (8 * max(noise, 1) * np.sqrt(labels))) ** -0.5
    candidates = np.argsort(-overall, kind="stable")[: _MOST_CELLS // conditions]
    sets = features.with_counter(features.token_sets(corpus.tokens, weights)[:, candidates])
    cells, own_noise = ask(
        "tokens by label", corpus.by_unit(features.by_condition(sets, corpus.conditions, conditions))
    )
    cells, floor = cells.reshape(conditions, -1), max(own_noise, 0.01)
    sizes = np.maximum(cells[:, -1:], floor) / COUNTER
    shares = sizes / sizes[:labels].sum()
    expected = shares * (overall * weights)[candidates]
    kinds = octaves(expected, floor / 2000)
    if topics and topics[1].means.any():
        kinds = kinds // 2 * 5 + np.digitize(
            topics[0].affinities(topics[1].means, candidates).T, [-0.5, 0.7, 1.7, 2.7]
        )
    cells = denoised(cells[:, :-1], own_noise, kinds)
    clear = (overall[candidates] > 2 * noise + 1e-9) | (cells.max(0) > floor)
    clear[0] = True
    kept = np.flatnonzero(clear)[:_MOST_STEERED]
    steered, cells = candidates[kept], cells[:, kept]
    paired = candidates[overall[candidates] > 4 * noise + 1e-9][:_MOST_PAIRED]
    return Wording(
        weights,
        steered,
        np.maximum(cells, floor / 1000) / sizes,
        cells / (cells + floor),
        shares[:, 0],
        *_followers(corpus, paired, overall, ask),
        _lengths(corpus, labels, ask),
    )


def _followers(corpus: Corpus, paired: Ints, overall: Floats, ask: Ask) -> tuple[Floats, float]:
    counts, noise = ask(
        "token pairs", corpus.by_unit(features.token_pairs(corpus.tokens, paired, len(overall)))
    )
    sizes = np.append(overall[paired], [overall.max()] * 2) + 1e-3
    counts = denoised(
        counts.reshape(len(sizes), -1), noise, octaves(np.outer(sizes, sizes), sizes.min() ** 2)
    )
    clear, counts = counts > 2 * noise, counts / features.pair_weights(len(paired))
    chances = clear * counts / (counts.sum(1, keepdims=True) + 1e-9)
    chances[-2], chances[:, -2] = 0, 0  # any other token
    return chances, float(counts[:, -2].sum() / (counts[:, :-1].sum() + 1e-9))


def _lengths(corpus: Corpus, labels: int, ask: Ask) -> Floats:
    counts, noise = ask("lengths", corpus.by_unit(features.lengths(corpus, labels)))
    overall, own = counts[: len(LENGTH_EDGES)], counts[len(LENGTH_EDGES) :].reshape(labels, -1)
    # Noise in an empty bin of long records would call for thousands of tokens.
    kept = overall > 4 * noise
    kept[np.argmax(overall - noise * np.arange(len(overall)) / 8)] = True
    for _ in overall:
        kept |= (np.convolve(kept, [1, 1, 1], "same") > 0) & (overall > 1.5 * noise)
    prior = np.where(kept, np.maximum(overall, 1e-9), 0)
    own = np.maximum(own - noise, 0) * kept + (3 * noise + 1e-9) * prior / prior.sum()
    shares: Floats = own / own.sum(1, keepdims=True)
    return shares
