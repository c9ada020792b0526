import os
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from leakgauge.commands.config import resolve
from leakgauge.errors import UsageError
from leakgauge.options import ModelAudit, option
from leakgauge.workflow.read import Source, load

if TYPE_CHECKING:
    from leakgauge.reporting.audit_result import AuditResult

ARGUMENTS = ("model", "--members", "--non-members", "--config")


class CommandOptions(ModelAudit):
    fixed = frozenset({"model"})
    out: Path = option(Path("leakgauge-audit"), "folder for the report")
    canaries: Path | None = option(None, "folder that `plant` wrote, in place of members and non-members")


def audit(
    model: str | os.PathLike[str],
    members: Source | None = None,
    non_members: Source | None = None,
    **keywords: Any,
) -> "AuditResult":
    """Attack a model that was trained anywhere. Give its members and non-members, or `canaries`."""
    options = resolve(CommandOptions, keywords)
    sides = [side for side in (members, non_members) if side is not None]
    if len(sides) != (0 if options.canaries else 2):
        raise UsageError("give both --members and --non-members, or else --canaries")
    if sides and any(keywords.get(claim) is not None for claim in ("epsilon", "noise_multiplier")):
        raise UsageError(
            "only --canaries can test a claim, since the bound needs a fair coin for each record"
        )
    real = [load(side, options, options.label) for side in sides]
    from leakgauge.models.tasks import CLASSIFY
    from leakgauge.workflow.audits.classifier import audit_classifier
    from leakgauge.workflow.audits.model import audit_canaries, audit_members
    from leakgauge.workflow.audits.target import open_target

    if options.canaries:
        return audit_canaries(os.fspath(model), options.canaries, options, options.out)
    target = open_target(os.fspath(model), options.base)
    if target.own.task is not CLASSIFY:
        return audit_members(
            target, replace(real[0], labels=None), replace(real[1], labels=None), options, options.out
        )
    if not options.label:
        raise UsageError("this model is a classifier; name the column of its records' classes with --label")
    return audit_classifier(target, real[0], real[1], options, options.out)
