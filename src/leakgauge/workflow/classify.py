"""What a classifier adds to a run: its labels and its starting head before tuning, and its accuracy after."""

from collections import defaultdict
from dataclasses import replace

import numpy as np

from leakgauge.auditing import statistics
from leakgauge.auditing.classifier import Logits, attack_classifier
from leakgauge.auditing.controls import controls
from leakgauge.auditing.findings import Exposed
from leakgauge.auditing.gates import Readings
from leakgauge.auditing.sample import Sample
from leakgauge.methods import queries as model_queries
from leakgauge.methods.classifier import queries, scoring
from leakgauge.methods.scoring import Tuned
from leakgauge.methods.tuning import read_log
from leakgauge.options import Run
from leakgauge.privacy.noised import Noised
from leakgauge.release.evidence import Accuracies, ClassifierEvaluation
from leakgauge.reporting.run_results import Checks, ClassAccuracy, RunResult, Trial
from leakgauge.training.recipe import Trained
from leakgauge.workflow.decide import Decision, Prepared, begin, descend
from leakgauge.workflow.labels import check_labels_possible, chosen_labels
from leakgauge.workflow.prepare import Job, census, scheduled


def prepare_classifier(job: Job, options: Run) -> Prepared:
    session, folder, scripted = job.session, job.session.folder, bool(job.setup.tuner)
    control = scoring.positive_control(folder, job.setup)
    with session.ledger.lock():  # no other run takes the room that the census was charged with
        counts = census(session, options).value
        design = queries.design_classifier(scheduled(job, options, counts), counts)
        charge = model_queries.models_charge(options, design, {**job.script, "--labels": options.labels})
        check_labels_possible(session, options, charge, counts)
        begun = begin(job, options, charge, None)
    begun = replace(begun, release=replace(begun.release, control=control))
    chosen = chosen_labels(session, options, charge, begun.design)
    # A script's model has numbered its labels already.
    ordered = chosen.then(
        lambda own: {name: own[name] for name in (job.setup.base.labels if scripted else own)}
    )
    labels = ordered.value
    session.number_labels(ordered.then(list))
    setup = replace(job.setup, base=replace(job.setup.base, labels=tuple(labels)))
    head = session.spend(queries.head(charge, setup, labels, counts)).value
    job, gauged = replace(job, setup=replace(setup, base=replace(setup.base, head=head))), []

    def gauge(rung: int, model: Noised[Trained] | None) -> Noised[Readings]:
        assert model
        commonest = int(np.argmax(list(labels.values())))
        gauged.append(session.spend(queries.gauges(folder, job.setup, charge, rung, model.value, commonest)))
        return gauged[-1].then(lambda each: each.readings)

    def decide() -> Decision:
        decision = descend(job, options, charge, begun, gauge)
        evaluation = gauged[decision.release.examined].then(
            lambda each: ClassifierEvaluation(tuple(labels), Accuracies(*each.accuracies))
        )
        return replace(decision, release=replace(decision.release, classifier=evaluation))

    return Prepared(job, charge, begun, decide)


def examine_classifier(
    job: Job, decision: Decision, result: RunResult
) -> tuple[RunResult, tuple[Exposed, ...]]:
    """Exact figures, for the confidential report."""
    folder, setup, records = job.session.folder, job.setup, job.session.confidential()
    design, release, sample, trials = decision.design, decision.release, records.sample, []
    start, exposed = scoring.logits_of(folder, setup, None, sample.examples), tuple[Exposed, ...]()
    assert release.canaries and release.control
    if design.baseline:
        capped = [unit[: design.audit_cap] for unit in records.training]
        stage = scoring.unreleased(folder, setup, "baseline", capped, design.baseline, sample.examples)
        baseline, _ = _trial("no privacy", scoring.read_logits(stage), sample, start)
        trials.append(replace(baseline, training=read_log(stage)))
    for index, (model, gate) in enumerate(zip(release.models, release.gates, strict=True)):
        epsilon = design.guarantee.rungs[index].proved.epsilon
        logits = scoring.logits_of(folder, setup, Tuned.of(model.value), sample.examples)
        trial, shown = _trial(f"epsilon {epsilon:g}", logits, sample, start)
        trials.append(
            replace(trial, epsilon=epsilon, gates=gate, training=read_log(model.value.folder.parent))
        )
        if index == release.examined:
            names = [
                (records.data.labels or [])[row]
                for u in records.audited
                for row in records.rows[u][: records.audit_cap]
            ]
            result, exposed = (
                replace(result, classes=_by_class(logits, sample, names, setup.base.labels)),
                shown,
            )
    checks = Checks(
        release.examined, release.control.value, controls(sample, None), release.canaries.value, {}
    )
    base, _ = _trial("class means", start, sample, None)
    return replace(result, base=base, trials=tuple(trials), checks=checks), exposed


def _trial(
    name: str, logits: Logits, sample: Sample, start: Logits | None
) -> tuple[Trial, tuple[Exposed, ...]]:
    attacked, exposed = attack_classifier(logits, sample, start)
    right = (logits.argmax(1) == sample.labels)[~sample.member[sample.owner]]
    accuracy = statistics.share(int(right.sum()), len(right))
    return Trial(
        name, None, attacked.advantage, None, None, attacked.attacks, None, None, attacked.detection, accuracy
    ), exposed


def _by_class(
    logits: Logits, sample: Sample, names: list[str], released: tuple[str, ...]
) -> tuple[ClassAccuracy, ...]:
    """The worst first."""
    answers = defaultdict(list)
    for index in np.flatnonzero(~sample.member[sample.owner]):
        answers[names[index]].append(bool(logits[index].argmax() == sample.labels[index]))
    classes = (
        ClassAccuracy(name, len(own), statistics.share(sum(own), len(own)), name in released)
        for name, own in answers.items()
    )
    return tuple(sorted(classes, key=lambda each: (each.accuracy.value, -each.records, each.label)))
