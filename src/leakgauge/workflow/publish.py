"""LLM-SIED's dissemination. `release/` is written from a `Release`, and from nothing else."""

import shutil
from pathlib import Path

from leakgauge import storage
from leakgauge.data.synthetic import write_synthetic
from leakgauge.release.bom import bill_of_materials
from leakgauge.release.contents import BaseModel, Release
from leakgauge.release.evidence import MANIFEST, Manifest, Statement, schema
from leakgauge.reporting.page import render_card, render_evidence
from leakgauge.session.folder import RunFolder


def publish(folder: RunFolder, release: Release) -> str | None:
    """Returns the release's fingerprint; or, with no pass, withdraws any earlier release."""
    evidence, base = release.evidence, release.base.value
    if (rung := evidence.dissemination.released_rung) is None:
        if folder.release.exists():
            folder.withdraw()
        return None
    trained, text = (
        release.models[rung].value if release.models else None,
        release.text.value if release.text else None,
    )

    def build(stage: Path) -> None:
        model_digest = trained.digest if trained else ""
        if text:
            write_synthetic(text.records, text.layout, stage, text.cells)
        elif trained:
            _copy_model(trained.folder, stage / "model", base)
            model_digest = storage.digest_folder(stage / "model")
        product = storage.digests(stage)
        statement = Statement(
            storage.FORMAT_VERSION, evidence.guarantee, rung, evidence.implementation.named_base, model_digest
        )
        storage.write_json(stage / "guarantee.json", statement)
        storage.write_json(stage / "report.json", evidence)
        storage.write_json(stage / "report.schema.json", schema())
        storage.write_json(stage / "bom.cdx.json", bill_of_materials(evidence, product))
        storage.write_text(stage / "report.html", render_evidence(evidence))
        storage.write_text(stage / "README.md", render_card(evidence))
        documents = {path.name: storage.digest_file(path) for path in stage.iterdir() if path.is_file()}
        storage.write_json(stage / MANIFEST, Manifest(dict(sorted((product | documents).items()))))

    folder.publish(build)
    return storage.digest_file(folder.release / MANIFEST)


def _copy_model(source: Path, target: Path, base: BaseModel) -> None:
    """The copies' modes follow the umask. An adapter names its base model where that is now."""
    for name in (path.relative_to(source) for path in source.rglob("*") if path.is_file()):
        if not storage.is_clutter(name):
            (target / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(source / name, target / name)
    if (config := target / "adapter_config.json").exists():
        pinned = {"base_model_name_or_path": base.name, "revision": base.commit}
        storage.write_json(config, storage.read_json(config, dict[str, object]) | pinned)
