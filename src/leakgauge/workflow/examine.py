"""Exact figures for the confidential report. They are read once the release is written."""

from dataclasses import replace
from functools import partial

import numpy as np

from leakgauge.auditing import statistics
from leakgauge.auditing.controls import controls
from leakgauge.auditing.findings import Exposed
from leakgauge.auditing.membership import attack_model
from leakgauge.auditing.sample import Sample
from leakgauge.methods.checks import Control
from leakgauge.methods.scoring import Tuned, extract, passes_of, read_passes, unreleased
from leakgauge.methods.tuning import read_log
from leakgauge.models.stats import Passes
from leakgauge.options import Gated
from leakgauge.reporting.run_results import Checks, RunResult, Trial
from leakgauge.training.recipe import Trained
from leakgauge.workflow.classify import examine_classifier
from leakgauge.workflow.decide import Decision
from leakgauge.workflow.prepare import Job


def examine(
    job: Job, options: Gated, decision: Decision, fingerprint: str | None
) -> tuple[RunResult, tuple[Exposed, ...]]:
    folder, setup, records = job.session.folder, job.setup, job.session.confidential()
    design, release, sample, evidence = (
        decision.design,
        decision.release,
        records.sample,
        decision.release.evidence,
    )
    assert evidence.verdict in ("pass", "fail", "inconclusive")
    result = RunResult(
        verdict=evidence.verdict,
        summary=evidence.summary,
        guarantee=design.guarantee,
        chosen=evidence.dissemination.released_rung,
        report=folder.private / "report.html",
        release=folder.release if fingerprint else None,
        base=None,
        trials=(),
        data=records.summary,
        trained=len(records.trained),
        audited_members=int(sample.member.sum()),
        held_out=int((~sample.member).sum()),
        reason=design.reason,
        audit_cap=design.audit_cap,
        comparison=design.comparison,
        ledger=job.session.ledger.spent(),
        ticket=release.readings[0].receipt,
        settings=options.model_dump(mode="json")
        | {"max_length": setup.max_length, "revision": setup.base.revision},
        versions=evidence.implementation.versions,
        evidence=evidence,
        fingerprint=fingerprint,
    )
    if options.classifies:
        return examine_classifier(job, decision, result)
    return (
        _with_models(job, options, decision, decision.control, result) if decision.control else (result, ())
    )


def _with_models(
    job: Job, options: Gated, decision: Decision, control: Control, result: RunResult
) -> tuple[RunResult, tuple[Exposed, ...]]:
    folder, setup, records = job.session.folder, job.setup, job.session.confidential()
    design, release, sample = decision.design, decision.release, records.sample
    examined, trials, exposed = release.examined, [], tuple[Exposed, ...]()
    assert release.canaries
    if design.baseline:
        capped = [unit[: design.audit_cap] for unit in records.training]
        corpora = {"records": sample.examples, "general": job.general}
        stage = unreleased(folder, setup, "baseline", capped, design.baseline, corpora)
        baseline, _ = trial_of(
            "no privacy", sample, control, read_passes(stage), read_passes(stage, "general")
        )
        trials.append(replace(baseline, training=read_log(stage)))
    passes = [both_passes(job, model.value, sample) for model in release.models]
    for index, (model, gate) in enumerate(zip(release.models, release.gates, strict=True)):
        epsilon = design.guarantee.rungs[index].proved.epsilon
        trial, shown = trial_of(f"epsilon {epsilon:g}", sample, control, *passes[index], index == examined)
        trials.append(
            replace(trial, epsilon=epsilon, gates=gate, training=read_log(model.value.folder.parent))
        )
        exposed += shown
    tuned, own = Tuned.of(release.models[examined].value), passes[examined][0]
    named = [records.identifiers[unit] for unit in records.audited]
    extracted = extract(folder, setup, tuned, sample, own, named, options.probes)
    untuned = [Passes.alone(each.base) for each in passes[0]]
    checks = Checks(
        examined, control.result.value, controls(sample, own.base), release.canaries.value, extracted
    )
    base, _ = trial_of("base model", sample, control, untuned[0], untuned[1])
    return replace(result, base=base, trials=tuple(trials), checks=checks), exposed


def both_passes(job: Job, trained: Trained, sample: Sample) -> tuple[Passes, Passes]:
    """Over the sample, and over the general text."""
    read = partial(passes_of, job.session.folder, job.setup, Tuned.of(trained))
    return read(sample.examples, "the model", for_gauges=True), read(job.general, "general text")


def trial_of(
    name: str, sample: Sample, control: Control, passes: Passes, general: Passes, shown: bool = False
) -> tuple[Trial, tuple[Exposed, ...]]:
    attacked, exposed = attack_model(control.gate_scores(passes, sample), passes, sample, shown)
    tokens = np.bincount(sample.owner, passes.target.counts)
    losses = np.bincount(sample.owner, passes.target.loss * passes.target.counts) / tokens
    perplexities = (
        statistics.perplexity(losses[~sample.member], tokens[~sample.member].astype(np.int64)),
        statistics.perplexity(general.target.loss, general.target.counts),
    )
    return Trial(
        name, None, attacked.advantage, *perplexities, attacked.attacks, None, None, attacked.detection
    ), exposed
