"""Run folders of format 1. What one paid for is filed under today's keys, so that its command stays free.

Format 1 keyed a stage by a dump of its plan. Computed again, a noise multiplier differs in its last digits,
so the stored ones are tried. Its units were the file's rows in their order, and for its plans they stay so.
"""

import math
import shutil
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter
from safetensors.numpy import load_file

from leakgauge import storage
from leakgauge.methods import checks, queries
from leakgauge.methods.design import (
    Design,
    TrainingPlan,
    design_run,
    design_training,
    recipe_of,
    sampled_records,
)
from leakgauge.methods.setup import Setup
from leakgauge.methods.tuning import read_trained
from leakgauge.models.encode import fingerprint
from leakgauge.options import Gated, Spending, Synthesis
from leakgauge.privacy.census import LEAST_UNITS, Census
from leakgauge.privacy.plan import MAX_NOISE
from leakgauge.privacy.queries import Split
from leakgauge.release.evidence import Evidence
from leakgauge.release.policy import policy_of
from leakgauge.session.folder import Key, RunFolder
from leakgauge.session.ledger import Ledger, draws
from leakgauge.session.ledger_file import entries
from leakgauge.session.private import PrivateSession, Query
from leakgauge.session.records import Records
from leakgauge.training.recipe import Recipe

_COUNT = ("epsilon", "delta", "noise_multiplier", "readings")
_GAUGES = ("noise_multiplier", "rungs", "member_floor", "held_out_floor", "gain_clip")


def tickets(folder: RunFolder) -> set[str]:
    """The ids of the charges that format 1 made in this folder."""
    return {storage.read_json(path, str) for path in folder.private.glob("stages/ticket-*/value.json")}


def resume(
    folder: RunFolder, setup: Setup, options: Spending, records: Records, inputs: Key, ledger: Ledger
) -> PrivateSession | None:
    """A session on the records as they are filed, if the folder has paid for this command on them."""
    new = options.epochs, options.time, options.quantize, options.target_modules, options.classifies
    if any(new) or setup.tuner or isinstance(options, Synthesis):  # format 1 made text in another way
        return None
    tokens, stored = fingerprint(records.units), list(_stored_evidence(folder))
    session = PrivateSession(
        folder, records, {**inputs, "the records' order": tokens}, ledger, options.spend_again
    )
    if counted := queries.census(options):
        own = counted.charge.plan  # another processor finds its noise a last digit apart
        near = (own.noise_multiplier + step * math.ulp(own.noise_multiplier) for step in range(-16, 17))
        for count in (
            *(replace(own, noise_multiplier=x) for x in near),
            *(each.guarantee.count for each in stored),
        ):
            if count and (count.epsilon, count.delta) == counted.charge.cost:
                key = tokens, {name: getattr(count, name) for name in _COUNT}
                if charge_id := _ticket(folder, (key, ledger.unit)):
                    session.payment(replace(counted.charge, plan=count), charge_id)
                    _adopt(session, counted, _stage(folder, counted.name, key))
        if not session.has_paid(counted.charge):
            return None
    census = (session.spend(counted) if counted else session.public_census()).value
    old = _with_old_defaults(options, census)
    fresh = design_run(old, census) if isinstance(old, Gated) else design_training(old, census)
    names = {each.implementation.base_model for each in stored}
    for plan in (*_stored_plans(fresh, options, stored), fresh):
        if _adopt_plan(session, setup, options, records, plan, names):  # again, in case it was interrupted
            break
    return session if session.has_paid(queries.models_charge(options, fresh)) else None


def _with_old_defaults(options: Spending, census: Census) -> Spending:
    """The share held out and the schedule that format 1 chose, wherever the command leaves them open."""
    units, chosen = census.units, dict[str, float]()
    if isinstance(options, Gated):
        chosen["holdout"] = options.holdout or (0.25 if units < 2500 else min(0.4, 2000 / units))
        units = max(round(units * (1 - chosen["holdout"])), LEAST_UNITS)
    records = sampled_records(options, replace(census, units=units))
    of_units, visits = (n * min(max(math.sqrt(4000 / n), 1), 4) for n in (units, records))
    size = options.batch_size or min(math.ceil(visits / max(4, round(of_units ** (2 / 3) / 18))), records)
    chosen |= {"batch_size": size, "steps": options.steps or math.ceil(visits / min(size, records))}
    return options.model_copy(update=chosen)


def _stored_plans(fresh: TrainingPlan, options: Spending, stored: list[Evidence]) -> Iterator[TrainingPlan]:
    """Those of finished runs that this command asks for. Today's rules may call for other noise."""

    def settled(each: TrainingPlan) -> list[object]:
        return [replace(rung.plan, noise_multiplier=MAX_NOISE) for rung in each.guarantee.rungs]

    asked = [
        "epsilon",
        "ladder",
        "delta",
        "public_count",
        *["max_advantage"] * bool(getattr(fresh, "reason", None)),
    ]
    policy = policy_of(options, text=False)
    for guarantee, old in ((each.guarantee, each.specification.policy) for each in stored):
        recipes = tuple(recipe_of(options, rung.plan) for rung in guarantee.rungs)
        plan = replace(fresh, guarantee=guarantee, recipes=recipes)
        if settled(plan) == settled(fresh) and all(
            getattr(policy, name) == getattr(old, name) for name in asked
        ):
            yield (
                replace(plan, gauges=guarantee.gauges)
                if isinstance(plan, Design) and guarantee.gauges
                else plan
            )


