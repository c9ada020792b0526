"""The slow or random parts of a run. Each is stored under its inputs, so it happens once."""

import shutil
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path

from safetensors.numpy import load_file, save_file

from leakgauge import store
from leakgauge.auditing import excess, extraction
from leakgauge.auditing.findings import Extraction
from leakgauge.auditing.sample import Sample
from leakgauge.data.identifiers import Identifier
from leakgauge.errors import LeakgaugeError
from leakgauge.lm.batching import token_budget
from leakgauge.lm.encode import Example, encode
from leakgauge.lm.load import load_tuned
from leakgauge.lm.score import score_pair
from leakgauge.lm.stats import Passes, TokenStats, load_passes
from leakgauge.lm.types import Model
from leakgauge.pipeline.prepare import Job, Setup, Units, fingerprint
from leakgauge.privacy import queries
from leakgauge.privacy.plan import Plan
from leakgauge.progress import log
from leakgauge.store import RunFolder
from leakgauge.training.gradients import Gradients
from leakgauge.training.loop import fit
from leakgauge.training.memory import tokens_that_fit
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

    @property
    def tuned(self) -> "Tuned":
        return Tuned(str(self.folder), self.digest)

    def copy_into(self, release: Path) -> None:
        shutil.copytree(self.folder, release / "model")


@dataclass(frozen=True)
class Tuned:
    """A model to score."""

    name: str
    digest: str
    paired: bool = True  # beside its base model


def split(folder: RunFolder, job: Job, holdout: float, audit_rate: float) -> queries.Split:
    def build(stage: Path) -> None:
        drawn = queries.draw_split(len(job.units), holdout, audit_rate)
        if min(drawn.held_out.sum(), drawn.audited.sum()) < 2:
            raise LeakgaugeError(
                f"{len(job.units)} {job.settings.unit}s are too few to hold some out and train on the rest"
            )
        save_file(vars(drawn), stage / "split.safetensors")

    stage = folder.stage("split", (job.fingerprint, holdout, audit_rate), build)
    return queries.Split(**load_file(stage / "split.safetensors"))


def train(folder: RunFolder, setup: Setup, units: Units, recipe: Recipe, label: str) -> Trained:
    def build(stage: Path) -> None:
        model = fit_model(stage, setup, setup.load_base(), units, recipe, label, _checkpoint(folder, stage))
        # Not in `fit_model`: a baseline that diverges must not stop the run, or it would decide the release.
        if not all(weight.sum().isfinite() for weight in model.parameters() if weight.requires_grad):
            raise LeakgaugeError("training diverged; lower --learning-rate")
        # Left to decide, PEFT asks the hub whether the vocabulary has changed.
        model.save_pretrained(stage / "model", **({"save_embedding_layers": False} if recipe.lora_r else {}))
        (stage / "model" / "README.md").unlink(missing_ok=True)  # PEFT's unfilled template
        setup.base.tokenizer.save_pretrained(stage / "model")

    stage = folder.stage("model", (setup.model_inputs, fingerprint(units), recipe), build)
    _checkpoint(folder, stage).unlink(missing_ok=True)
    return Trained(stage / "model", store.digest_folder(stage / "model"), read_log(stage))


def unreleased(
    folder: RunFolder,
    setup: Setup,
    name: str,
    units: Units,
    recipe: Recipe,
    corpora: Corpora,
    paired: bool = True,
) -> Path:
    """Trained and scored in memory: only a checkpoint, while it lasts, puts these weights on the disk."""

    def build(stage: Path) -> None:
        model = fit_model(stage, setup, setup.load_base(), units, recipe, name, _checkpoint(folder, stage))
        _score(stage, setup, model.merge_and_unload() if recipe.lora_r else model, paired, corpora, name)

    stage = folder.stage(
        name, (setup.model_inputs, fingerprint(units), recipe, _inputs(corpora), paired), build
    )
    _checkpoint(folder, stage).unlink(missing_ok=True)
    return stage


