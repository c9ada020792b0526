"""`report`: the stored result as JSON and as a page."""

import os
from dataclasses import replace
from pathlib import Path

from leakgauge import store
from leakgauge.errors import LeakgaugeError
from leakgauge.ledger import spent_now
from leakgauge.reporting.results import ReportResult, RunResult
from leakgauge.store import RunFolder


def write_reports(folder: RunFolder, result: RunResult) -> None:
    from leakgauge.reporting.page import render_page

    store.write_json(folder.private / "report.json", result)
    store.write_text(result.report, render_page(result))


def report(run: str | os.PathLike[str]) -> ReportResult:
    """Rebuild the report of a finished run from its stored results."""
    if not (store.is_run_folder(Path(run)) and Path(run, "private", "report.json").is_file()):
        raise LeakgaugeError(f"{os.fspath(run)} is not the folder of a finished run")
    with store.open_run(Path(run)) as folder:
        stored = store.read_json(folder.private / "report.json", RunResult)
        # The folder may have been moved since.
        result = replace(
            stored, report=folder.private / "report.html", release=stored.release and folder.release
        )
        if result.ticket and result.ledger:
            result = replace(result, ledger=spent_now(result.ticket, result.ledger))
        write_reports(folder, result)
    return ReportResult(result.verdict, result.report)
