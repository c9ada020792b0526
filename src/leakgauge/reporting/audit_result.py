"""The result of `audit` and of `audit-text`."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from leakgauge.auditing.detection import Detection
from leakgauge.auditing.findings import (
    CanaryFindings,
    Controls,
    Extraction,
)
from leakgauge.auditing.gates import Verdict
from leakgauge.auditing.statistics import AttackResult, Estimate
from leakgauge.reporting import wording
from leakgauge.reporting.results import Result, table
from leakgauge.reporting.wording import interval
from leakgauge.storage import FORMAT_VERSION


@dataclass(frozen=True, repr=False)
class AuditResult(Result):
    verdict: Verdict
    summary: tuple[str, ...]
    leak_detected: bool
    confounded: bool
    attacks: dict[str, AttackResult]
    advantage: Estimate
    detection: Detection
    controls: Controls | None  # canaries need none: coins chose their sides
    extraction: dict[str, Extraction]
    canaries: CanaryFindings | None
    model: str
    base: str | None
    unit: str
    members: int
    non_members: int
    notes: tuple[str, ...]
    report: Path
    settings: dict[str, Any]
    versions: dict[str, str]
    subject: Literal["model", "classifier", "text"] = "model"  # what `model` names
    format_version: int = FORMAT_VERSION

    def lines(self) -> list[str]:
        return [
            *self.attack_lines(),
            *wording.verdict_lines(self.verdict, self.summary),
            f"Report: {self.report}",
        ]

    def attack_lines(self) -> list[str]:
        rows = [
            (wording.ATTACK_NAMES[name], interval(attack.auc), interval(attack.tpr_at_1pct))
            for name, attack in self.attacks.items()
        ]
        notes = list(self.notes)
        if controls := self.controls:
            rows += [
                (f"Control: {wording.CONTROL_NAMES[name].lower()}", interval(auc), "")
                for name, auc in controls.aucs.items()
            ]
            notes += [wording.copies_line(controls)] * bool(controls.duplicates + controls.near_duplicates)
        lines = [table(rows, ("Attack", "AUC", "True positives at 1% false")), ""]
        if self.extraction:
            rows = [
                (
                    wording.EXTRACTION_NAMES[name] + " (leak)" * attack.leak,
                    wording.hits(attack.members),
                    wording.hits(attack.non_members),
                )
                for name, attack in self.extraction.items()
            ]
            lines += [table(rows, ("Extraction", "Members", "Non-members")), ""]
        if canaries := self.canaries:
            notes += [wording.exposure_line(canaries)] + [wording.canary_line(canaries)] * (
                canaries.claim is None
            )
        return [*lines, *notes]
