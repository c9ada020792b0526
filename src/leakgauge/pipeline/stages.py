"""The slow or random parts of a run. Each is stored under its inputs, so it happens once."""

import shutil
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from safetensors.numpy import load_file, save_file

from leakgauge import store
from leakgauge.auditing import extraction
from leakgauge.auditing.findings import Extraction
from leakgauge.auditing.sample import Sample
from leakgauge.data.identifiers import Identifier
from leakgauge.errors import LeakgaugeError
from leakgauge.lm.encode import Example, encode
from leakgauge.lm.load import Model, load_tuned
from leakgauge.lm.score import score_pair
from leakgauge.lm.stats import Passes, TokenStats, load_passes
from leakgauge.pipeline.prepare import Job, Setup, Units, fingerprint
from leakgauge.privacy import queries
from leakgauge.privacy.budget import Guarantee
from leakgauge.progress import log
from leakgauge.reporting.results import Design
from leakgauge.store import RunFolder
from leakgauge.training.loop import MOMENTUM, Gradients, fit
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


@dataclass(frozen=True)
class Tuned:
    """A model to score."""

    name: str
    digest: str
    paired: bool = True  # beside its base model


@dataclass(frozen=True)
class Statement:
    """`guarantee.json`. It holds only what follows from the options and the noised answers."""

    format_version: int
    guarantee: Guarantee
    released_rung: int
    base_model: dict[str, str]
    model_digest: str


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
        model = fit_model(stage, job, job.load_base(), units, recipe, label, checkpoint(stage))
        # Not in `fit_model`: a baseline that diverges must not stop the run, or it would decide the release.
        if not all(weight.sum().isfinite() for weight in model.parameters() if weight.requires_grad):
            raise LeakgaugeError("training diverged; lower --learning-rate")
        # Left to decide, PEFT asks the hub whether the vocabulary has changed.
        model.save_pretrained(stage / "model", **({"save_embedding_layers": False} if recipe.lora_r else {}))
        (stage / "model" / "README.md").unlink(missing_ok=True)  # PEFT's unfilled template
        job.base.tokenizer.save_pretrained(stage / "model")

    stage = folder.stage("model", (job.model_inputs, fingerprint(units), recipe), build)
    checkpoint(stage).unlink(missing_ok=True)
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
    """Trained and scored in memory: these weights never reach the disk."""

    def build(stage: Path) -> None:
        model = fit_model(stage, setup, setup.load_base(), units, recipe, name)
        _score(stage, setup, model.merge_and_unload() if recipe.lora_r else model, paired, corpora, name)

    return folder.stage(
        name, (setup.model_inputs, fingerprint(units), recipe, _inputs(corpora), paired), build
    )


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
    seed = setup.settings.seed

    def outcomes(stats: TokenStats, weights: str, load: Callable[[], Model]) -> dict[str, extraction.Outcome]:
        def build(stage: Path) -> None:
            found = extraction.probe(load(), sample, named, probes, seed, setup.base.fitted(2048))
            save_file(found, stage / "outcomes.safetensors")

        found = {"recitation": extraction.recited(stats, sample)}
        if probes:
            inputs = (setup.base.revision, weights, fingerprint(sample.units), sample.member.tolist(), named)
            stored = load_file(folder.stage("probes", (inputs, probes, seed), build) / "outcomes.safetensors")
            found |= {name: stored[name] for name in sorted(stored, reverse=True)}
        return found

    target = outcomes(passes.target, tuned.digest, lambda: load_tuned(setup.base, tuned.name, setup.device))
    base = outcomes(passes.base, setup.base.revision, setup.load_base) if tuned.paired else None
    return extraction.compare(target, base, sample.member)


def read_passes(stage: Path, corpus: str) -> Passes:
    return load_passes(stage / f"{corpus}.safetensors")


def read_log(stage: Path) -> TrainingLog:
    return store.read_json(stage / "training.json", TrainingLog)


def release(folder: RunFolder, job: Job, trained: Trained, guarantee: Guarantee, rung: int) -> Path:
    base = {"name": job.base.name, "revision": job.base.revision}
    statement = Statement(store.FORMAT_VERSION, guarantee, rung, base, trained.digest)

    def build(stage: Path) -> None:
        shutil.copytree(trained.folder, stage / "model")
        store.write_json(stage / "guarantee.json", statement)

    folder.publish(build)
    return folder.release


def fit_model(
    stage: Path,
    setup: Setup,
    model: Model,
    units: Units,
    recipe: Recipe,
    label: str,
    checkpoint: Path | None = None,
    for_canaries: bool = False,
) -> Model:
    tokenizer, length = setup.base.tokenizer, setup.max_length
    trainable = make_trainable(model, recipe.lora_r, recipe.seed, head=for_canaries)
    rows = len(
        model.get_output_embeddings().weight
    )  # the canary check's head is narrower than the vocabulary
    probes = [replace(probe, ids=probe.ids % rows) for probe in encode(PROBES, tokenizer, length)]
    check = self_check(trainable, probes, setup.bf16, length)
    if check.note:
        log.info("Training on the %s path in %s: %s.", check.path, check.precision, check.note)
    rate = recipe.learning_rate or default_rate(trainable, tokenizer, recipe.plan)
    # Momentum lets the first steps outweigh the last, and so hides part of what the mechanism released.
    momentum = 0.0 if for_canaries else MOMENTUM
    speed = fit(
        Gradients(trainable, units, check), recipe.plan, rate, f"training {label}", checkpoint, momentum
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
