"""`run` and `demo`: release the model that passes."""

from dataclasses import replace
from pathlib import Path

from leakgauge.data.shapes import Data
from leakgauge.methods import checks
from leakgauge.options import Gated
from leakgauge.reporting.run_results import RunResult
from leakgauge.workflow.decide import decide
from leakgauge.workflow.examine import examine
from leakgauge.workflow.prepare import open_job
from leakgauge.workflow.publish import publish
from leakgauge.workflow.reports import write_reports


def run_model(data: Data, options: Gated, out: Path, with_paper: bool = False) -> RunResult:
    with open_job(data, options, out) as job:
        folder = job.session.folder
        decision = decide(job, options, checks.positive_control(folder, job.setup))
        result, exposed = examine(job, options, decision, publish(folder, decision.release))
        result = replace(result, paper=result.beside_the_paper() if with_paper else ())
        write_reports(result, exposed)
    return result
