"""`audit`: every attack on one model, from its members and non-members or from planted canaries."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from leakgauge import store
from leakgauge.auditing import attacks, canaries
from leakgauge.auditing.controls import controls, duplicates
from leakgauge.auditing.findings import CanaryFindings, Controls, Exposed, Extraction, Membership
from leakgauge.auditing.membership import examine
from leakgauge.auditing.sample import Sample
from leakgauge.data.shapes import Data
from leakgauge.errors import LeakgaugeError, UsageError
from leakgauge.lm.encode import Example
from leakgauge.lm.stats import Passes
from leakgauge.pipeline import design, stages
from leakgauge.pipeline.plant import read_planted
from leakgauge.pipeline.prepare import Setup, encode_units
from leakgauge.pipeline.report import versions, write_reports
from leakgauge.pipeline.target import Target, claim_for, open_target
from leakgauge.privacy.gauges import Scores
from leakgauge.reporting import verdicts
from leakgauge.reporting.results import AuditResult
from leakgauge.settings import Settings
from leakgauge.store import RunFolder

LEAST_UNITS = 20  # a side
_MOST_SHARED = 0.2  # of the non-members' records; real text repeats less, so more means a mix-up
_PREFIX_TOKENS = 48


def audit_members(model: str, members: Data, others: Data, settings: Settings, out: Path) -> AuditResult:
    _check_sides(members, others)
    target = open_target(model, settings.base)
    if settings.reference_models and not target.base:
        raise UsageError("reference models are tuned from the base model; give --base")
    setup = target.setup(settings)
    inside, outside = (encode_units(data, replace(setup, base=target.own)) for data in (members, others))
    if min(len(inside.units), len(outside.units)) < LEAST_UNITS:
        raise LeakgaugeError(
            f"an audit needs at least {LEAST_UNITS} {settings.unit}s a side, and about 1,000 to pass; "
            f"there are {len(inside.units)} members and {len(outside.units)} non-members"
        )
    units = [*inside.units, *outside.units]
    sample = Sample(units, np.arange(len(units)) < len(inside.units), target.own.tokenizer, settings.unit)
    target.check_tokens(sample.examples)
    if (shared := int(duplicates(sample).sum())) > _MOST_SHARED * outside.summary.usable:
        raise LeakgaugeError(
            f"the files overlap: {shared:,} of {outside.summary.usable:,} non-members' records are also "
            "among the members. Non-members must be text that the model was never trained on"
        )
    notes = [f"Members: {n}" for n in inside.summary.notes] + [
        f"Non-members: {n}" for n in outside.summary.notes
    ]
    if members.person_column:
        notes.append(
            f"The column {members.person_column[:40]!r} looks like a person's id; --user audits people."
        )

    with store.open_run(out) as folder:
        passes, scores = _attack(folder, setup, target, sample)
        if not settings.quick:
            scores |= _recall(folder, setup, target, sample, passes)
        named = [*inside.identifiers, *outside.identifiers]
        probes = 0 if settings.quick else settings.probes
        extracted = stages.extract(folder, setup, target.tuned, sample, passes, named, probes)
        checked = controls(sample, passes.base if target.base else None)
        found = examine(scores, passes, sample)
        return _finish(folder, setup, target, sample, passes, *found, checked, extracted, None, notes)


def audit_canaries(model: str, root: Path, settings: Settings, out: Path) -> AuditResult:
    planted, path = read_planted(root)
    new = planted.kind == "new"
    target = open_target(model, settings.base or (str(path / "model") if new else None))
    setup, tokenizer = target.setup(settings), target.own.tokenizer
    if new and planted.canaries[-1].secret not in tokenizer.get_added_vocab():
        raise LeakgaugeError(f"{model!r} lacks the canaries' tokens; tune it from {path / 'model'}")
    examples = canaries.secrets(planted.canaries, planted.shape, tokenizer, setup.max_length)
    target.check_tokens(examples)
    sample = Sample([[example] for example in examples], np.array(planted.included), tokenizer)
    claim = claim_for(target, settings, planted.repeats, planted.users)
    with store.open_run(out) as folder:
        passes, scores = _attack(folder, setup, target, sample)
        # One attack guesses, named beforehand: choosing it by the coins would void the bounds.
        guesser, totals = scores.get("reference", scores["loss"]), passes.target.sum(passes.target.log_prob)
        found = canaries.findings(planted.kind, guesser, totals, sample.member, claim, settings.delta)
        if new and target.adapter:
            found = replace(found, refutable=False)  # its embeddings were most likely frozen
        return _finish(
            folder, setup, target, sample, passes, examine(scores, passes, sample)[0], (), None, {}, found, []
        )


def _check_sides(members: Data, others: Data) -> None:
    if members.shape != others.shape:
        raise LeakgaugeError(f"the members are {members.shape}, but the non-members are {others.shape}")
    if both := set(members.users or ()) & set(others.users or ()):
        raise LeakgaugeError(f"the files overlap: {len(both):,} user(s) are both members and non-members")


def _attack(
    folder: RunFolder, setup: Setup, target: Target, sample: Sample
) -> tuple[Passes, dict[str, Scores]]:
    stage = stages.scores(folder, setup, target.tuned, {"records": sample.examples}, "the model")
    passes = stages.read_passes(stage, "records")
    if not np.isfinite(passes.shift).all():
        raise LeakgaugeError("the model's predictions on these records are not finite")
    scores = attacks.attack_scores(passes, sample)
    scores = scores if target.base else {name: scores[name] for name in attacks.ONE_PASS}
    if setup.settings.reference_models:
        scores |= _reference_attacks(folder, setup, sample, scores["loss"])
    return passes, scores


def _reference_attacks(folder: RunFolder, setup: Setup, sample: Sample, target: Scores) -> dict[str, Scores]:
    """Pairs of models on a random half of the units and on the other half, whatever their labels."""
    settings, size = setup.settings, len(sample.units)
    generator = np.random.default_rng(settings.seed)
    halves = [generator.permutation(size) < size // 2 for _ in range(settings.reference_models // 2)]
    trained, references = np.array([side for half in halves for side in (half, ~half)]), []
    for side in trained:
        units = [sample.units[index] for index in np.flatnonzero(side).tolist()]
        recipe = design.ordinary_recipe(settings, sum(map(len, units)))
        stage = stages.unreleased(
            folder, setup, "reference", units, recipe, {"records": sample.examples}, False
        )
        references.append(sample.by_unit(-stages.read_passes(stage, "records").target.loss))
    return attacks.reference_attacks(target, np.array(references), trained)


def _recall(
    folder: RunFolder, setup: Setup, target: Target, sample: Sample, passes: Passes
) -> dict[str, Scores]:
    chunks = [chunk for example in sample.examples for chunk in example.chunks]
    room = setup.base.fitted(setup.max_length + _PREFIX_TOKENS) - max(len(chunk.ids) for chunk in chunks)
    if room <= 0:
        return {}
    shots = np.random.default_rng(setup.settings.seed).permutation(np.flatnonzero(~sample.member))[:2]
    prefix = np.concatenate([sample.units[unit][0].ids[: _PREFIX_TOKENS // 2] for unit in shots])[:room]
    unscored = np.zeros(len(prefix), np.bool_)
    prefixed = [Example(np.append(prefix, chunk.ids), np.append(unscored, chunk.scored)) for chunk in chunks]
    stage = stages.scores(
        folder, setup, replace(target.tuned, paired=False), {"prefixed": prefixed}, "the model"
    )
    stats = replace(stages.read_passes(stage, "prefixed").target, counts=passes.target.counts)
    scores = attacks.recall(passes.target, stats, sample)
    scores[shots] = np.median(scores)  # the prefix gives its own records away
    return {"recall": scores}


def _finish(
    folder: RunFolder,
    setup: Setup,
    target: Target,
    sample: Sample,
    passes: Passes,
    membership: Membership,
    exposed: Sequence[Exposed],
    checked: Controls | None,
    extracted: dict[str, Extraction],
    planted: CanaryFindings | None,
    notes: list[str],
) -> AuditResult:
    if target.base and float(passes.divergence.mean()) < 1e-6:
        notes = [*notes, "The model predicts exactly as its base model does. Check that it is the tuned one."]
    confounded = checked is not None and checked.confounded
    leaks = membership.detection.detected or any(found.leak for found in extracted.values())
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
        model=target.own.name,
        base=target.base.name if target.base else None,
        unit="canary" if planted else sample.unit,
        members=int(sample.member.sum()),
        non_members=int((~sample.member).sum()),
        notes=tuple(notes),
        report=folder.private / "audit.html",
        settings=setup.settings.model_dump(mode="json")
        | {"model": target.own.name, "revision": target.own.revision},
        versions=versions(),
    )
    verdict, summary = verdicts.judge_audit(result, setup.settings.max_advantage)
    result = replace(result, verdict=verdict, summary=summary)
    write_reports(result, exposed)
    return result
