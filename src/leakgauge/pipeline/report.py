"""`report`: a stored result as JSON and as a page."""

import os
from collections.abc import Sequence
from dataclasses import replace
from importlib.metadata import version
from pathlib import Path

from leakgauge import store
from leakgauge.auditing.findings import Exposed
from leakgauge.errors import LeakgaugeError
from leakgauge.ledger import spent_now
from leakgauge.reporting.results import AuditResult, ReportResult, RunResult

_KINDS: dict[str, type[RunResult | AuditResult]] = {"audit": AuditResult, "report": RunResult}


def versions() -> dict[str, str]:
    return {name: version(name) for name in ("leakgauge", "torch", "transformers", "peft", "dp-accounting")}


def write_reports(result: RunResult | AuditResult, exposed: Sequence[Exposed]) -> None:
    """The exposed records are kept apart from the result, which is printed and ends up in logs."""
    from leakgauge.reporting.page import render_page

    store.write_json(result.report.with_suffix(".exposed.json"), exposed)
    store.write_json(result.report.with_suffix(".json"), result)
    store.write_text(result.report, render_page(result, exposed))


def report(run: str | os.PathLike[str]) -> ReportResult:
    """Rebuild the reports of a finished run or audit from its stored results."""
    names = [name for name in _KINDS if Path(run, "private", f"{name}.json").is_file()]
    if not (store.is_run_folder(Path(run)) and names):
        raise LeakgaugeError(f"{os.fspath(run)} is not the folder of a finished run or audit")
    with store.open_run(Path(run)) as folder:
        for name in names:
            # The folder may have been moved since.
            page = folder.private / f"{name}.html"
            result = replace(store.read_json(page.with_suffix(".json"), _KINDS[name]), report=page)
            if isinstance(result, RunResult):
                ledger = spent_now(result.ticket, result.ledger) if result.ticket and result.ledger else None
                result = replace(result, release=result.release and folder.release, ledger=ledger)
            shown = page.with_suffix(".exposed.json")
            write_reports(result, store.read_json(shown, list[Exposed]) if shown.exists() else [])
    return ReportResult(result.verdict, result.report)
