import os
from pathlib import Path

from leakgauge.reporting.results import ReportResult
from leakgauge.workflow.reports import rebuild_reports

ARGUMENTS = ("run",)


def report(run: str | os.PathLike[str]) -> ReportResult:
    """Rebuild the reports of a finished run or audit from its stored results."""
    return rebuild_reports(Path(run))
