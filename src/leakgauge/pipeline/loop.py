"""The LLM-CEG loop: train down the ladder, attack and gauge each model, and choose the one that passes.

`decide` reads only noised answers and public text. All exact figures wait for `examine`, after the release.
"""

from dataclasses import dataclass, replace
from pathlib import Path

from leakgauge.auditing import gates
from leakgauge.auditing.controls import controls
from leakgauge.auditing.findings import CanaryFindings, Exposed
from leakgauge.auditing.gates import Gates, Verdict
from leakgauge.lm.encode import Example
from leakgauge.pipeline import checks, spending, stages
from leakgauge.pipeline.bench import Bench, open_bench
from leakgauge.pipeline.design import design_run
from leakgauge.pipeline.policy import fix_policy
from leakgauge.pipeline.prepare import Job
from leakgauge.pipeline.report import versions
from leakgauge.progress import log
from leakgauge.reporting import dossier, wording
from leakgauge.reporting.evidence import Evidence, Product
from leakgauge.reporting.results import Checks, Design, RunResult
from leakgauge.store import RunFolder


@dataclass(frozen=True)
class Decision:
    verdict: Verdict
    design: Design
    ticket: str
    bench: Bench
    models: list[stages.Trained]
    passes: list[Path]
    judged: list[Gates]
    examined: int  # the model to be released, or else the least private
    canaries: CanaryFindings
    evidence: Evidence


def decide(folder: RunFolder, job: Job, general: list[Example], product: Product) -> Decision:
    settings = job.settings
    with job.ledger.lock():
        design = design_run(settings, spending.census(folder, job))
        guarantee, gauges = design.guarantee, design.gauges
        ticket = spending.charge(folder, job, guarantee, design.recipes, design.holdout)
    specification = fix_policy(folder, settings, product, "run")
    for line in wording.design_lines(design):
        log.info(line)
    bench = open_bench(folder, job, design.holdout, design.audit_rate, design.audit_cap, general)
    control = bench.control.found
    limits = settings.max_advantage, settings.min_gain, control.detected
    models, passes, judged = [], [], []
    for index, (rung, recipe) in enumerate(zip(guarantee.rungs, design.recipes, strict=True)):
        name = f"epsilon {rung.proved.epsilon:g}"
        models.append(model := stages.train(folder, job, bench.training, recipe, name))
        job.ledger.use(ticket, f"model {index}", model.digest)
        passes.append(scored := stages.scores(folder, job, model.tuned, bench.corpora, name))
        readings = bench.readings(folder, scored, model.digest, gauges)
        job.ledger.use(ticket, f"gauges {index}", readings)
        judged.append(gate := gates.judge(readings, gauges, rung.proved.advantage, *limits))
        log.info("%s: privacy gate %s, utility gate %s.", name, gate.privacy, gate.utility)
        if gate.contradicts_proof or (gate.passed and not settings.sweep):
            break

    examined = gates.choose(judged, gauges) or 0
    canaries = checks.canary_check(folder, job, guarantee.rungs[examined])
    if canaries.refuted:
        judged[examined] = gates.refuted(judged[examined])
    chosen, verdict = gates.choose(judged, gauges), gates.verdict(judged, gauges)
    evidence = dossier.assemble(
        verdict,
        wording.explain(design, judged, chosen, settings, control.detected, product),
        guarantee,
        specification,
        dossier.implementation(job.base.name, job.base.revision, [model.log for model in models], versions()),
        chosen,
        judged,
        control,
        canaries,
    )
    return Decision(verdict, design, ticket, bench, models, passes, judged, examined, canaries, evidence)


def examine(
    folder: RunFolder, job: Job, decision: Decision, fingerprint: str | None
) -> tuple[RunResult, tuple[Exposed, ...]]:
    design, bench, examined, evidence = decision.design, decision.bench, decision.examined, decision.evidence
    trials, exposed = [], tuple[Exposed, ...]()
    if design.baseline:
        capped = [records[: design.audit_cap] for records in bench.training]
        scored = stages.unreleased(folder, job, "baseline", capped, design.baseline, bench.corpora)
        trials.append(replace(bench.trial("no privacy", scored)[0], training=stages.read_log(scored)))
    for index, model in enumerate(decision.models):
        epsilon = design.guarantee.rungs[index].proved.epsilon
        trial, shown = bench.trial(f"epsilon {epsilon:g}", decision.passes[index], shown=index == examined)
        trials.append(replace(trial, epsilon=epsilon, gates=decision.judged[index], training=model.log))
        exposed += shown
    records, named = (
        stages.read_passes(decision.passes[examined], "records"),
        [job.identifiers[i] for i in bench.audited],
    )
    tuned = decision.models[examined].tuned
    extracted = stages.extract(folder, job, tuned, bench.sample, records, named, job.settings.probes)
    return RunResult(
        verdict=decision.verdict,
        summary=evidence.summary,
        guarantee=design.guarantee,
        chosen=evidence.dissemination.released_rung,
        report=folder.private / "report.html",
        release=folder.release if fingerprint else None,
        base=bench.trial("base model", decision.passes[0], untuned=True)[0],
        trials=tuple(trials),
        data=job.summary,
        trained=len(bench.training),
        audited_members=int(bench.split.audited.sum()),
        held_out=int(bench.split.held_out.sum()),
        reason=design.reason,
        audit_cap=design.audit_cap,
        comparison=design.comparison,
        ledger=job.ledger.spent(),
        ticket=decision.ticket,
        checks=Checks(
            examined, bench.control.found, controls(bench.sample, records.base), decision.canaries, extracted
        ),
        settings=job.settings.model_dump(mode="json")
        | {"max_length": job.max_length, "revision": job.base.revision},
        versions=evidence.implementation.versions,
        evidence=evidence,
        fingerprint=fingerprint,
    ), exposed
