"""LLM-SIED's specification: the policy is stored before training, and a folder forgets none that it had."""

from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Literal

from leakgauge import store
from leakgauge.reporting.dossier import policy_of
from leakgauge.reporting.evidence import Change, Policy, Product, Specification
from leakgauge.settings import Settings
from leakgauge.store import RunFolder


@dataclass(frozen=True)
class _Entry:
    policy: Policy | None  # None stands for gauges that were read before any policy was stored
    time: str
    trained: bool  # or only planned


@dataclass(frozen=True)
class _History:
    entries: list[_Entry]
    format_version: int = store.FORMAT_VERSION


def fix_policy(
    folder: RunFolder, settings: Settings, product: Product, command: Literal["plan", "run", "train"]
) -> Specification:
    policy, path = policy_of(settings, product, gated=command != "train"), folder.private / "policies.json"
    now, trains = datetime.now(UTC).isoformat(timespec="seconds"), command != "plan"
    if path.exists():
        entries = store.read_versioned(path, _History).entries
    else:
        entries = [_Entry(None, now, True)] * any(folder.private.glob("stages/gauges-*"))
    if not any((entry.policy, entry.trained) == (policy, trains) for entry in entries):
        store.write_json(path, _History([*entries, _Entry(policy, now, trains)]))
    changes: dict[tuple[str, str], Change] = {}
    # A value that was trained under comes last, so that it wins over the same value in a plan.
    for entry in sorted(entries, key=lambda entry: entry.trained):
        for name, before in vars(entry.policy or policy).items():
            if before != (after := getattr(policy, name)):
                changes[name, str(before)] = Change(name, _shown(before), _shown(after), entry.trained)
    return Specification(
        policy, store.digest(policy), all(e.policy for e in entries), tuple(changes.values())
    )


def _shown(value: object) -> str:
    return ", ".join(map(str, value)) if isinstance(value, tuple) else "none" if value is None else str(value)
