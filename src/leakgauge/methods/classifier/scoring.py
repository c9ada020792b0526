"""A classifier's stored logits, and its positive control. Logits of private records are confidential."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
from safetensors.numpy import load_file, save_file

from leakgauge.auditing.classifier import Logits, lone_scores
from leakgauge.auditing.findings import PositiveControl
from leakgauge.auditing.sample import Sample
from leakgauge.data.clinical import clinical_records
from leakgauge.methods.checks import CONTROL_RATES, control_result
from leakgauge.methods.scoring import Tuned
from leakgauge.methods.setup import Setup
from leakgauge.methods.tuning import fit_model
from leakgauge.models.adapters import load_tuned
from leakgauge.models.classifier import class_logits, head_inputs
from leakgauge.models.encode import Example, Units, fingerprint
from leakgauge.models.tasks import encode_labelled
from leakgauge.models.types import Model
from leakgauge.privacy.noised import Declared
from leakgauge.session.folder import Key, RunFolder
from leakgauge.training.recipe import Ordinary, Recipe

_CONTROL_RECORDS, _CONTROL_LABELS = 96, 8
_CONTROL_PLAN = Ordinary(batch_size=12, steps=24, seed=0)  # six epochs of the members


def logits_of(folder: RunFolder, setup: Setup, tuned: Tuned | None, examples: Sequence[Example]) -> Logits:
    """Of a model as it is read back from its files, or else of the one that tuning starts from."""

    def load(_: Path) -> Model:
        return load_tuned(setup.base, tuned.name, setup.device) if tuned else setup.load_base()

    return read_logits(
        _stage(folder, setup, "logits", {"model": tuned.digest if tuned else None}, load, examples)
    )


def unreleased(
    folder: RunFolder, setup: Setup, name: str, units: Units, recipe: Recipe, examples: Sequence[Example]
) -> Path:
    """Trained and scored in memory."""

    def train(stage: Path) -> Model:
        model = fit_model(stage, setup, setup.load_base(), units, recipe, name, folder.checkpoint(stage))
        return model.merge_and_unload() if recipe.lora_r else model

    key: Key = {**setup.key, "units": fingerprint(units), "recipe": recipe.key}
    return _stage(folder, setup, name, key, train, examples)


def read_logits(stage: Path) -> Logits:
    return load_file(stage / "logits.safetensors")["logits"]


def guesses_without_data(setup: Setup, examples: Sequence[Example]) -> np.ndarray:
    """For each record, the label whose name lies nearest to it in the encoder."""
    model = setup.load_base()
    names = head_inputs(model, setup.examples([label.replace("_", " ") for label in setup.base.labels]))
    centre = names.mean(0)
    names = (names - centre) / (np.linalg.norm(names - centre, axis=1, keepdims=True) + 1e-9)
    # Not one product, whose rounding of a row depends on the row's place.
    return np.array([(names @ vector).argmax() for vector in head_inputs(model, examples) - centre])


def positive_control(folder: RunFolder, setup: Setup) -> Declared[PositiveControl]:
    """The encoder, tuned without privacy on random labels until it leaks."""
    labels = np.random.default_rng(0).integers(_CONTROL_LABELS, size=_CONTROL_RECORDS).tolist()
    setup = replace(
        setup, base=replace(setup.base, labels=tuple(map(str, range(_CONTROL_LABELS))), head=None)
    )
    texts, tokenizer = clinical_records(_CONTROL_RECORDS, 2**63), setup.base.tokenizer
    units = [[example] for example in encode_labelled(texts, labels, tokenizer, min(setup.max_length, 23))]
    sample = Sample(units, np.arange(len(units)) % 2 == 0, tokenizer, classified=True)
    for rate in CONTROL_RATES:
        recipe = Recipe(_CONTROL_PLAN, rate, setup.options.rank, 0)
        stage = unreleased(folder, setup, "control", units[::2], recipe, sample.examples)
        if (result := control_result(lone_scores(read_logits(stage), sample), sample)).detected:
            break
    return Declared(result)


def _stage(
    folder: RunFolder,
    setup: Setup,
    name: str,
    key: Key,
    load: Callable[[Path], Model],
    examples: Sequence[Example],
) -> Path:
    def build(stage: Path) -> None:
        save_file({"logits": class_logits(load(stage), examples, "scoring")}, stage / "logits.safetensors")

    return folder.stage(name, {**key, "base": setup.base.identity, "records": fingerprint([examples])}, build)
