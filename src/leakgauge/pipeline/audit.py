"""`audit`: every attack on one model, from its members and non-members or from planted canaries."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import numpy as np

from leakgauge import store
from leakgauge.auditing import attacks, canaries
from leakgauge.auditing.controls import controls
from leakgauge.auditing.findings import CanaryFindings, Controls, Extraction
from leakgauge.auditing.membership import examine
from leakgauge.auditing.sample import Sample
from leakgauge.data.shapes import Data
from leakgauge.errors import LeakgaugeError
from leakgauge.lm.encode import Example
from leakgauge.lm.stats import Passes
from leakgauge.pipeline import conclusion, design, stages
from leakgauge.pipeline.plant import read_planted
from leakgauge.pipeline.prepare import Setup, encode_units
from leakgauge.pipeline.report import write_reports
from leakgauge.pipeline.target import Target, claim_for, open_target
from leakgauge.privacy.gauges import Scores
from leakgauge.reporting.results import AuditResult
from leakgauge.settings import Settings
from leakgauge.store import RunFolder

_PREFIX_TOKENS = 48


@dataclass(frozen=True)
class _Audit:
    folder: RunFolder
    setup: Setup
    target: Target
    sample: Sample

    def read(self, examples: Sequence[Example], paired: bool) -> Passes:
        tuned, corpora = replace(self.target.tuned, paired=paired), {"records": examples}
        return stages.read_passes(
            stages.scores(self.folder, self.setup, tuned, corpora, "the model"), "records"
        )

    @cached_property
    def passes(self) -> Passes:
        passes = self.read(self.sample.examples, self.target.base is not None)
        if not np.isfinite(passes.shift).all():
            raise LeakgaugeError("the model's predictions on these records are not finite")
        return passes


def audit_members(model: str, members: Data, others: Data, settings: Settings, out: Path) -> AuditResult:
    conclusion.check_files(members, others)
    target = open_target(model, settings.base)
    setup = target.setup(settings)
    inside, outside = (encode_units(data, replace(setup, base=target.own)) for data in (members, others))
    units = [*inside.units, *outside.units]
    sample = Sample(units, np.arange(len(units)) < len(inside.units), target.own.tokenizer, settings.unit)
    target.check_tokens(sample.examples)
    conclusion.check_sample(sample, settings.unit)
    notes = conclusion.file_notes(inside.summary.notes, outside.summary.notes, members.person_column)
    with store.open_run(out) as folder:
        audit, probes = _Audit(folder, setup, target, sample), 0 if settings.quick else settings.probes
        scores = _attack(audit) | ({} if settings.quick else _recall(audit))
        named = [*inside.identifiers, *outside.identifiers]
        extracted = stages.extract(folder, setup, target.tuned, sample, audit.passes, named, probes)
        checked = controls(sample, audit.passes.base if target.base else None)
        return _finish(audit, scores, notes, checked, extracted, None)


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
        audit = _Audit(folder, setup, target, sample)
        scores, own = _attack(audit), audit.passes.target
        # One attack guesses, named beforehand: choosing it by the coins would void the bounds.
        guesser = scores.get("reference", scores["loss"])
        found = canaries.findings(
            planted.kind, guesser, own.sum(own.log_prob), sample.member, claim, settings.delta
        )
        if new and target.adapter:
            found = replace(found, refutable=False)  # its embeddings were most likely frozen
        return _finish(audit, scores, [], None, {}, found)


def _attack(audit: _Audit) -> dict[str, Scores]:
    scores = attacks.attack_scores(audit.passes, audit.sample)
    scores = scores if audit.target.base else {name: scores[name] for name in attacks.ONE_PASS}
    if audit.setup.settings.reference_models:
        scores |= _reference_attacks(audit.folder, audit.setup, audit.sample, scores["loss"])
    return scores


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


def _recall(audit: _Audit) -> dict[str, Scores]:
    setup, sample, plain = audit.setup, audit.sample, audit.passes.target
    chunks = [chunk for example in sample.examples for chunk in example.chunks]
    room = setup.base.fitted(setup.max_length + _PREFIX_TOKENS) - max(len(chunk.ids) for chunk in chunks)
    if room <= 0:
        return {}
    shots = np.random.default_rng(setup.settings.seed).permutation(np.flatnonzero(~sample.member))[:2]
    prefix = np.concatenate([sample.units[unit][0].ids[: _PREFIX_TOKENS // 2] for unit in shots.tolist()])[
        :room
    ]
    unscored = np.zeros(len(prefix), np.bool_)
    prefixed = [Example(np.append(prefix, chunk.ids), np.append(unscored, chunk.scored)) for chunk in chunks]
    scores = attacks.recall(plain, replace(audit.read(prefixed, False).target, counts=plain.counts), sample)
    scores[shots] = np.median(scores)  # the prefix gives its own records away
    return {"recall": scores}


def _finish(
    audit: _Audit,
    scores: dict[str, Scores],
    notes: list[str],
    checked: Controls | None,
    extracted: dict[str, Extraction],
    planted: CanaryFindings | None,
) -> AuditResult:
    setup, target, sample, passes = audit.setup, audit.target, audit.sample, audit.passes
    membership, exposed = examine(scores, passes, sample, shown=not planted)
    if target.base and float(passes.divergence.mean()) < 1e-6:
        notes = [*notes, "The model predicts exactly as its base model does. Check that it is the tuned one."]
    result = conclusion.conclude(
        "model",
        (target.own.name, target.base.name if target.base else None),
        membership,
        sample.member,
        "canary" if planted else sample.unit,
        setup.settings,
        audit.folder.private / "audit.html",
        notes,
        checked,
        extracted,
        planted,
        model=target.own.name,
        revision=target.own.revision,
    )
    write_reports(result, exposed)
    return result
