"""The LLM-CEG loop: train down the ladder, gauge each model, and choose the one that passes.

Only noised answers and public text come back from the session, so nothing else can decide.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

from leakgauge.auditing.gates import Readings
from leakgauge.methods import checks, queries
from leakgauge.methods.design import Design, design_run
from leakgauge.options import Gated, Synthesis
from leakgauge.privacy.noised import Declared, Noised
from leakgauge.progress import log
from leakgauge.release.contents import Release
from leakgauge.release.policy import store_policy
from leakgauge.reporting import wording
from leakgauge.session.private import Charge
from leakgauge.training.recipe import Trained
from leakgauge.workflow.prepare import Job, base_model, census, scheduled


@dataclass(frozen=True)
class Decision:
    release: Release
    design: Design
    control: checks.Control | None  # None unless a language model is tuned


@dataclass(frozen=True)
class Prepared:
    """A run that has paid and held units out, and has yet to tune its first model."""

    job: Job
    charge: Charge[Design]
    decision: Decision
    decide: Callable[[], Decision]


def prepare_model(job: Job, options: Gated) -> Prepared:
    session, setup, folder = job.session, job.setup, job.session.folder
    control = checks.positive_control(folder, setup)
    with session.ledger.lock():  # no other run takes the room that the census was charged with
        counts = census(session, options).value
        design = design_run(scheduled(job, options, counts), counts, one_model=bool(setup.tuner))
        charge = queries.models_charge(options, design, job.script)
        decision = begin(job, options, charge, control)

    def gauge(rung: int, model: Noised[Trained] | None) -> Noised[Readings]:
        assert model
        return session.spend(queries.gauges(folder, setup, charge, rung, model.value, control))

    return Prepared(job, charge, decision, partial(descend, job, options, charge, decision, gauge))


def begin(job: Job, options: Gated, charge: Charge[Design], control: checks.Control | None) -> Decision:
    """Pays, stores the policy and holds units out."""
    session = job.session
    design = replace(session.pay(charge).value, baseline=charge.plan.baseline)
    specification = store_policy(session.folder, options, text=isinstance(options, Synthesis))
    for line in wording.design_lines(design):
        log.info(line)
    session.hold_out(design.holdout, design.audit_rate, design.audit_cap)
    release = Release(
        specification,
        Declared(design.guarantee),
        base_model(job.setup),
        control=control.result if control else None,
    )
    return Decision(release, design, control)


def descend(
    job: Job,
    options: Gated,
    charge: Charge[Design],
    decision: Decision,
    gauge: Callable[[int, Noised[Trained] | None], Noised[Readings]],
) -> Decision:
    """Down the ladder until a rung passes. Text that is written with no tuned model has one rung."""
    folder, release, rungs = job.session.folder, decision.release, decision.design.guarantee.rungs
    for index in range(decision.design.gauges.rungs):
        models = [job.session.spend(queries.model(folder, job.setup, charge, index))] if rungs else []
        readings = gauge(index, models[0] if models else None)
        release = replace(release, models=(*release.models, *models), readings=(*release.readings, readings))
        gate, name = release.gates[-1], f"Model {index + 1}" if rungs else "The text"
        log.info("%s: privacy check %s, usefulness check %s.", name, gate.privacy, gate.utility)
        if gate.contradicts_proof or (gate.passed and not options.sweep):
            break
    if rungs:
        canaries = checks.canary_check(folder, job.setup, rungs[release.examined], options.canary_count)
        release = replace(release, canaries=canaries)
    return replace(decision, release=release)
