"""`run`, `plan`, `train` and `demo`. PyTorch is imported only once the options and the data are accepted."""

from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from leakgauge import store
from leakgauge.data.general import general_text
from leakgauge.data.read import Source
from leakgauge.data.shapes import load_records
from leakgauge.errors import LeakgaugeError
from leakgauge.pipeline import design
from leakgauge.pipeline.report import write_reports
from leakgauge.reporting.paper import compare_with_paper
from leakgauge.reporting.results import PlanResult, RunResult, TrainResult
from leakgauge.settings import Settings, resolve

if TYPE_CHECKING:
    from leakgauge.pipeline.prepare import Job

_LEAST_RECORDS = 10


def run(data: Source, **options: Any) -> RunResult:
    """Train, attack, gauge and adjust; then report, and release the model that passes."""
    return _run(data, resolve("run", options))


def demo(**options: Any) -> RunResult:
    """The LLM-CEG experiment on generated clinical records."""
    from leakgauge.data.clinical import clinical_records

    settings = resolve("demo", options)
    return _run(clinical_records(settings.records, settings.seed), settings, with_paper=True)


def plan(data: Source, **options: Any) -> PlanResult:
    """What `run` would do. It uses the exact count, writes nothing and spends nothing."""
    job = _prepare(data, resolve("plan", options))
    from leakgauge.pipeline.estimate import estimate_seconds

    planned = design.design_run(job.settings, len(job.examples))
    return PlanResult(job.summary, planned.guarantee, planned, *estimate_seconds(job, planned))


def train(data: Source, **options: Any) -> TrainResult:
    """One model on all the records, with no audit."""
    settings = resolve("train", options)
    job = _prepare(data, settings)
    from leakgauge.pipeline import stages

    with store.open_run(_out_folder(data, settings)) as folder:
        job.announce()
        if settings.no_privacy:
            guarantee, recipe = None, design.ordinary_recipe(settings, len(job.examples))
        else:
            guarantee = design.design_training(settings, stages.count(folder, job))
            recipe = design.recipe_of(settings, guarantee.rungs[0].plan)
        trained = stages.train(folder, job, job.examples, recipe, "model")
        home = stages.release(folder, job, trained, guarantee, 0) if guarantee else trained
        log = stages.read_log(trained)
    return TrainResult(home / "model", guarantee, log.tokens_per_second, job.summary, log)


def _run(data: Source, settings: Settings, with_paper: bool = False) -> RunResult:
    passages = load_records(settings.general_text or general_text()).records
    job = _prepare(data, settings)
    from leakgauge.lm.encode import encode
    from leakgauge.pipeline.loop import run_loop

    if len(job.examples) < _LEAST_RECORDS:
        raise LeakgaugeError(
            f"a run needs at least {_LEAST_RECORDS} records, and there are {len(job.examples)}"
        )
    general = [
        example for example in encode(passages, job.base.tokenizer, job.max_length) if len(example.ids)
    ]
    if len(general) < 2:
        raise LeakgaugeError("--general-text needs at least two records, one a line")
    with store.open_run(_out_folder(data, settings)) as folder:
        job.announce()
        result = run_loop(folder, job, general)
        if with_paper:
            result = replace(result, paper=compare_with_paper(result))
        write_reports(folder, result)
    return result


def _prepare(data: Source, settings: Settings) -> "Job":
    records = load_records(data, settings.columns, settings.encoding)
    from leakgauge.pipeline.prepare import prepare

    return prepare(records, settings)


def _out_folder(data: Source, settings: Settings) -> Path:
    return settings.out or Path(f"leakgauge-{Path(data).stem if isinstance(data, str | Path) else 'run'}")
