"""`report`: a stored result as JSON and as a page."""

import os
from collections.abc import Sequence
from dataclasses import replace
from importlib.metadata import version
from pathlib import Path
from typing import Any, cast

from leakgauge import store
from leakgauge.auditing.findings import Exposed
from leakgauge.errors import LeakgaugeError
from leakgauge.ledger import spent_now
from leakgauge.reporting import dossier
from leakgauge.reporting.evidence import Evidence, Specification
from leakgauge.reporting.results import (
    AuditResult,
    PlanResult,
    Quoted,
    ReportResult,
    RunResult,
    SynthesisResult,
)
from leakgauge.settings import Settings
from leakgauge.store import RunFolder

Reported = RunResult | SynthesisResult | AuditResult
_KINDS: dict[str, Any] = {"audit": AuditResult, "report": RunResult | SynthesisResult}


def versions() -> dict[str, str]:
    return {name: version(name) for name in ("leakgauge", "torch", "transformers", "peft", "dp-accounting")}


def write_reports(result: Reported, quoted: Sequence[Exposed] | Quoted) -> None:
    """Records' text is kept apart from the result, which is printed and ends up in logs."""
    from leakgauge.reporting.page import render_page

    store.write_json(result.report.with_suffix(".exposed.json"), quoted)
    store.write_json(result.report.with_suffix(".json"), result)
    store.write_text(result.report, render_page(result, quoted))


def write_plan(folder: RunFolder, result: PlanResult, evidence: Evidence) -> PlanResult:
    from leakgauge.reporting.page import render_plan

    page = folder.private / "plan.html"
    store.write_json(page.with_suffix(".json"), evidence)
    store.write_text(page, render_plan(result, evidence))
    return replace(result, report=page)


def report(run: str | os.PathLike[str]) -> ReportResult:
    """Rebuild the reports of a finished run or audit from its stored results."""
    names = [name for name in _KINDS if Path(run, "private", f"{name}.json").is_file()]
    if not (store.is_run_folder(Path(run)) and names):
        raise LeakgaugeError(f"{os.fspath(run)} is not the folder of a finished run or audit")
    with store.open_run(Path(run)) as folder:
        for name in names:
            page = folder.private / f"{name}.html"
            result = _current(store.read_json(page.with_suffix(".json"), _KINDS[name]), folder, page)
            shown, kind = (
                page.with_suffix(".exposed.json"),
                Quoted if isinstance(result, SynthesisResult) else list[Exposed],
            )
            write_reports(result, store.read_json(shown, cast(Any, kind)) if shown.exists() else [])
    return ReportResult(result.verdict, result.report)


def _current(result: Any, folder: RunFolder, page: Path) -> Any:
    """The folder may have been moved since, and the ledger may have grown."""
    moved = replace(result, report=page)
    if isinstance(result, SynthesisResult):
        file = folder.root / result.synthetic.relative_to(result.report.parents[1])
        moved = replace(moved, synthetic=file, run=result.run and _current(result.run, folder, page))
    if isinstance(result, RunResult):
        ledger = spent_now(result.ticket, result.ledger) if result.ticket and result.ledger else None
        moved = replace(moved, ledger=ledger, evidence=result.evidence or _migrated(result))
    return replace(moved, release=folder.release) if getattr(result, "release", None) else moved


def _migrated(run: RunResult) -> Evidence:
    """The evidence of a run that was stored before 0.3.0, which had no policy."""
    kept = ("user", "ladder", "delta", "budget", "public_count", "max_advantage", "min_gain")
    options = {name: run.settings[name] for name in kept if name in run.settings}
    options |= {} if options.get("ladder") else {"epsilon": run.settings["epsilon"]}
    policy = dossier.policy_of(Settings(**options, probes=run.settings.get("probes", 0)), "model", gated=True)
    policy, trials = policy if run.checks else replace(policy, attacks=("membership",)), run.private_trials
    logs = [trial.training for trial in trials if trial.training]
    return dossier.assemble(
        run.verdict,
        run.summary,
        run.guarantee,
        Specification(policy, store.digest(policy), False, ()),
        dossier.implementation(run.settings["model"], run.settings["revision"], logs, run.versions),
        run.chosen,
        [trial.gates for trial in trials if trial.gates],
        run.checks.positive_control if run.checks else None,
        run.checks.canaries if run.checks else None,
    )
