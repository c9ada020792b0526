"""`verify`: what anyone can check from a release alone, with no private data and no PyTorch."""

import math
import os
from collections.abc import Iterator
from pathlib import Path

from scipy import special

from leakgauge import store
from leakgauge.errors import LeakgaugeError, UsageError
from leakgauge.pipeline.release import MANIFEST
from leakgauge.privacy import accounting
from leakgauge.privacy.budget import Guarantee
from leakgauge.privacy.plan import Event, LabelPlan
from leakgauge.reporting.evidence import Evidence, Manifest, Statement
from leakgauge.reporting.results import VerifyResult

_SLACK = 1e-4  # relative, for another machine's rounding
_CANNOT_PROVE = (
    "that the training really ran as recorded: nothing in a release can show that its noise was drawn",
    "that the gauges were read honestly, or that the unit of privacy fits the data",
    "what other releases from the same people have spent",
    "who made it: anyone can write a new manifest, so compare the fingerprint with the signed one",
)


def verify(release: str | os.PathLike[str], fingerprint: str | None = None) -> VerifyResult:
    """Check a release's digests and recompute its epsilon. A run folder stands for its release."""
    root = Path(release, "release") if store.is_run_folder(Path(release)) else Path(release)
    if not any((root / name).is_file() for name in (MANIFEST, "guarantee.json")):
        raise LeakgaugeError(f"{root} is not a release: it has no {MANIFEST} and no guarantee.json")
    problems: list[str] = []
    listed = (root / MANIFEST).is_file()
    own = store.digest_file(root / MANIFEST) if listed else None
    if fingerprint is not None and fingerprint.strip().lower() != own:
        problems.append("The fingerprint is not the one that was given.")
    manifest = _read(root / MANIFEST, Manifest, problems) if listed else None
    if manifest:
        problems += _check_files(root, manifest)
    elif not listed and (root / "report.json").exists():
        problems.append(f"{MANIFEST} is missing.")
    statement, epsilon = _read(root / "guarantee.json", Statement, problems), None
    if statement:
        try:
            epsilon = _recompute(statement.guarantee, problems)
        except UsageError as error:
            problems.append(f"The recorded plan cannot be priced: {error}.")
        if not listed and store.digest_folder(root / "model") != statement.model_digest:
            problems.append("The files in model/ are not the ones that were released.")
        if listed and (evidence := _read(root / "report.json", Evidence, problems)):
            problems += _check_report(evidence, statement)
    return VerifyResult(
        "fail" if problems else "pass" if listed else "inconclusive",
        tuple(problems),
        len(manifest.files) if manifest else 0,
        own,
        statement.guarantee if statement else None,
        epsilon,
        _CANNOT_PROVE,
    )


def _read[T](path: Path, kind: type[T], problems: list[str]) -> T | None:
    try:
        return store.read_versioned(path, kind)
    except (store.Damaged, UsageError, OSError):
        problems.append(f"{path.name} cannot be read.")
        return None


def _check_files(root: Path, manifest: Manifest) -> Iterator[str]:
    """Only files that are found are opened, so a manifest cannot point outside the release."""
    entries = {path.relative_to(root).as_posix(): path for path in root.rglob("*")}
    found = {name: path for name, path in entries.items() if path.is_symlink() or not path.is_dir()}
    for name in sorted({*found, *manifest.files} - {MANIFEST}):
        if name not in found:
            yield f"{name!r} is missing."
        elif name not in manifest.files:
            yield f"{name!r} was added."
        elif not found[name].is_file() or store.digest_file(found[name]) != manifest.files[name]:
            yield f"{name!r} was changed."


def _recompute(guarantee: Guarantee, problems: list[str]) -> float:
    """From the noise and the sampling alone. No recorded epsilon is taken on trust."""
    total, delta = 0.0, guarantee.delta
    if count := guarantee.count:
        total += accounting.gaussian_epsilon(
            count.noise_multiplier / math.sqrt(max(count.readings, 1)), count.delta
        )
        delta -= count.delta
    if labels := guarantee.labels:
        total += accounting.gaussian_epsilon(labels.noise_multiplier, labels.delta - _lone_label(labels))
        delta -= labels.delta
    events: list[Event] = [
        part.event for part in (*(r.plan for r in guarantee.rungs), guarantee.gauges) if part
    ]
    if not guarantee.rungs or (guarantee.gauges and guarantee.gauges.rungs < len(guarantee.rungs)):
        raise UsageError("it lacks a model or a model's gauges")
    total += accounting.epsilon(events, delta)
    if not total <= guarantee.epsilon * (1 + _SLACK):
        problems.append(f"The plan costs epsilon {total:.4g}, but {guarantee.epsilon:.4g} is claimed.")
    for number, rung in enumerate(guarantee.rungs, 1):
        proved = accounting.proved_bounds([rung.plan.event], delta)
        if not all(
            vars(proved)[name] <= claimed * (1 + _SLACK) for name, claimed in vars(rung.proved).items()
        ):
            problems.append(f"Model {number} is claimed to be more private than its plan proves.")
        if guarantee.unit == "user" and not rung.plan.method:
            problems.append(f"Model {number} protects records, but users are claimed.")
    return total


def _lone_label(plan: LabelPlan) -> float:
    """The chance that one unit's own label passes the threshold."""
    return (
        0.0 if plan.threshold is None else float(special.ndtr((1 - plan.threshold) / plan.noise_multiplier))
    )


def _check_report(evidence: Evidence, statement: Statement) -> Iterator[str]:
    specification, guarantee, rung = evidence.specification, statement.guarantee, statement.released_rung
    policy, judged = specification.policy, evidence.evaluation.gates
    if (evidence.guarantee, evidence.dissemination.released_rung) != (guarantee, rung):
        yield "report.json and guarantee.json disagree."
    if store.digest(policy) != specification.digest:
        yield "The policy does not match its digest."
    if (policy.unit, policy.delta) != (guarantee.unit, guarantee.delta) or guarantee.epsilon > (
        policy.epsilon or math.inf
    ) * (1 + _SLACK):
        yield "The guarantee is not within the policy's budget."
    if not 0 <= rung < len(guarantee.rungs):
        yield "The released model is not in the plan."
    elif policy.max_advantage is not None and policy.min_gain is not None:
        gate = judged[rung] if rung < len(judged) else None
        least = min(guarantee.rungs[rung].proved.advantage, gate.advantage.high if gate else 1)
        if not (gate and gate.passed and least <= policy.max_advantage and gate.gain.low > policy.min_gain):
            yield "The recorded gauges do not meet the policy's thresholds."
    elif evidence.verdict == "pass":
        yield "A pass is claimed, but the policy has no thresholds."
