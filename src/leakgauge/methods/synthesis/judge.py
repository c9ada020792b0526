"""The utility gate's judges. Each is fitted on generated text alone, and reads each held-out record alone."""

from collections import Counter
from collections.abc import Sequence
from itertools import chain, cycle, islice, pairwise

import numpy as np
import torch

from leakgauge.auditing.text.utility import linear_classifier
from leakgauge.data.general import general_text
from leakgauge.data.labelled import Labelled
from leakgauge.methods.setup import Setup
from leakgauge.methods.synthesis.features import Floats, Ints
from leakgauge.methods.synthesis.statistics import Reader, Units
from leakgauge.methods.synthesis.voice import Voice
from leakgauge.models.draw import Decoding, draw
from leakgauge.models.generate import continuations
from leakgauge.models.products import fastest_products
from leakgauge.session.folder import Key, RunFolder

_SAMPLES, _SAMPLES_A_LABEL, _MOST_SAMPLES, _TOKENS = 240, 3, 1000, 16


def text_without_data(
    folder: RunFolder, setup: Setup, template: str, labels: Sequence[str]
) -> list[Labelled]:
    """What anyone could have: the base model's text for each label, and the labels' own words."""
    voice = Voice(setup.base.tokenizer, template, setup.max_length, tuned=False)

    @torch.inference_mode()
    def generate() -> list[Labelled]:
        model, banned, coins = setup.load_base(), voice.banned, torch.Generator(setup.device).manual_seed(0)

        def choose(logits: torch.Tensor, *_: object) -> torch.Tensor:
            """In the writer's own manner, or that manner alone would count as a gain."""
            logits[:, banned] = -torch.inf
            return draw(logits[:, : len(voice.tokenizer)], Decoding(1 / voice.sharpness, 0.95), coins)

        count = min(max(_SAMPLES, _SAMPLES_A_LABEL * len(labels)), _MOST_SAMPLES)
        asked, prompts = list(islice(cycle(labels), count)), {each: voice.prompt(each) for each in labels}
        tokens = min(_TOKENS, setup.max_length // 2)
        with fastest_products(model):
            drawn = continuations(model, [prompts[each] for each in asked], tokens, voice.end, choose)
        named = [Labelled(label.replace("_", " "), label) for label in labels]
        return [*map(Labelled, voice.texts(list(map(np.array, drawn))), asked), *named]

    key: Key = {"base": setup.base.identity, "labels": labels, "prompt": (template, setup.max_length)}
    return folder.value("unsteered", key, list[Labelled], generate)


def right_answers(
    synthetic: Sequence[Labelled], without_data: Sequence[Labelled], commonest: str, units: Units
) -> Floats:
    """[3, units]: the share labelled rightly from the text, by the commonest label, and without data."""
    records = [row.record for unit in units for row in unit]
    texts, labels = (
        [record.text for record in records],
        np.array([record.label for record in records], object),
    )
    guesses = (
        linear_classifier(synthetic, texts),
        [commonest] * len(texts),
        linear_classifier(without_data, texts),
    )
    return np.stack([_by_unit(labels == np.array(each, object), units) for each in guesses])


def loss_gains(
    synthetic: Sequence[Labelled], without_data: Sequence[Labelled], units: Units, reader: Reader
) -> Floats:
    """[rivals, units]: the fall in loss, in nats a token, to a 2-gram model of the synthetic text.

    The rivals are such models of the base model's text, of general text, and of no text at all.
    """
    own, written, general = (
        list(chain(*reader.tokens(texts)))
        for texts in ([r.text for r in synthetic], [r.text for r in without_data], general_text())
    )
    tested = reader.tokens([row.record.text for unit in units for row in unit])
    # More text alone would lower the loss.
    loss, *rivals = (
        _losses(text, tested, reader.vocabulary) for text in (own[: len(written)], written, general, [])
    )
    return np.stack([_by_unit(rival - loss, units) for rival in rivals])


def _losses(text: Sequence[int], tested: Sequence[Ints], vocabulary: int) -> Floats:
    singles, pairs = Counter(text), Counter(pairwise(text))

    def chance(before: int, token: int) -> float:
        alone = (singles[token] + (len(singles) + 1) / vocabulary) / (len(text) + len(singles) + 1)
        return (pairs[before, token] + 10 * alone) / (singles[before] + 10)

    return np.array(
        [-np.log([chance(*pair) for pair in pairwise([-1, *own.tolist()])] or [1]).mean() for own in tested]
    )


def _by_unit(values: np.ndarray, units: Units) -> Floats:
    owner = np.repeat(np.arange(len(units)), list(map(len, units)))
    return np.asarray(np.bincount(owner, values) / np.bincount(owner))
