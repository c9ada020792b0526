"""The head that a classifier starts from: the nearest noised class mean."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

from leakgauge.data.general import general_text
from leakgauge.methods.setup import Setup
from leakgauge.methods.synthesis.features import Ask, Corpus
from leakgauge.methods.synthesis.meaning import Vectors, read_meaning
from leakgauge.methods.synthesis.statistics import LABEL_BLUR
from leakgauge.models.classifier import head_inputs
from leakgauge.models.encode import Units

_SHARPNESS = 40  # logits for each unit of nearness
_PUBLIC_WORDS = 12


def write_head(
    path: Path, setup: Setup, units: Units, counts: Mapping[str, float], size: int, ask: Ask
) -> None:
    """`counts` holds each label's noised number of units, and `size` the noised number of all."""
    model, examples = setup.load_base(), [example for records in units for example in records]
    owner = np.repeat(np.arange(len(units)), list(map(len, units)))
    labels = np.array([example.ids[-1] for example in examples], np.int64).reshape(-1, 1)
    sizes = np.array(list(counts.values()))
    meaning = read_meaning(
        Corpus([], labels, owner), _at_length_one(head_inputs(model, examples)), sizes, size, ask
    )
    # A linear head cannot scale each record, so it takes the usual length and spread of public text.
    public = head_inputs(model, setup.examples(_short_public_texts()))
    length, directions = np.linalg.norm(public, axis=1).mean(), _at_length_one(public)
    spread = np.linalg.norm(directions - directions.mean(0), axis=1).mean()
    weight = _SHARPNESS * meaning.means / spread
    bias = np.log(sizes + 1) - weight @ meaning.centre - _SHARPNESS * np.square(meaning.means).sum(1) / 2
    save_file({"weight": (weight / length).astype(np.float32), "bias": bias.astype(np.float32)}, path)


def evened(counts: Mapping[str, float], noise: float) -> dict[str, float]:
    """Each count, drawn towards their mean as far as noise explains their spread (James and Stein)."""
    own = np.array(list(counts.values()))
    chance = noise**2 + LABEL_BLUR**2 * own.mean()
    kept = max(1 - chance / (own.var(ddof=1) + 1e-9), 0)
    return dict(zip(counts, (own.mean() + kept * (own - own.mean())).tolist(), strict=True))


def _short_public_texts() -> list[str]:
    words = " ".join(general_text()).split()
    return [" ".join(words[start : start + _PUBLIC_WORDS]) for start in range(0, len(words), _PUBLIC_WORDS)]


def _at_length_one(vectors: Vectors) -> Vectors:
    return np.asarray(vectors / (np.linalg.norm(vectors, axis=1, keepdims=True) + 1e-9))
