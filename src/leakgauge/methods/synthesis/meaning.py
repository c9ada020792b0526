"""Where each label's records lie among sentence embeddings."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from leakgauge.methods.synthesis.features import Ask, Corpus, Floats, Ints, by_condition

Vectors = NDArray[np.float32]


@dataclass(frozen=True)
class Meaning:
    centre: Floats
    means: Floats  # [labels, width], of the records' directions from the centre

    def directions(self, vectors: Vectors) -> Floats:
        centred = vectors - self.centre
        directions: Floats = centred / (np.linalg.norm(centred, axis=1, keepdims=True) + 1e-9)
        return directions

    def likeness(self, vectors: Vectors) -> Floats:
        """[texts, labels]: the cosine with each label's mean embedding."""
        means = self.centre + self.means
        likeness: Floats = vectors @ (means / (np.linalg.norm(means, axis=1, keepdims=True) + 1e-9)).T
        return likeness

    def nearness(self, vectors: Vectors) -> Floats:
        """[texts, labels]: as in a mixture of Gaussians of one size."""
        nearness: Floats = self.directions(vectors) @ self.means.T - np.square(self.means).sum(1) / 2
        return nearness


@dataclass(frozen=True)
class Lexicon:
    """The model's tokens as the encoder reads them. It is public."""

    starts: Ints  # the tokens that begin a word
    words: Ints  # those that are a word of three letters or more
    vectors: Vectors  # of every token, from the words' mean; zero for one that is no word

    def affinities(self, directions: Floats, tokens: Ints) -> Floats:
        """[tokens, directions]: how much further a token lies along each than most words, in deviations."""
        spread = np.sqrt(((directions @ np.cov(self.vectors[self.words].T)) * directions).sum(1))
        affinities: Floats = self.vectors[tokens] @ (directions / (spread[:, None] + 1e-12)).T
        return affinities


def lexicon_of(
    starts: Mapping[int, str], vocabulary: int, embed: Callable[[Sequence[str]], Vectors]
) -> Lexicon | None:
    words = {token: word for token, word in starts.items() if word.isalpha() and len(word) > 2}
    if len(words) < 2:
        return None
    own = embed(list(words.values()))
    vectors = np.zeros((vocabulary, own.shape[1]), np.float32)
    vectors[list(words)] = own - own.mean(0)
    return Lexicon(np.array(list(starts)), np.array(list(words)), vectors)


def read_meaning(
    corpus: Corpus, vectors: Vectors, counts: Floats, units: int, ask: Ask, by_label: bool = True
) -> Meaning:
    """`counts` holds each label's noised number of units, and `units` the noised number of all."""
    # What all records share says nothing of their labels, and would take much of each one's norm.
    total, noise = ask("mean embedding", corpus.by_unit(vectors))
    centre = total / units * _share_of_signal(total @ total - len(total) * noise**2, len(total) * noise**2)
    if not by_label:
        return Meaning(centre, np.zeros((len(counts), len(centre))))
    directions = Meaning(centre, centre).directions(vectors)
    sums, noise = ask(
        "class means", corpus.by_unit(by_condition(directions, corpus.conditions[:, :1], len(counts)))
    )
    sums, counts, noise = sums.reshape(len(counts), -1), np.maximum(counts, 1), len(total) * noise**2
    # Means are taken to be about as long as those of the largest labels, which the noise moves least.
    squared = np.median(((np.square(sums).sum(1) - noise) / counts**2)[np.argsort(-counts)[:5]])
    lengths = np.sqrt(np.clip(squared, 1e-4, 1) * _share_of_signal(squared * counts**2, noise))
    return Meaning(centre, sums * (lengths / (np.linalg.norm(sums, axis=1) + 1e-9))[:, None])


def _share_of_signal(signal: Floats, noise: float) -> Floats:
    share: Floats = np.maximum(signal, 1e-9) / (np.maximum(signal, 1e-9) + noise)
    return share
