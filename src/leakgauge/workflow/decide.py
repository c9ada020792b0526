"""The LLM-CEG loop: train down the ladder, gauge each model, and choose the one that passes.

Only noised answers and public text come back from the session, so nothing else can decide.
"""

from dataclasses import dataclass, replace

from leakgauge.methods import checks, queries
from leakgauge.methods.design import Design, design_run
from leakgauge.options import Gated, Synthesis
from leakgauge.privacy.noised import Declared
from leakgauge.progress import log
from leakgauge.release.contents import Release
from leakgauge.release.policy import policy_of, store_policy
from leakgauge.reporting import wording
from leakgauge.workflow.prepare import Job, base_model, census


@dataclass(frozen=True)
class Decision:
    release: Release
    design: Design
    control: checks.Control


def decide(job: Job, options: Gated, control: checks.Control) -> Decision:
    session, setup, folder = job.session, job.setup, job.session.folder
    with session.ledger.lock():  # no other run takes the room that the census was charged with
        charge = queries.models_charge(options, design_run(options, census(session, options).value))
        design = replace(session.pay(charge).value, baseline=charge.plan.baseline)
    specification = store_policy(folder, policy_of(options, text=isinstance(options, Synthesis)))
    for line in wording.design_lines(design):
        log.info(line)
    session.hold_out(design.holdout, design.audit_rate, design.audit_cap)
    release = Release(specification, Declared(design.guarantee), base_model(setup), control=control.result)
    for index, rung in enumerate(design.guarantee.rungs):
        model = session.spend(queries.model(folder, setup, charge, index))
        readings = session.spend(queries.gauges(folder, setup, charge, index, model.value, control))
        release = replace(release, models=(*release.models, model), readings=(*release.readings, readings))
        gate = release.gates[-1]
        log.info(
            "epsilon %g: privacy gate %s, utility gate %s.", rung.proved.epsilon, gate.privacy, gate.utility
        )
        if gate.contradicts_proof or (gate.passed and not options.sweep):
            break
    canaries = checks.canary_check(
        folder, setup, design.guarantee.rungs[release.examined], options.canary_count
    )
    return Decision(replace(release, canaries=canaries), design, control)