def _checkpoint(folder: RunFolder, stage: Path) -> Path:
    return folder.private / "checkpoints" / f"{stage.name}.safetensors"


def scores(folder: RunFolder, setup: Setup, tuned: Tuned, corpora: Corpora, label: str) -> Path:
    """The passes of a model as read back from its files."""

    def build(stage: Path) -> None:
        _score(stage, setup, load_tuned(setup.base, tuned.name, setup.device), tuned.paired, corpora, label)

    return folder.stage("passes", (setup.base.revision, tuned.digest, tuned.paired, _inputs(corpora)), build)


def extract(
    folder: RunFolder,
    setup: Setup,
    tuned: Tuned,
    sample: Sample,
    passes: Passes,
    named: Sequence[Sequence[Identifier]],
    probes: int,
) -> dict[str, Extraction]:
    seed, secrets = setup.settings.seed, cache(lambda: extraction.secrets_of(sample, named))

    def outcomes(stats: TokenStats, weights: str, load: Callable[[], Model]) -> dict[str, excess.Outcome]:
        def build(stage: Path) -> None:
            found = extraction.probe(load(), sample, secrets(), probes, seed, setup.base.fitted(2048))
            save_file(found, stage / "outcomes.safetensors")

        found = {"recitation": extraction.recited(stats, sample)}
        if probes:
            inputs = (setup.base.revision, weights, fingerprint(sample.units), sample.member.tolist(), named)
            stored = load_file(folder.stage("probes", (inputs, probes, seed), build) / "outcomes.safetensors")
            found |= {name: stored[name] for name in sorted(stored, reverse=True)}
        return found

    target = outcomes(passes.target, tuned.digest, lambda: load_tuned(setup.base, tuned.name, setup.device))
    base = outcomes(passes.base, setup.base.revision, setup.load_base) if tuned.paired else None
    return excess.compare(target, base, sample.member)


def read_passes(stage: Path, corpus: str) -> Passes:
    return load_passes(stage / f"{corpus}.safetensors")


def read_log(stage: Path) -> TrainingLog:
    return store.read_json(stage / "training.json", TrainingLog)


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
    tokenizer, length = setup.base.tokenizer, setup.max_length
    trainable = make_trainable(model, recipe.lora_r, recipe.seed, head)
    # The canary check's head is narrower than the vocabulary.
    rows = len(model.get_output_embeddings().weight)
    probes = [replace(probe, ids=probe.ids % rows) for probe in encode(PROBES, tokenizer, length)]
    check = self_check(trainable, probes, setup.bf16, length)
    private = isinstance(recipe.plan, Plan)
    budget = tokens_that_fit(trainable, probes[:1], private, setup.room) if check.path == "fast" else None
    if budget is not None and budget < min(length, token_budget(setup.device)):
        log.info("Memory is short, so activations are recomputed.")
        trainable, budget = replace(trainable, recompute=True), min(length, token_budget(setup.device))
        check = self_check(trainable, probes, setup.bf16, length)
    if check.note:
        log.info("Training on the %s path in %s: %s.", check.path, check.precision, check.note)
    rate = recipe.learning_rate or default_rate(trainable, tokenizer, recipe.plan)
    speed = fit(
        Gradients(trainable, units, check, budget), recipe.plan, rate, f"training {label}", checkpoint
    )
    recipe = replace(recipe, learning_rate=rate)
    store.write_json(stage / "training.json", TrainingLog(recipe, check, setup.device.type, speed))
    return trainable.model


def _score(stage: Path, setup: Setup, model: Model, paired: bool, corpora: Corpora, label: str) -> None:
    base = setup.load_base() if paired else None
    for name, examples in corpora.items():
        score_pair(model, base, examples, f"scoring {label} on {name}").save(stage / f"{name}.safetensors")


def _inputs(corpora: Corpora) -> dict[str, str]:
    return {name: fingerprint([examples]) for name, examples in corpora.items()}
