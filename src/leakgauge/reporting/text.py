"""Results as terminal text."""

from collections.abc import Iterable, Sequence

from tabulate import tabulate

from leakgauge.reporting import paper, wording
from leakgauge.reporting.results import (
    AccountResult,
    PlanResult,
    ReportResult,
    Result,
    RunResult,
    TrainResult,
)
from leakgauge.reporting.wording import bound, interval


def render_text(result: Result) -> str:
    match result:
        case AccountResult():
            lines = _account(result)
        case PlanResult():
            lines = _plan(result)
        case TrainResult():
            lines = _train(result)
        case RunResult():
            lines = _run(result)
        case ReportResult():
            lines = [f"Report: {result.report}"]
    return "\n".join(lines)


def _table(rows: Iterable[Sequence[str]], headers: Sequence[str]) -> str:
    return tabulate(rows, headers, disable_numparse=True)


def _account(result: AccountResult) -> list[str]:
    unit = "one record" if result.group_size == 1 else f"a group of {result.group_size} records"
    return [
        f"Epsilon {bound(result.epsilon)} at delta {result.delta:g} for adding or removing {unit}.",
        f"Noise multiplier {result.noise_multiplier:.6g}, {result.steps:,} steps, "
        f"Poisson sampling at rate {result.sampling_rate:g}.",
        f"No attack can exceed an advantage of {bound(result.advantage)}, or a true positive rate of "
        f"{bound(result.tpr_at_1pct)} at 1% false positives.",
    ]


def _plan(result: PlanResult) -> list[str]:
    design = result.design
    rows = [
        (f"epsilon {r.proved.epsilon:g}", bound(r.proved.advantage), bound(r.proved.tpr_at_1pct))
        for r in result.guarantee.rungs
    ]
    minutes = dict.fromkeys(f"{max(s / 60, 1):,.0f}" for s in (result.least_seconds, result.most_seconds))
    lines = [
        *wording.data_lines(result.data),
        *wording.design_lines(design),
        "",
        _table(rows, ("Model", "Proved advantage", "Proved true positives at 1% false")),
        "",
        f"{design.holdout:.0%} of the records are held out. That can show an advantage below "
        f"{design.advantage_resolution:.2f}, and a gain above {design.gain_resolution:.2f} nats a token.",
        f"Time on this machine: roughly {' to '.join(minutes)} minute(s).",
    ]
    if result.guarantee.count:
        lines.append("A run starts from a noised count of the records, so its settings will differ a little.")
    return lines


def _train(result: TrainResult) -> list[str]:
    log = result.training
    return [
        wording.guarantee_line(result.guarantee)
        if result.guarantee
        else "No privacy: do not release this model.",
        f"{wording.recipe_line(log.recipe)}.",
        f"{result.tokens_per_second:,.0f} tokens a second on the {log.self_check.path} path "
        f"({log.device}, {log.self_check.precision}). The model was not attacked or gauged.",
        f"Model: {result.model}",
    ]


def _run(result: RunResult) -> list[str]:
    rows = [
        (
            trial.name,
            interval(trial.advantage),
            interval(trial.perplexity, ".1f"),
            f"{trial.general_perplexity.value:.1f}",
            f"{trial.gates.privacy} ({trial.gates.privacy_basis})" if trial.gates else "",
            trial.gates.utility if trial.gates else "",
        )
        for trial in (result.base, *result.trials)
    ]
    lines = [_table(rows, ("Model", "Advantage", "Held-out perplexity", "General", "Privacy", "Utility")), ""]
    if result.paper:
        lines += [_table(paper.paper_rows(result), paper.HEADERS), "", paper.NOTE, ""]
    return [
        *lines,
        f"{result.verdict.upper()}. {result.summary[0]}",
        *result.summary[1:],
        *filter(None, [result.reason]),
        wording.guarantee_line(result.guarantee),
        f"Report:  {result.report}",
        f"Release: {result.release or 'none'}",
    ]