def _adopt_plan(
    session: PrivateSession,
    setup: Setup,
    options: Spending,
    records: Records,
    plan: TrainingPlan,
    names: set[str],
) -> bool:
    """If the folder has the plan's first model, or an unused charge of the plan's cost."""
    folder, charge, split = session.folder, queries.models_charge(options, plan), None
    if isinstance(plan, Design):
        split = _stage(folder, "split", (fingerprint(records.units), plan.holdout, plan.audit_rate))
        sides = Split(**load_file(split / "split.safetensors")) if split.exists() else None
        records = replace(records, split=sides, audit_cap=plan.audit_cap)
    models = [_model(folder, setup, records, recipe, names) for recipe in plan.recipes]
    serial = models[0] and storage.digest(read_trained(models[0]).digest)
    known = [entry for entry in entries() if entry.ticket in tickets(folder) and entry.part == "models"]
    paid = [e for e in known if math.isclose(e.epsilon, charge.cost[0], rel_tol=1e-6)]
    entry = next((each for each in paid if each.used.get("model 0") == serial), None)
    if models[0] and paid and not entry and all("model 0" in each.used for each in paid):
        raise storage.Damaged(f"{models[0]} is damaged; restore it from a backup, or delete it")
    if not (entry or (models[0] and (paid or not known))):
        return False
    ticket = entry.ticket if entry else next((each.ticket for each in paid if not each.used), None)
    if isinstance(plan, Design) and split and split.exists():
        folder.stage("split", session.split_key(plan.holdout, plan.audit_rate), partial(_copy, split))
        session.hold_out(plan.holdout, plan.audit_rate, plan.audit_cap)
    session.payment(charge, ticket)
    for rung, old in enumerate(models):
        query = queries.model(folder, setup, charge, rung)
        if old and (stage := _adopt(session, query, old)) and isinstance(plan, Design):
            trained, sample = query.read(stage), records.sample
            key = (
                trained.digest,
                sample.member.tolist(),
                sample.owner.tolist(),
                sample.texts,
                {name: getattr(plan.gauges, name) for name in _GAUGES},
            )
            control = checks.positive_control(folder, setup)
            gauges = queries.gauges(
                folder, setup, queries.models_charge(options, plan), rung, trained, control
            )
            _adopt(session, gauges, _stage(folder, "gauges", key))
    return True


def _model(folder: RunFolder, setup: Setup, records: Records, recipe: Recipe, names: set[str]) -> Path | None:
    """The stage that holds this recipe's model, from the same weights under any of their earlier names."""
    base, planned = setup.base, vars(recipe.plan)
    for stage in folder.private.glob("stages/model-*"):
        plan = storage.read_json(stage / "training.json", dict[str, Any])["recipe"]["plan"]
        noise = plan.get("noise_multiplier", 0)
        if (
            plan != planned | {"noise_multiplier": noise}
            or abs(noise / planned["noise_multiplier"] - 1) > 1e-6
        ):
            continue
        for name in {*names, base.name, str(Path(base.name).resolve())}:
            inputs = (name, base.revision, setup.options.precision), fingerprint(records.training)
            if stage == _stage(folder, "model", (*inputs, vars(recipe) | {"plan": plan})):
                return stage
    return None


def _adopt(session: PrivateSession, query: Query[Any, Any], old: Path) -> Path | None:
    """Format 1 had no digests of its own, but the ledger knows each answer by one."""

    def build(stage: Path) -> None:
        value, marks = old / "value.json", [path.name for path in old.glob("serial-*")]
        answer = storage.read_json(value, dict[str, Any]) if value.exists() else query.read(old).digest
        serial = storage.digest(answer, *marks)
        if (known := draws(session.payment(query.charge).id, query.name)) and serial not in known:
            raise storage.Damaged(f"{old} is damaged; restore it from a backup, or delete it")
        _copy(old, stage)
        (stage / "serial").write_text(serial)

    return session.folder.stage(*session.address(query), build) if old.exists() else None


def _copy(old: Path, stage: Path) -> None:
    shutil.copytree(old, stage, dirs_exist_ok=True)


def _stage(folder: RunFolder, name: str, inputs: object) -> Path:
    return folder.private / "stages" / f"{name}-{storage.digest(1, inputs)[:20]}"


def _ticket(folder: RunFolder, inputs: object) -> str | None:
    path = _stage(folder, "ticket", inputs) / "value.json"
    return storage.read_json(path, str) if path.exists() else None


def _stored_evidence(folder: RunFolder) -> Iterator[Evidence]:
    for path in (*folder.root.glob("*/report.json"), *folder.private.glob("earlier/**/report.json")):
        report = storage.read_json(path, dict[str, Any])
        evidence = (report.get("run") or report).get("evidence", report)
        if evidence and evidence.get("format_version") == 1 and "specification" in evidence:
            yield TypeAdapter(Evidence).validate_python(evidence)
