"""The slow or random parts of a run. Each is stored under its inputs, so it happens once."""

import shutil
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from safetensors.numpy import load_file, save_file

from leakgauge import store
from leakgauge.errors import LeakgaugeError
from leakgauge.lm.encode import Example, encode
from leakgauge.lm.load import Model, load_model, load_tuned
from leakgauge.lm.score import score
from leakgauge.lm.stats import TokenStats, load_stats
from leakgauge.pipeline.prepare import Job, Units, fingerprint
from leakgauge.privacy import queries
from leakgauge.privacy.budget import Guarantee
from leakgauge.progress import log
from leakgauge.reporting.results import Design
from leakgauge.store import RunFolder
from leakgauge.training.loop import Gradients, fit
from leakgauge.training.recipe import Recipe, TrainingLog
from leakgauge.training.selfcheck import PROBES, self_check
from leakgauge.training.tolerance import default_rate
from leakgauge.training.weights import make_trainable

Corpora = Mapping[str, Sequence[Example]]


@dataclass(frozen=True)
class Trained:
    folder: Path
    digest: str
    log: TrainingLog


def split(folder: RunFolder, job: Job, design: Design) -> queries.Split:
    def build(stage: Path) -> None:
        drawn = queries.draw_split(len(job.units), design.holdout, design.audit_rate)
        if min(drawn.held_out.sum(), drawn.audited.sum()) < 2:
            raise LeakgaugeError(
                f"{len(job.units)} {job.settings.unit}s are too few to hold some out and train on the rest"
            )
        save_file(vars(drawn), stage / "split.safetensors")

    stage = folder.stage("split", (job.fingerprint, design.holdout, design.audit_rate), build)
    return queries.Split(**load_file(stage / "split.safetensors"))


def train(folder: RunFolder, job: Job, units: Units, recipe: Recipe, label: str) -> Trained:
    def checkpoint(stage: Path) -> Path:
        return folder.private / "checkpoints" / f"{stage.name}.safetensors"

    def build(stage: Path) -> None:
        model = _fit(stage, job, units, recipe, label, checkpoint(stage))
        # Not in `_fit`: a baseline that diverges must not stop the run, or it would decide the release.
        if not all(weight.sum().isfinite() for weight in model.parameters() if weight.requires_grad):
            raise LeakgaugeError("training diverged; lower --learning-rate")
        # Left to decide, PEFT asks the hub whether the vocabulary has changed.
        model.save_pretrained(stage / "model", **({"save_embedding_layers": False} if recipe.lora_r else {}))
        (stage / "model" / "README.md").unlink(missing_ok=True)  # PEFT's unfilled template
        job.base.tokenizer.save_pretrained(stage / "model")

    stage = folder.stage("model", (job.model_inputs, fingerprint(units), recipe), build)
    checkpoint(stage).unlink(missing_ok=True)
    return Trained(stage / "model", store.digest_folder(stage / "model"), read_log(stage))


def baseline(folder: RunFolder, job: Job, units: Units, recipe: Recipe, corpora: Corpora) -> Path:
    """Trained and scored in memory: these weights never reach the disk."""

    def build(stage: Path) -> None:
        model = _fit(stage, job, units, recipe, "baseline", None)
        _score(stage, model.merge_and_unload() if recipe.lora_r else model, corpora, "baseline")

    return folder.stage(
        "baseline", (job.model_inputs, fingerprint(units), recipe, _corpus_inputs(corpora)), build
    )


def scores(folder: RunFolder, job: Job, trained: Trained | None, corpora: Corpora, label: str) -> Path:
    """The base model's pass, or that of a trained model as read back from its files."""
    base = job.base

    def build(stage: Path) -> None:
        if trained is None:
            _score(stage, load_model(base.name, job.device, base.revision), corpora, label)
        else:
            _score(stage, load_tuned(base, trained.folder, job.device), corpora, label)

    weights = base.revision if trained is None else trained.digest
    return folder.stage("scores", (base.name, weights, _corpus_inputs(corpora)), build)


def read_scores(stage: Path, corpus: str) -> TokenStats:
    return load_stats(stage / f"{corpus}.safetensors")


def read_log(stage: Path) -> TrainingLog:
    return store.read_json(stage / "training.json", TrainingLog)


def release(folder: RunFolder, job: Job, trained: Trained, guarantee: Guarantee, rung: int) -> Path:
    """Only the model and settings that follow from options and noised answers."""
    statement = {
        "format_version": store.FORMAT_VERSION,
        "guarantee": guarantee,
        "released_rung": rung,
        "base_model": {"name": job.base.name, "revision": job.base.revision},
        "model_digest": trained.digest,
    }

    def build(stage: Path) -> None:
        shutil.copytree(trained.folder, stage / "model")
        store.write_json(stage / "guarantee.json", statement)

    folder.publish(build)
    return folder.release


def _fit(stage: Path, job: Job, units: Units, recipe: Recipe, label: str, checkpoint: Path | None) -> Model:
    base = job.base
    trainable = make_trainable(load_model(base.name, job.device, base.revision), recipe.lora_r, recipe.seed)
    check = self_check(trainable, encode(PROBES, base.tokenizer, job.max_length), job.bf16, job.max_length)
    if check.note:
        log.info("Training on the %s path in %s: %s.", check.path, check.precision, check.note)
    rate = recipe.learning_rate or default_rate(trainable, base.tokenizer, recipe.plan)
    speed = fit(Gradients(trainable, units, check), recipe.plan, rate, f"training {label}", checkpoint)
    recipe = replace(recipe, learning_rate=rate)
    store.write_json(stage / "training.json", TrainingLog(recipe, check, job.device.type, speed))
    return trainable.model


def _score(stage: Path, model: Model, corpora: Corpora, label: str) -> None:
    for name, examples in corpora.items():
        score(model, examples, f"scoring {label} on {name}").save(stage / f"{name}.safetensors")


def _corpus_inputs(corpora: Corpora) -> dict[str, str]:
    return {name: fingerprint([examples]) for name, examples in corpora.items()}
