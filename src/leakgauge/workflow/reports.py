"""A result as JSON and as a page."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, cast

from leakgauge import storage
from leakgauge.auditing.findings import Exposed
from leakgauge.errors import LeakgaugeError
from leakgauge.reporting.audit_result import AuditResult
from leakgauge.reporting.page import render_page
from leakgauge.reporting.results import ReportResult
from leakgauge.reporting.run_results import Quoted, RunResult, SynthesisResult
from leakgauge.session.folder import RunFolder, is_run_folder, open_run
from leakgauge.session.totals import spent_now

Reported = RunResult | SynthesisResult | AuditResult
_KINDS: dict[str, Any] = {"audit": AuditResult, "report": RunResult | SynthesisResult}


def write_reports(result: Reported, quoted: Sequence[Exposed] | Quoted) -> None:
    """Records' text is kept apart from the result, which is printed and ends up in logs."""
    storage.write_json(result.report.with_suffix(".exposed.json"), quoted)
    storage.write_json(result.report.with_suffix(".json"), result)
    storage.write_text(result.report, render_page(result, quoted))


def rebuild_reports(run: Path) -> ReportResult:
    names = [name for name in _KINDS if Path(run, "private", f"{name}.json").is_file()]
    if not (is_run_folder(run) and names):
        raise LeakgaugeError(f"{run} is not the folder of a finished run or audit")
    with open_run(run) as folder:
        for name in names:
            page = folder.private / f"{name}.html"
            result = _current(storage.read_json(page.with_suffix(".json"), _KINDS[name]), folder, page)
            shown, kind = (
                page.with_suffix(".exposed.json"),
                Quoted if isinstance(result, SynthesisResult) else list[Exposed],
            )
            write_reports(result, storage.read_json(shown, cast(Any, kind)) if shown.exists() else [])
    return ReportResult(result.verdict, result.report)


def _current(result: Any, folder: RunFolder, page: Path) -> Any:
    """The folder may have been moved since, and the ledger may have grown."""
    moved = replace(result, report=page)
    if isinstance(result, SynthesisResult):
        file = folder.root / result.synthetic.relative_to(result.report.parents[1])
        moved = replace(moved, synthetic=file, run=result.run and _current(result.run, folder, page))
    if isinstance(result, RunResult):
        if not result.evidence:
            raise LeakgaugeError(f"{page} is from before leakgauge 0.3.0; rebuild it once with 0.4.0")
        ledger = spent_now(result.ticket, result.ledger) if result.ticket and result.ledger else None
        moved = replace(moved, ledger=ledger)
    return replace(moved, release=folder.release) if getattr(result, "release", None) else moved
