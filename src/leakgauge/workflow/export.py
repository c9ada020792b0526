"""`export`: a released model as one folder that plain transformers and model servers load."""

import shutil
from dataclasses import replace
from pathlib import Path

import torch

from leakgauge import storage
from leakgauge.data.general import general_text
from leakgauge.errors import LeakgaugeError
from leakgauge.models.adapters import load_tuned
from leakgauge.models.base import Base
from leakgauge.models.load import load_model
from leakgauge.models.types import Model
from leakgauge.models.weight_types import in_float32
from leakgauge.privacy.precision import full_precision
from leakgauge.reporting.results import ExportResult
from leakgauge.workflow.audits.target import open_target

_MOST_DIFFERENCE = 0.01  # in a log-probability; float32's own rounding stays well below it
_HOST = torch.device("cpu")  # a large model's float32 form seldom fits its card


@full_precision()
def export_model(root: Path, out: Path, base_name: str | None, fingerprint: str | None) -> ExportResult:
    target = open_target(str(root), base_name, base_needed=False)
    base = replace(target.base or target.own, tokenizer=target.own.tokenizer)
    if target.adapter and target.statement and base.revision != target.statement.base_model["revision"]:
        raise LeakgaugeError(f"{base.name!r} is not the model that was tuned; give the original as --base")
    released = load_tuned(base, target.own.name, _HOST, merge=False)
    expected, partial = _scores(released, base), out.with_name(f"{out.name}.partial")
    partial.mkdir(parents=True)
    with storage.writing(partial):
        shutil.copytree(root, partial / "release")
        shutil.copytree(
            root / "model", partial, ignore=shutil.ignore_patterns("adapter_*"), dirs_exist_ok=True
        )
        if target.adapter:
            in_float32(released).merge_and_unload().save_pretrained(partial)
            for own in (root / "model").glob("generation_config.json"):  # in place of the base model's
                shutil.copy(own, partial)
        del released
        exported = load_model(str(partial), _HOST, like=replace(base, quantize=None))
        if not (difference := float((_scores(exported, base) - expected).abs().max())) <= _MOST_DIFFERENCE:
            raise LeakgaugeError(
                f"merging would change the model (a log-probability by {difference:.2g}), so the evidence "
                "would not hold for it. Nothing was written. Serve the adapter beside its base model"
            )
        del exported
        storage.write_text(partial / "README.md", _CARD.format(fingerprint=fingerprint))
    storage.rename(partial, out)
    return ExportResult(out, fingerprint, difference)


@torch.inference_mode()
def _scores(model: Model, base: Base) -> torch.Tensor:
    examples = base.task.examples(general_text()[:4], base.tokenizer, base.fitted(48))
    return (
        torch.cat([base.task.logits(model, example) for example in examples]).log_softmax(-1).clamp(min=-30)
    )


_CARD = """# A differentially private model, ready to serve

This is the model of the release in `release/`, with any adapter merged into its base model.
That release's fingerprint is {fingerprint}, and `release/report.html` has its evidence.
`leakgauge verify release` checks that folder, and not the merged weights beside it.
"""
