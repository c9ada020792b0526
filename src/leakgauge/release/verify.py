"""`verify`: what anyone can check from a release alone, with no private data and no PyTorch."""

import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from leakgauge import storage
from leakgauge.auditing.gates import Verdict
from leakgauge.errors import LeakgaugeError, UsageError
from leakgauge.privacy import accounting
from leakgauge.privacy.guarantee import Guarantee, composed_delta, price, proved_advantage
from leakgauge.release.bom import properties
from leakgauge.release.evidence import MANIFEST, Evidence, Manifest, Statement
from leakgauge.release.figures import check_page, judged_advantage
from leakgauge.release.signature import SIGNATURE, Signature, check_signature

_SLACK = 1e-4  # relative, for another machine's rounding
_CANNOT_PROVE = (
    "that the training really ran as recorded: nothing in a release can show that its noise was drawn",
    "that the checks were run honestly, or that each record or id really is one person's",
    "what other releases from the same people have spent",
)
_WHO = "who made it: anyone can write or sign a new manifest, so give the maker's public key with --key"
_SIGNATURE_PROBLEMS = {
    "unsigned": "The release is unsigned, so nothing ties it to the key that you gave.",
    "another key": "The release is signed by another key than the one that you gave.",
    "broken": "The signature does not match: it or the manifest was changed after signing.",
}


@dataclass(frozen=True)
class Verification:
    verdict: Verdict
    problems: tuple[str, ...]
    files: int
    fingerprint: str | None
    guarantee: Guarantee | None
    epsilon: float | None  # recomputed
    cannot_prove: tuple[str, ...]
    signature: Signature


def check_release(root: Path, fingerprint: str | None = None, key: Path | None = None) -> Verification:
    if not any((root / name).is_file() for name in (MANIFEST, "guarantee.json")):
        raise LeakgaugeError(f"{root} is not a release: it has no {MANIFEST} and no guarantee.json")
    problems: list[str] = []
    listed = (root / MANIFEST).is_file()
    own = storage.digest_file(root / MANIFEST) if listed else None
    if fingerprint is not None and fingerprint.strip().lower() != own:
        problems.append("The fingerprint is not the one that was given.")
    signature = check_signature(root, key)
    if signature.status in _SIGNATURE_PROBLEMS and (key or signature.status == "broken"):
        problems.append(_SIGNATURE_PROBLEMS[signature.status])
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
        evidence = _read(root / "report.json", Evidence, problems) if listed else None
        model = not (evidence and evidence.dissemination.synthetic) or (root / "model").exists()
        if model and storage.digest_folder(root / "model") != statement.model_digest:
            problems.append("The files in model/ are not the ones that were released.")
        if evidence:
            problems += list(_check_report(evidence, statement)) or _check_documents(root, evidence)
    return Verification(
        "fail" if problems else "pass" if listed else "inconclusive",
        tuple(problems),
        len(manifest.files) if manifest else 0,
        own,
        statement.guarantee if statement else None,
        epsilon,
        _CANNOT_PROVE + (_WHO,) * (signature.status != "trusted"),
        signature,
    )


def release_folder(path: Path) -> Path:
    """A run folder or an export stands for its release."""
    return (
        path / "release" if (path / "release").is_dir() and not (path / "guarantee.json").exists() else path
    )


def sound_release(root: Path) -> Verification:
    """For a command that goes on to use it."""
    if (checked := check_release(root)).verdict != "pass":
        raise LeakgaugeError(f"{root} does not verify, so it is not used. {' '.join(checked.problems[:3])}")
    return checked


def _read[T](path: Path, kind: type[T], problems: list[str]) -> T | None:
    try:
        return storage.read_versioned(path, kind)
    except (storage.Damaged, UsageError, OSError):
        problems.append(f"{path.name} cannot be read.")
        return None


def _check_files(root: Path, manifest: Manifest) -> Iterator[str]:
    """Only files that are there are opened, so a manifest cannot point outside the release."""
    entries = {path.relative_to(root).as_posix(): path for path in root.rglob("*")}
    present = {name: path for name, path in entries.items() if path.is_symlink() or not path.is_dir()}
    for name in sorted({*present, *manifest.files} - {MANIFEST, SIGNATURE}):
        if name not in present:
            yield f"{name!r} is missing."
        elif name not in manifest.files:
            # git, a file browser and the hub's client leave files of their own.
            left = storage.is_clutter(present[name]) or name.startswith((".git/", ".cache/huggingface/"))
            if present[name].is_symlink() or not left:
                yield f"{name!r} was added."
        elif not present[name].is_file() or storage.digest_file(present[name]) != manifest.files[name]:
            yield f"{name!r} was changed."


