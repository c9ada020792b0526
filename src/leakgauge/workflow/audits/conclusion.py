"""What audits of models and of text share: the checks on their two files, and the result."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from leakgauge.auditing.controls import duplicates
from leakgauge.auditing.findings import CanaryFindings, Controls, Extraction, Membership
from leakgauge.auditing.sample import Sample
from leakgauge.data.shapes import Data
from leakgauge.errors import LeakgaugeError
from leakgauge.options import Judging
from leakgauge.release.contents import versions
from leakgauge.reporting import verdicts
from leakgauge.reporting.audit_result import AuditResult

LEAST_UNITS = 20  # a side
_MOST_SHARED = 0.2  # of the non-members' records; real text repeats less, so more means a mix-up


def check_files(members: Data, others: Data) -> None:
    if members.shape != others.shape:
        raise LeakgaugeError(f"the members are {members.shape}, but the non-members are {others.shape}")
    if both := set(members.people or ()) & set(others.people or ()):
        raise LeakgaugeError(f"the files overlap: {len(both):,} user(s) are both members and non-members")


def check_sample(sample: Sample, unit: str) -> None:
    members, others = int(sample.member.sum()), int((~sample.member).sum())
    if min(members, others) < LEAST_UNITS:
        raise LeakgaugeError(
            f"an audit needs at least {LEAST_UNITS} {unit}s a side, and about 1,000 to pass; "
            f"there are {members} members and {others} non-members"
        )
    shared, records = int(duplicates(sample).sum()), int((~sample.member[sample.owner]).sum())
    if shared > _MOST_SHARED * records:
        raise LeakgaugeError(
            f"the files overlap: {shared:,} of {records:,} non-members' records are also "
            "among the members. Non-members must be text that the model was never trained on"
        )


def file_notes(inside: Sequence[str], outside: Sequence[str], person_column: str | None) -> list[str]:
    notes = [*(f"Members: {note}" for note in inside), *(f"Non-members: {note}" for note in outside)]
    if person_column:
        notes.append(f"The column {person_column[:40]!r} looks like a person's id; --user audits people.")
    return notes


def conclude(
    subject: Literal["model", "classifier", "text"],
    names: tuple[str, str | None],
    membership: Membership,
    member: NDArray[np.bool_],
    unit: str,
    options: Judging,
    report: Path,
    notes: Sequence[str],
    checked: Controls | None = None,
    extracted: dict[str, Extraction] | None = None,
    planted: CanaryFindings | None = None,
    **stated: Any,
) -> AuditResult:
    """`names` holds what was audited and its base model. `stated` adds to the settings that are shown."""
    confounded, extracted = checked is not None and checked.confounded, extracted or {}
    leaks = membership.detection.detected or any(attack.leak for attack in extracted.values())
    result = AuditResult(
        verdict="inconclusive",
        summary=(),
        leak_detected=leaks and not confounded,
        confounded=confounded,
        attacks=membership.attacks,
        advantage=membership.advantage,
        detection=membership.detection,
        controls=checked,
        extraction=extracted,
        canaries=planted,
        model=names[0],
        base=names[1],
        unit=unit,
        members=int(member.sum()),
        non_members=int((~member).sum()),
        notes=tuple(notes),
        report=report,
        settings=options.model_dump(mode="json") | stated,
        versions=versions(),
        subject=subject,
    )
    verdict, summary = verdicts.judge_audit(result, options.max_advantage)
    return replace(result, verdict=verdict, summary=summary)
