"""`audit`: every attack on one model, from its members and non-members or from planted canaries."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path

import numpy as np

from leakgauge.auditing import attacks, canaries
from leakgauge.auditing.controls import controls
from leakgauge.auditing.findings import CanaryFindings, Controls, Extraction
from leakgauge.auditing.membership import attack_model
from leakgauge.auditing.sample import Sample
from leakgauge.data.shapes import Data
from leakgauge.errors import LeakgaugeError
from leakgauge.methods import design, scoring
from leakgauge.methods.setup import Setup
from leakgauge.models.chat import opens_with_bos
from leakgauge.models.encode import Example
from leakgauge.models.stats import Passes
from leakgauge.models.tasks import CLASSIFY
from leakgauge.options import ModelAudit
from leakgauge.privacy.gauges import Scores
from leakgauge.reporting.audit_result import AuditResult
from leakgauge.session.folder import RunFolder, open_run
from leakgauge.session.records import encode_units
from leakgauge.workflow.audits import conclusion
from leakgauge.workflow.audits.plant import read_planted
from leakgauge.workflow.audits.target import Target, claim_for, open_target
from leakgauge.workflow.reports import write_reports

_PREFIX_TOKENS = 48


@dataclass(frozen=True)
class _Audit:
    folder: RunFolder
    setup: Setup
    options: ModelAudit
    target: Target
    sample: Sample

    def read(self, examples: Sequence[Example], paired: bool) -> Passes:
        tuned = replace(self.target.tuned, paired=paired)
        return scoring.passes_of(self.folder, self.setup, tuned, examples, "the model")

    @cached_property
    def passes(self) -> Passes:
        passes = self.read(self.sample.examples, self.target.base is not None)
        if not np.isfinite(passes.shift).all():
            raise LeakgaugeError("the model's predictions on these records are not finite")
        return passes


def audit_members(target: Target, members: Data, others: Data, options: ModelAudit, out: Path) -> AuditResult:
    conclusion.check_files(members, others)
    setup = target.setup(options)
    own = partial(encode_units, base=target.own, max_length=setup.max_length, options=options)
    inside, outside = (own(data, special=not target.trained_here) for data in (members, others))
    units = [*inside.units, *outside.units]
    sample = Sample(units, np.arange(len(units)) < len(inside.units), target.own.tokenizer, options.unit)
    target.check_tokens(sample.examples)
    conclusion.check_sample(sample, options.unit)
    notes = conclusion.file_notes(inside.summary.notes, outside.summary.notes, members.person_column)
    with open_run(out) as folder:
        audit, probes = _Audit(folder, setup, options, target, sample), 0 if options.quick else options.probes
        scores = _attack(audit) | ({} if options.quick else _recall(audit))
        if not target.trained_here:
            scores |= _whole_records(audit, members.shape == "text")
        named = [*inside.identifiers, *outside.identifiers]
        extracted = scoring.extract(folder, setup, target.tuned, sample, audit.passes, named, probes)
        checked = controls(sample, audit.passes.base if target.base else None)
        return _finish(audit, scores, notes, checked, extracted, None)


def audit_canaries(model: str, root: Path, options: ModelAudit, out: Path) -> AuditResult:
    planted, path = read_planted(root)
    new = planted.kind == "new"
    target = open_target(model, options.base or (str(path / "model") if new else None))
    if target.own.task is CLASSIFY:
        raise LeakgaugeError("canaries test language models; give a classifier's --members and --non-members")
    setup, tokenizer = target.setup(options), target.own.tokenizer
    if new and planted.canaries[-1].secret not in tokenizer.get_added_vocab():
        raise LeakgaugeError(f"{model!r} lacks the canaries' tokens; tune it from {path / 'model'}")
    examples = canaries.secrets(planted.canaries, planted.shape, tokenizer, setup.max_length)
    target.check_tokens(examples)
    sample = Sample([[example] for example in examples], np.array(planted.included), tokenizer)
    claim = claim_for(target, options, planted.repeats, planted.users)
    with open_run(out) as folder:
        audit = _Audit(folder, setup, options, target, sample)
        scores, own = _attack(audit), audit.passes.target
        # One attack guesses, named beforehand: choosing it by the coins would void the bounds.
        guesser = scores.get("reference", scores["loss"])
        findings = canaries.findings(
            planted.kind, guesser, own.sum(own.log_prob), sample.member, claim, options.delta
        )
        if new and target.adapter:
            findings = replace(findings, refutable=False)  # its embeddings were most likely frozen
        return _finish(audit, scores, [], None, {}, findings)


def _attack(audit: _Audit) -> dict[str, Scores]:
    scores = attacks.attack_scores(audit.passes, audit.sample)
    scores = scores if audit.target.base else {name: scores[name] for name in attacks.ONE_PASS}
    if audit.options.reference_models:
        scores |= _reference_attacks(audit, scores["loss"])
    return scores


def _whole_records(audit: _Audit, plain: bool) -> dict[str, Scores]:
    """Many trainers learn prompts and users' turns too, and put no start token before plain text."""
    bare, examples = plain and not opens_with_bos(audit.sample.tokenizer), []
    if plain and not bare:
        return {}
    for example in audit.sample.examples:
        ids = example.ids[bare and len(example.ids) > 2 :]
        examples.append(replace(example, ids=ids, scored=np.arange(len(ids)) > 0))
    passes = audit.read(examples, audit.target.base is not None)
    gains = (passes.base.loss if audit.target.base else 0) - passes.target.loss
    return {"whole_record": audit.sample.by_unit(gains)}


def _reference_attacks(audit: _Audit, target: Scores) -> dict[str, Scores]:
    """Pairs of models on a random half of the units and on the other half, whatever their labels."""
    folder, setup, options, sample = audit.folder, audit.setup, audit.options, audit.sample
    size = len(sample.units)
    generator = np.random.default_rng(options.seed)
    halves = [generator.permutation(size) < size // 2 for _ in range(options.reference_models // 2)]
    trained, references = np.array([side for half in halves for side in (half, ~half)]), []
    for side in trained:
        units = [sample.units[index] for index in np.flatnonzero(side).tolist()]
        recipe = design.ordinary_recipe(options, sum(map(len, units)))
        stage = scoring.unreleased(
            folder, setup, "reference", units, recipe, {"records": sample.examples}, False
        )
        references.append(sample.by_unit(-scoring.read_passes(stage).target.loss))
    return attacks.reference_attacks(target, np.array(references), trained)


def _recall(audit: _Audit) -> dict[str, Scores]:
    setup, sample, plain = audit.setup, audit.sample, audit.passes.target
    chunks = [chunk for example in sample.examples for chunk in example.chunks]
    virtual, longest = audit.target.virtual_tokens, max(len(chunk.ids) for chunk in chunks)
    room = setup.base.fitted(setup.max_length + _PREFIX_TOKENS + virtual) - virtual - longest
    if room <= 0:
        return {}
    shots = np.random.default_rng(setup.options.seed).permutation(np.flatnonzero(~sample.member))[:2]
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
    target, sample, passes = audit.target, audit.sample, audit.passes
    membership, exposed = attack_model(scores, passes, sample, shown=not planted)
    if target.base and float(passes.divergence.mean()) < 1e-6:
        notes = [*notes, "The model predicts exactly as its base model does. Check that it is the tuned one."]
    result = conclusion.conclude(
        "model",
        (target.own.name, target.base.name if target.base else None),
        membership,
        sample.member,
        "canary" if planted else sample.unit,
        audit.options,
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
