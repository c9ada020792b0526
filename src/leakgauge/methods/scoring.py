"""Stored passes of a model over records, and stored extraction attacks. All of it is confidential."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from safetensors.numpy import load_file, save_file

from leakgauge.auditing import excess, extraction
from leakgauge.auditing.findings import Extraction
from leakgauge.auditing.sample import Sample
from leakgauge.data.identifiers import Identifier
from leakgauge.methods.setup import Setup
from leakgauge.methods.tuning import fit_model
from leakgauge.models.adapters import load_tuned, merged, without_adapter
from leakgauge.models.encode import Example, Units, fingerprint
from leakgauge.models.score import score_pair
from leakgauge.models.stats import Passes, TokenStats, load_passes
from leakgauge.models.types import Model
from leakgauge.session.folder import Key, RunFolder
from leakgauge.training.recipe import Recipe, Trained

Corpora = Mapping[str, Sequence[Example]]


@dataclass(frozen=True)
class Tuned:
    """A model to score."""

    name: str
    digest: str
    paired: bool = True  # beside its base model
    ours: bool = False  # then an adapter has left its base model's weights as they were

    @classmethod
    def of(cls, trained: Trained) -> "Tuned":
        return cls(str(trained.folder), trained.digest, ours=True)


def passes_of(
    folder: RunFolder,
    setup: Setup,
    tuned: Tuned,
    examples: Sequence[Example],
    label: str,
    for_gauges: bool = False,
) -> Passes:
    """Of a model as it is read back from its files."""

    def build(stage: Path) -> None:
        model = load_tuned(setup.base, tuned.name, setup.device)
        _score(stage, setup, model, tuned.paired, {"records": examples}, label, for_gauges, tuned.ours)

    key: Key = {
        "base": setup.base.identity,
        "model": tuned.digest,
        "paired": tuned.paired,
        "records": fingerprint([examples]),
        "for gauges": for_gauges,
    }
    return read_passes(folder.stage("passes", key, build))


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
        model = fit_model(stage, setup, setup.load_base(), units, recipe, name, folder.checkpoint(stage))
        _score(stage, setup, merged(model) if recipe.lora_r else model, paired, corpora, name, ours=True)

    key: Key = {
        **setup.key,
        **_key(corpora),
        "units": fingerprint(units),
        "recipe": recipe.key,
        "paired": paired,
    }
    return folder.stage(name, key, build)


def extract(
    folder: RunFolder,
    setup: Setup,
    tuned: Tuned,
    sample: Sample,
    passes: Passes,
    named: Sequence[Sequence[Identifier]],
    probes: int,
) -> dict[str, Extraction]:
    seed, secrets = setup.options.seed, cache(lambda: extraction.secrets_of(sample, named))
    key: Key = {
        "base": setup.base.identity,
        "units": fingerprint(sample.units),
        "members": sample.member.tolist(),
        "identifiers": [[(each.kind, each.value) for each in unit] for unit in named],
        "probes": (probes, seed),
    }

    def outcomes(
        stats: TokenStats, digest: str | None, load: Callable[[], Model]
    ) -> dict[str, excess.Outcome]:
        def build(stage: Path) -> None:
            probed = extraction.probe(load(), sample, secrets(), probes, seed, setup.base.fitted(2048))
            save_file(probed, stage / "outcomes.safetensors")

        stored = {}
        if probes:
            stored = load_file(
                folder.stage("probes", {**key, "model": digest}, build) / "outcomes.safetensors"
            )
        return {"recitation": extraction.recited(stats, sample)} | dict(sorted(stored.items(), reverse=True))

    target = outcomes(passes.target, tuned.digest, lambda: load_tuned(setup.base, tuned.name, setup.device))
    base = outcomes(passes.base, None, setup.load_base) if tuned.paired else None
    return excess.compare(target, base, sample)


def read_passes(stage: Path, corpus: str = "records") -> Passes:
    return load_passes(stage / f"{corpus}.safetensors")


def _score(
    stage: Path,
    setup: Setup,
    model: Model,
    paired: bool,
    corpora: Corpora,
    label: str,
    for_gauges: bool = False,
    ours: bool = False,
) -> None:
    base = ((ours and without_adapter(model)) or setup.load_base()) if paired else None
    for name, examples in corpora.items():
        score_pair(model, base, examples, f"scoring {label}", for_gauges).save(stage / f"{name}.safetensors")


def _key(corpora: Corpora) -> dict[str, str]:
    return {name: fingerprint([examples]) for name, examples in corpora.items()}
