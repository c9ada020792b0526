import os
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from leakgauge.commands.config import resolve
from leakgauge.errors import UsageError
from leakgauge.options import Name, TextAttacks, option
from leakgauge.workflow.read import Source, load, load_synthetic

if TYPE_CHECKING:
    from leakgauge.reporting.audit_result import AuditResult

ARGUMENTS = ("synthetic", "--references", "--members", "--non-members", "--config")


class CommandOptions(TextAttacks):
    fixed = frozenset({"steps", "batch_size", "learning_rate", "quantize", "target_modules", "device_memory"})
    out: Path = option(Path("leakgauge-audit-text"), "folder for the report")
    canaries: Path | None = option(None, "folder that `plant --echo` wrote, in place of the two real files")
    encoder: Name | None = option(None, "sentence encoder (default: none, or a small one with --canaries)")


def audit_text(
    synthetic: Source,
    members: Source | None = None,
    non_members: Source | None = None,
    references: Sequence[Source] = (),
    **keywords: Any,
) -> "AuditResult":
    """Attack synthetic text from any generator. Give its members and non-members; or `canaries`, the folder
    that `plant --echo` wrote, with the reference generators' text in order.
    """
    options = resolve(CommandOptions, keywords)
    sides = [side for side in (members, non_members) if side is not None]
    if len(sides) != (0 if options.canaries else 2) or (references and sides):
        raise UsageError("give both --members and --non-members, or else --canaries and its --references")
    if isinstance(references, str | os.PathLike):
        raise UsageError("references should be a list, with one entry for each reference generator")
    corpora = [load_synthetic(source, options) for source in (synthetic, *references)]
    real = [load(side, options) for side in sides]
    name = os.fspath(synthetic) if isinstance(synthetic, str | os.PathLike) else "the given records"
    from leakgauge.workflow.audits.text import audit_files, audit_planted

    if options.canaries:
        return audit_planted(name, corpora, options.canaries, options, options.out)
    return audit_files(name, corpora[0], real[0], real[1], options, options.out)