def _recompute(guarantee: Guarantee, problems: list[str]) -> float:
    """From the noise and the sampling alone. No recorded epsilon is taken on trust."""
    if not (guarantee.rungs or guarantee.statistics) or (
        guarantee.gauges and guarantee.gauges.rungs < len(guarantee.rungs)
    ):
        raise UsageError("it lacks a model or a model's gauges")
    # A part that the list of spends leaves out is paid for all the same.
    spends = list((Counter(guarantee.spends) | Counter(guarantee.detailed)).elements())
    total, delta = price(spends, guarantee.delta), composed_delta(spends, guarantee.delta)
    if not total <= guarantee.epsilon * (1 + _SLACK):
        problems.append(f"The plan costs epsilon {total:.4g}, but {guarantee.epsilon:.4g} is claimed.")
    if guarantee.advantage is not None and not proved_advantage(spends) <= guarantee.advantage * (1 + _SLACK):
        problems.append("The release is claimed to allow less advantage than its plan proves.")
    for number, rung in enumerate(guarantee.rungs, 1):
        proved = accounting.proved_bounds([rung.plan.event], delta)
        if not all(
            vars(proved)[name] <= claimed * (1 + _SLACK) for name, claimed in vars(rung.proved).items()
        ):
            problems.append(f"Model {number} is claimed to be more private than its plan proves.")
        if guarantee.unit == "user" and not rung.plan.method:
            problems.append(f"Model {number} protects records, but users are claimed.")
    return total


def _check_report(evidence: Evidence, statement: Statement) -> Iterator[str]:
    specification, guarantee, rung = evidence.specification, statement.guarantee, statement.released_rung
    policy, judged = specification.policy, evidence.evaluation.gates
    if (evidence.guarantee, evidence.dissemination.released_rung) != (guarantee, rung):
        yield "report.json and guarantee.json disagree."
    if storage.digest(policy) != specification.digest:
        yield "The policy does not match its digest."
    if (policy.unit, policy.delta) != (guarantee.unit, guarantee.delta) or guarantee.epsilon > (
        policy.epsilon or math.inf
    ) * (1 + _SLACK):
        yield "The guarantee is not within the policy's budget."
    made = evidence.implementation
    trained = [training.recipe.plan for training in made.trainings]
    if trained != [each.plan for each in guarantee.rungs[: len(trained)]] or len(judged) > (
        len(trained) if guarantee.rungs else 1
    ):
        yield "The models that were trained are not the ones that the guarantee prices."
    if statement.base_model != made.named_base:
        yield "report.json and guarantee.json name different base models."
    if (
        not 0
        <= rung
        < (
            min(len(guarantee.rungs), len(trained))
            if guarantee.rungs or policy.product != "synthetic text"
            else len(judged)
        )
    ):
        yield "The released model is not in the plan."
    elif policy.max_advantage is not None and policy.min_gain is not None:
        gate = judged[rung] if rung < len(judged) else None
        least = min(judged_advantage(guarantee, rung), gate.advantage.high if gate else 1)
        if not (gate and gate.passed and least <= policy.max_advantage and gate.gain.low > policy.min_gain):
            yield "The recorded checks do not meet the policy's thresholds."
    elif evidence.verdict == "pass":
        yield "A pass is claimed, but the policy has no thresholds."


def _check_documents(root: Path, evidence: Evidence) -> Iterator[str]:
    for name in ("README.md", "report.html"):
        page = (root / name).read_text("utf-8", "replace") if (root / name).is_file() else ""
        yield from check_page(name, page, evidence)
    try:
        product = storage.read_json(root / "bom.cdx.json", dict[str, Any])["components"][0]
        card = product.get("modelCard") or product["pedigree"]["ancestors"][0]["modelCard"]
        stated = {each["name"]: each["value"] for each in card["properties"]}
        listed = {part["name"]: part["hashes"][0]["content"] for part in product["components"]}
    except (storage.Damaged, OSError, LookupError, TypeError, AttributeError):
        yield "bom.cdx.json cannot be read."
        return
    if any(stated.get(name) != value for name, value in properties(evidence).items()):
        yield "bom.cdx.json does not state the guarantee."
    text = evidence.dissemination.synthetic
    if listed != storage.digests(root, f"synthetic{Path(text.file).suffix}" if text else "model/**/*"):
        yield "The released files are not the ones that bom.cdx.json lists."
