"""LLM-SIED's specification: the policy is stored before training, and a folder forgets none that it had."""

from dataclasses import dataclass
from datetime import UTC, datetime

from leakgauge import storage
from leakgauge.options import Gated, Spending, Synthesis
from leakgauge.privacy.noised import Declared
from leakgauge.release.evidence import Change, Policy, Specification
from leakgauge.session.folder import RunFolder

DECLARED = ("purpose", "recipients", "legal_basis", "data_origin")
_ATTACKS = {
    "membership": "Membership inference",
    "canaries": "The training's own noise, by canaries",
    "recitation": "Recitation of training text",
    "extraction": "Extraction from free samples, and of identifiers",
}
TEXT_ATTACKS = {
    "text": "Membership and copies in the synthetic text",
    "fine_tuned": "A model tuned on the synthetic text",
    "echo": "Canaries' echoes in synthetic text",
}
ATTACKS = _ATTACKS | TEXT_ATTACKS
CLASSIFIER_ATTACKS = ("membership", "canaries")  # it writes no text


@dataclass(frozen=True)
class _Entry:
    policy: Policy | None  # None stands for gauges that an early version read with no policy stored
    time: str
    trained: bool  # or only planned


@dataclass(frozen=True)
class _History:
    entries: list[_Entry]
    format_version: int = storage.FORMAT_VERSION


def policy_of(options: Spending, text: bool) -> Policy:
    gated = options if isinstance(options, Gated) else None
    planned = dict.fromkeys(_ATTACKS, True) | {"extraction": gated.probes > 0} if gated else {}
    if text and isinstance(options, Synthesis):
        planned = planned if options.tunes else {"membership": True}  # the others need a tuned model
        planned |= {"text": True, "fine_tuned": options.fine_tune_attack, "echo": options.echo}
    if options.classifies:
        planned = dict.fromkeys(CLASSIFIER_ATTACKS, True)
    ladder = gated.ladder if gated else None
    return Policy(
        "synthetic text" if text else "classifier" if options.classifies else "model",
        options.purpose,
        options.recipients,
        options.legal_basis,
        options.data_origin,
        options.unit,
        options.epsilon if options.given("epsilon") or not ladder else None,
        ladder,
        options.delta,
        options.budget,
        options.public_count,
        gated.max_advantage if gated else None,
        gated.min_gain if gated else None,
        tuple(name for name in planned if planned[name]),
    )


def store_policy(
    folder: RunFolder, options: Spending, text: bool, trains: bool = True
) -> Declared[Specification]:
    policy = policy_of(options, text)
    path, now = folder.private / "policies.json", datetime.now(UTC).isoformat(timespec="seconds")
    entries = storage.read_versioned(path, _History).entries if path.exists() else []
    if not any((entry.policy, entry.trained) == (policy, trains) for entry in entries):
        storage.write_json(path, _History([*entries, _Entry(policy, now, trains)]))
    changes: dict[tuple[str, str], Change] = {}
    # A value that was trained under comes last, so that it wins over the same value in a plan.
    for entry in sorted(entries, key=lambda entry: entry.trained):
        for name, before in vars(entry.policy or policy).items():
            if before != (after := getattr(policy, name)):
                changes[name, str(before)] = Change(name, _shown(before), _shown(after), entry.trained)
    stored_before = all(entry.policy for entry in entries)
    # Not today's, or a repeat would change the release and void its signature.
    first = next((each.time for each in entries if (each.policy, each.trained) == (policy, trains)), now)
    declared = options.operator, options.data_name, first.partition("T")[0]
    return Declared(
        Specification(policy, storage.digest(policy), stored_before, tuple(changes.values()), *declared)
    )


def _shown(value: object) -> str:
    return ", ".join(map(str, value)) if isinstance(value, tuple) else "none" if value is None else str(value)
