import os
from pathlib import Path
from typing import Any

from leakgauge.commands.config import resolve
from leakgauge.errors import LeakgaugeError
from leakgauge.options import Name, Options, option
from leakgauge.release.verify import release_folder, sound_release
from leakgauge.reporting.results import ExportResult

ARGUMENTS = ("release",)


class CommandOptions(Options):
    out: Path = option(..., "new folder for the model")
    base: Name | None = option(None, "where the base model is now, if it is a folder that has moved")


def export(release: str | os.PathLike[str], **keywords: Any) -> ExportResult:
    """Verify a release, and write its model whole, with its tokenizer and its evidence."""
    options, root = resolve(CommandOptions, keywords), release_folder(Path(release))
    fingerprint = sound_release(root).fingerprint
    if not (root / "model").is_dir():
        raise LeakgaugeError(f"{root} holds synthetic text, and no model to export")
    if options.out.exists() and (options.out.is_file() or any(options.out.iterdir())):
        raise LeakgaugeError(f"{options.out} is in use; give a new folder as --out")
    if options.out.resolve().is_relative_to(root.resolve()):
        raise LeakgaugeError("--out lies inside the release, which would then no longer verify")
    from leakgauge.workflow.export import export_model

    return export_model(root, options.out, options.base, fingerprint)
