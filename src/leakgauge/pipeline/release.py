"""LLM-SIED's dissemination. Beside the product, `release/` gets only what is rendered from the evidence."""

from collections.abc import Callable
from pathlib import Path

from leakgauge import store
from leakgauge.reporting.bom import bill_of_materials
from leakgauge.reporting.evidence import Evidence, Manifest, Statement, schema
from leakgauge.store import RunFolder

MANIFEST = "manifest.json"


def settle(
    folder: RunFolder, evidence: Evidence, model_digest: str, fill: Callable[[Path], object]
) -> str | None:
    """Publishes what `fill` writes and returns the release's fingerprint; or, with no pass, withdraws."""
    from leakgauge.reporting.page import render_card, render_evidence

    rung, made = evidence.dissemination.released_rung, evidence.implementation
    if rung is None:
        if folder.release.exists():
            folder.withdraw()
        return None
    base = {"name": made.base_model, "revision": made.revision}

    def build(stage: Path) -> None:
        fill(stage)
        product = store.digests(stage)
        store.write_json(
            stage / "guarantee.json",
            Statement(store.FORMAT_VERSION, evidence.guarantee, rung, base, model_digest),
        )
        store.write_json(stage / "report.json", evidence)
        store.write_json(stage / "report.schema.json", schema())
        store.write_json(stage / "bom.cdx.json", bill_of_materials(evidence, product))
        store.write_text(stage / "report.html", render_evidence(evidence))
        store.write_text(stage / "README.md", render_card(evidence))
        documents = {path.name: store.digest_file(path) for path in stage.iterdir() if path.is_file()}
        store.write_json(stage / MANIFEST, Manifest(dict(sorted((product | documents).items()))))

    folder.publish(build)
    return store.digest_file(folder.release / MANIFEST)
