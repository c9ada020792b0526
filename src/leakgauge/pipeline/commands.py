"""The commands that take data. PyTorch is imported only once the options and the data are accepted."""

import os
import shlex
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from leakgauge import store
from leakgauge.data.general import general_text
from leakgauge.data.read import Source
from leakgauge.data.shapes import Data, load_records
from leakgauge.data.table import column_key
from leakgauge.errors import LeakgaugeError, UsageError
from leakgauge.ledger import Ledger
from leakgauge.pipeline import design
from leakgauge.pipeline.report import write_reports
from leakgauge.privacy.census import LEAST_UNITS, exact_census
from leakgauge.reporting.paper import compare_with_paper
from leakgauge.reporting.results import AuditResult, PlanResult, PlantResult, RunResult, TrainResult
from leakgauge.settings import Settings, resolve

if TYPE_CHECKING:
    from leakgauge.pipeline.prepare import Job


def run(data: Source, **options: Any) -> RunResult:
    """Train, attack, gauge and adjust; then report, and release the model that passes."""
    return _run(data, resolve("run", options))


def demo(**options: Any) -> RunResult:
    """The LLM-CEG experiment on generated clinical records."""
    from leakgauge.data.clinical import clinical_records

    settings = resolve("demo", options)
    return _run(clinical_records(settings.records, settings.seed), settings, with_paper=True)


def plan(data: Source, **options: Any) -> PlanResult:
    """What `run` would do. It uses the exact counts, writes nothing and spends nothing."""
    job = _prepare(data, resolve("plan", options), spends=False)
    from leakgauge.pipeline.estimate import estimate

    return estimate(job, design.design_run(job.settings, exact_census(job.sizes)))


def train(data: Source, **options: Any) -> TrainResult:
    """One model on all the records, with no audit."""
    settings = resolve("train", options)
    job = _prepare(data, settings, spends=not settings.no_privacy)
    from leakgauge.pipeline import spending, stages

    with store.open_run(_out_folder(data, settings)) as folder:
        job.announce()
        if settings.no_privacy:
            guarantee, ticket, recipe = None, None, design.ordinary_recipe(settings, job.summary.usable)
        else:
            with job.ledger.lock():
                guarantee = design.design_training(settings, spending.census(folder, job))
                recipe = design.recipe_of(settings, guarantee.rungs[0].plan)
                ticket = spending.charge(folder, job, guarantee, recipe)
        trained = stages.train(folder, job, job.units, recipe, "model")
        model, spent = trained.folder, None
        if guarantee and ticket:
            job.ledger.use(ticket, "model 0", trained.digest)
            model, spent = stages.release(folder, job, trained, guarantee, 0) / "model", job.ledger.spent()
    return TrainResult(model, guarantee, trained.log.tokens_per_second, job.summary, trained.log, spent)


def audit(
    model: str | os.PathLike[str],
    members: Source | None = None,
    non_members: Source | None = None,
    **options: Any,
) -> AuditResult:
    """Attack a model that was trained anywhere. Give its members and non-members, or `canaries`."""
    settings, name = resolve("audit", options), os.fspath(model)
    out = settings.out or Path("leakgauge-audit")
    if settings.canaries and members is None and non_members is None:
        from leakgauge.pipeline.audit import audit_canaries

        return audit_canaries(name, settings.canaries, settings, out)
    if settings.canaries or members is None or non_members is None:
        raise UsageError("give both --members and --non-members, or else --canaries")
    if any(options.get(claim) is not None for claim in ("epsilon", "noise_multiplier")):
        raise UsageError(
            "only --canaries can test a claim, since the bound needs a fair coin for each record"
        )
    inside, outside = _load(members, settings), _load(non_members, settings)
    from leakgauge.pipeline.audit import audit_members

    return audit_members(name, inside, outside, settings, out)


def plant(data: Source, **options: Any) -> PlantResult:
    """Write a copy of the data with canaries in it, to train on anywhere and then `audit`."""
    settings = resolve("plant", options)
    records = _load(data, settings)
    from leakgauge.pipeline.plant import plant_canaries

    return plant_canaries(records, settings, settings.out or Path("leakgauge-canaries"))


def _load(data: Source, settings: Settings) -> Data:
    return load_records(data, settings.columns, settings.encoding, settings.user)


def _run(data: Source, settings: Settings, with_paper: bool = False) -> RunResult:
    passages = load_records(settings.general_text or general_text()).records
    job = _prepare(data, settings, spends=True)
    from leakgauge.lm.encode import encode
    from leakgauge.pipeline.loop import run_loop

    if len(job.units) < LEAST_UNITS:
        raise LeakgaugeError(
            f"a run needs at least {LEAST_UNITS} {settings.unit}s, and there are {len(job.units)}"
        )
    general = [
        example for example in encode(passages, job.base.tokenizer, job.max_length) if len(example.ids)
    ]
    if len(general) < 2:
        raise LeakgaugeError("--general-text needs at least two records, one a line")
    with store.open_run(_out_folder(data, settings)) as folder:
        job.announce()
        result, exposed = run_loop(folder, job, general)
        if with_paper:
            result = replace(result, paper=compare_with_paper(result))
        write_reports(result, exposed)
    return result


def _prepare(data: Source, settings: Settings, spends: bool) -> "Job":
    records = _load(data, settings)
    if records.person_column and not (settings.record_level or settings.no_privacy):
        name = records.person_column[:40]
        raise UsageError(
            f"the column {name!r} looks like a person's id, and some ids have several records. Give "
            f"--user {shlex.quote(name)} to protect whole people, or --record-level for single records only"
        )
    unit = f"user (column {column_key(settings.user)!r})" if settings.user else "record"
    ledger = Ledger(records.digest, settings.dataset, unit, settings.budget)
    if spends and not store.is_run_folder(_out_folder(data, settings)):  # an earlier run may have paid
        ledger.check(settings.top_epsilon)
    from leakgauge.pipeline.prepare import prepare

    return prepare(records, settings, ledger)


def _out_folder(data: Source, settings: Settings) -> Path:
    return settings.out or Path(f"leakgauge-{Path(data).stem if isinstance(data, str | Path) else 'run'}")
