"""`run` and `demo`: release the model that passes."""

from dataclasses import replace
from pathlib import Path

from leakgauge.data.shapes import Data
from leakgauge.options import Gated, Run
from leakgauge.reporting.run_results import RunResult
from leakgauge.workflow.classify import prepare_classifier
from leakgauge.workflow.decide import Prepared, prepare_model
from leakgauge.workflow.evaluate import evaluate
from leakgauge.workflow.examine import examine
from leakgauge.workflow.prepare import Job, Script, open_job
from leakgauge.workflow.publish import publish
from leakgauge.workflow.reports import write_reports


def run_model(
    data: Data, options: Gated, out: Path, with_paper: bool = False, script: Script | None = None
) -> RunResult:
    with open_job(data, options, out, script) as opened:
        prepared = prepare(opened, options)
        job, decision = prepared.job, prepared.decide()
        result, exposed = examine(job, options, decision, publish(job.session.folder, decision.release))
        evaluated = evaluate(job, decision.release.models[decision.release.examined].value)
        result = replace(result, evaluated=evaluated, paper=result.beside_the_paper() if with_paper else ())
        write_reports(result, exposed)
    return result


def prepare(job: Job, options: Gated) -> Prepared:
    if isinstance(options, Run) and options.classifies:
        return prepare_classifier(job, options)
    return prepare_model(job, options)
