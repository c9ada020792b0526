"""The LLM-CEG loop: train down the ladder, attack and gauge each model, release the one that passes."""

from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from leakgauge.auditing import gates, statistics
from leakgauge.auditing.attacks import attack_scores
from leakgauge.auditing.controls import controls
from leakgauge.auditing.findings import Exposed
from leakgauge.auditing.gates import Readings
from leakgauge.auditing.membership import examine
from leakgauge.auditing.sample import Sample
from leakgauge.lm.encode import Example
from leakgauge.lm.stats import Passes
from leakgauge.pipeline import checks, spending, stages
from leakgauge.pipeline.design import design_run
from leakgauge.pipeline.prepare import Job
from leakgauge.pipeline.report import versions
from leakgauge.privacy import queries
from leakgauge.privacy.gauges import Scores
from leakgauge.privacy.plan import GaugePlan
from leakgauge.progress import log
from leakgauge.reporting import wording
from leakgauge.reporting.results import Checks, RunResult, Trial
from leakgauge.store import RunFolder


@dataclass(frozen=True)
class _Audit:
    sample: Sample
    control: checks.Control

    def scores(self, passes: Passes) -> dict[str, Scores]:
        """Only attacks that score a unit without looking at any other."""
        return attack_scores(passes, self.sample) | {"transferred": self.control.attack(passes, self.sample)}

    def readings(self, folder: RunFolder, scored: Path, model: str, plan: GaugePlan) -> Readings:
        """Drawn once for a model and its records: a second draw would spend more privacy."""
        sample = self.sample

        def draw() -> Readings:
            passes = stages.read_passes(scored, "records")
            gains = sample.by_unit(passes.base.loss - passes.target.loss)[~sample.member]
            attacks = [sample.sides(scores) for scores in self.scores(passes).values()]
            return Readings(queries.noised_advantage(attacks, plan), queries.noised_gain(gains, plan))

        inputs = (model, sample.member.tolist(), sample.owner.tolist(), sample.texts, plan)
        return folder.value("gauges", inputs, Readings, draw)

    def trial(self, name: str, scored: Path, untuned: bool = False) -> tuple[Trial, tuple[Exposed, ...]]:
        """Exact figures, for the private report alone. `untuned` takes the base model's side."""
        sample = self.sample
        passes, general = (stages.read_passes(scored, corpus) for corpus in ("records", "general"))
        if untuned:
            passes, general = Passes.alone(passes.base), Passes.alone(general.base)
        found, exposed = examine(self.scores(passes), passes, sample)
        tokens = np.bincount(sample.owner, passes.target.counts)
        losses = np.bincount(sample.owner, passes.target.loss * passes.target.counts) / tokens
        perplexities = (
            statistics.perplexity(losses[~sample.member], tokens[~sample.member].astype(np.int64)),
            statistics.perplexity(general.target.loss, general.target.counts),
        )
        return Trial(
            name, None, found.advantage, *perplexities, found.attacks, None, None, found.detection
        ), exposed


def run_loop(folder: RunFolder, job: Job, general: list[Example]) -> tuple[RunResult, tuple[Exposed, ...]]:
    settings = job.settings
    with job.ledger.lock():
        design = design_run(settings, spending.census(folder, job))
        guarantee, gauges = design.guarantee, design.gauges
        ticket = spending.charge(folder, job, guarantee, design.recipes, design.holdout)
    for line in wording.design_lines(design):
        log.info(line)
    split = stages.split(folder, job, design)
    training = [job.units[i] for i in np.flatnonzero(~split.held_out).tolist()]
    audited = np.flatnonzero(split.held_out | split.audited)
    shown = [job.units[i][: design.audit_cap] for i in audited.tolist()]
    sample = Sample(shown, split.audited[audited], job.base.tokenizer, settings.unit)
    corpora = {"records": sample.examples, "general": general}
    audit, baseline = _Audit(sample, checks.positive_control(folder, job)), []
    if design.baseline:
        capped = [records[: design.audit_cap] for records in training]
        scored = stages.unreleased(folder, job, "baseline", capped, design.baseline, corpora)
        baseline = [replace(audit.trial("no privacy", scored)[0], training=stages.read_log(scored))]

    limits = settings.max_advantage, settings.min_gain, audit.control.found.detected
    models, passes, trials, judged = [], [], [], []
    for index, (rung, recipe) in enumerate(zip(guarantee.rungs, design.recipes, strict=True)):
        name = f"epsilon {rung.proved.epsilon:g}"
        models.append(model := stages.train(folder, job, training, recipe, name))
        job.ledger.use(ticket, f"model {index}", model.digest)
        passes.append(scored := stages.scores(folder, job, model.tuned, corpora, name))
        readings = audit.readings(folder, scored, model.digest, gauges)
        job.ledger.use(ticket, f"gauges {index}", readings)
        judged.append(gate := gates.judge(readings, gauges, rung.proved.advantage, *limits))
        trials.append(audit.trial(name, scored))
        log.info("%s: privacy gate %s, utility gate %s.", name, gate.privacy, gate.utility)
        if gate.contradicts_proof or (gate.passed and not settings.sweep):
            break

    examined = gates.choose(judged, gauges) or 0  # the model to be released, or else the least private
    canaries = checks.canary_check(folder, job, guarantee.rungs[examined])
    if canaries.refuted:
        judged[examined] = gates.refuted(judged[examined])
    records, named = stages.read_passes(passes[examined], "records"), [job.identifiers[i] for i in audited]
    extracted = stages.extract(folder, job, models[examined].tuned, sample, records, named, settings.probes)

    chosen, release = gates.choose(judged, gauges), None
    if chosen is not None:
        release = stages.release(folder, job, models[chosen], guarantee, chosen)
    elif folder.release.exists():
        folder.withdraw()
    private = (
        replace(trial, epsilon=rung.proved.epsilon, gates=gate, training=model.log)
        for (trial, _), rung, gate, model in zip(trials, guarantee.rungs, judged, models, strict=False)
    )
    result = RunResult(
        verdict=gates.verdict(judged, gauges),
        summary=wording.explain(design, judged, chosen, settings, audit.control.found.detected),
        guarantee=guarantee,
        chosen=chosen,
        report=folder.private / "report.html",
        release=release,
        base=audit.trial("base model", passes[0], untuned=True)[0],
        trials=(*baseline, *private),
        data=job.summary,
        trained=len(training),
        audited_members=int(split.audited.sum()),
        held_out=int(split.held_out.sum()),
        reason=design.reason,
        audit_cap=design.audit_cap,
        comparison=design.comparison,
        ledger=job.ledger.spent(),
        ticket=ticket,
        checks=Checks(examined, audit.control.found, controls(sample, records.base), canaries, extracted),
        settings=settings.model_dump(mode="json")
        | {"max_length": job.max_length, "revision": job.base.revision},
        versions=versions(),
    )
    return result, trials[examined][1]
