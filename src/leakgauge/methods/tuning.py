"""A model that is tuned from the base model, and stored."""

from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import numpy as np

from leakgauge import storage
from leakgauge.errors import LeakgaugeError
from leakgauge.methods.setup import Setup
from leakgauge.models.batching import token_budget
from leakgauge.models.chat import end_of_turn
from leakgauge.models.encode import Units, fingerprint
from leakgauge.models.tasks import CLASSIFY, head_of, task_of
from leakgauge.models.types import Model
from leakgauge.privacy.plan import Plan
from leakgauge.privacy.precision import full_precision
from leakgauge.progress import log
from leakgauge.session.folder import RunFolder
from leakgauge.training.gradients.selfcheck import PROBES, self_check
from leakgauge.training.gradients.source import Gradients
from leakgauge.training.loop import Fitted, fit
from leakgauge.training.memory import Batching, batching
from leakgauge.training.recipe import Recipe, SelfCheck, Trained, Training, TrainingLog
from leakgauge.training.tolerance import default_rate
from leakgauge.training.weights import Trainable, make_trainable


def tuned(folder: RunFolder, setup: Setup, units: Units, recipe: Recipe, label: str) -> Trained:
    """For models that are not charged, and so are never released."""
    key = {**setup.key, "units": fingerprint(units), "recipe": recipe.key}
    return read_trained(
        folder.stage("tuned", key, lambda new: save_tuned(folder, new, setup, units, recipe, label))
    )


def save_tuned(
    folder: RunFolder, stage: Path, setup: Setup, units: Units, recipe: Recipe, label: str
) -> None:
    model = fit_model(stage, setup, setup.load_base(), units, recipe, label, folder.checkpoint(stage))
    save_model(
        stage, setup, model.merge_and_unload() if recipe.lora_r and task_of(model) is CLASSIFY else model
    )


def save_model(stage: Path, setup: Setup, model: Model) -> None:
    # Not in `fit_model`: a baseline that diverges must not stop the run, or it would decide the release.
    if not all(weight.sum().isfinite() for weight in model.parameters() if weight.requires_grad):
        raise LeakgaugeError("training diverged; lower --learning-rate")
    # Left to decide, PEFT asks the hub whether the vocabulary has changed.
    adapter = hasattr(model, "get_base_model")
    model.save_pretrained(stage / "model", **({"save_embedding_layers": False} if adapter else {}))
    (stage / "model" / "README.md").unlink(missing_ok=True)  # PEFT's unfilled template
    setup.base.tokenizer.save_pretrained(stage / "model")
    if task_of(model) is CLASSIFY:
        return
    stops = getattr(model.generation_config, "eos_token_id", None)
    stops = [*np.ravel([] if stops is None else stops).tolist(), setup.base.tokenizer.eos_token_id]
    model.generation_config.eos_token_id = list(dict.fromkeys([*stops, *end_of_turn(setup.base.tokenizer)]))
    model.generation_config.to_json_file(stage / "model" / "generation_config.json")


def read_trained(stage: Path) -> Trained:
    training = storage.read_json(stage / "training.json", Training)
    return Trained(stage / "model", storage.digest_folder(stage / "model"), training)


def read_log(stage: Path) -> TrainingLog:
    return storage.read_json(stage / "training.json", TrainingLog)


@full_precision()
def fit_model(
    stage: Path,
    setup: Setup,
    model: Model,
    units: Units,
    recipe: Recipe,
    label: str,
    checkpoint: Path | None = None,
    head: bool = False,
) -> Model:
    trainable = make_trainable(model, recipe.lora_r, recipe.seed, head, setup.options.target_modules)
    gradients = checked_gradients(setup, trainable, units, isinstance(recipe.plan, Plan))
    rate = recipe.learning_rate or default_rate(trainable, setup.base.tokenizer, recipe.plan)
    fitted = fit(gradients, recipe.plan, rate, f"training {label}", checkpoint)
    setup.base.check_unchanged()  # the weights may be mapped from its files
    write_log(stage, replace(recipe, learning_rate=rate), gradients, fitted)
    return trainable.model


def write_log(stage: Path, recipe: Recipe, gradients: Gradients, fitted: Fitted) -> None:
    device = gradients.trainable.network.device.type
    storage.write_json(stage / "training.json", TrainingLog(recipe, gradients.check, device, **vars(fitted)))


def checked_gradients(setup: Setup, trainable: Trainable, units: Units, private: bool) -> Gradients:
    key = private, tuple(weight.shape for weight in trainable.spans)
    if key not in setup.checks:
        setup.checks[key] = _check(setup, trainable, private)
    check, batches = setup.checks[key]
    return Gradients(replace(trainable, recompute=batches.recompute), units, check, batches.tokens, private)


def _check(setup: Setup, trainable: Trainable, private: bool) -> tuple[SelfCheck, Batching]:
    network, rows = trainable.network, len(head_of(trainable.network).weight)
    # The canary check's head is narrower than the vocabulary.
    probes = [
        p if setup.base.task is CLASSIFY else replace(p, ids=p.ids % rows) for p in setup.examples(PROBES)
    ]
    batches = Batching(token_budget(setup.device), False)
    with suppress(Exception):  # the self-check will say why the fast path fails
        weights = int(network.get_memory_footprint())
        batches = batching(trainable, probes[:1], private, setup.room, setup.max_length, weights)
    if batches.recompute:
        log.info("Memory is short, so activations are recomputed.")
    trainable = replace(trainable, recompute=batches.recompute)
    check = self_check(
        trainable, probes, setup.precision, setup.max_length, batches.shape if private else None
    )
    if check.note:
        log.info("Training on the %s path in %s: %s.", check.path, check.precision, check.note)
    return check, batches
