"""The demo's figures in the terms of LLM-CEG (Mivule, arXiv 2604.23795)."""

from leakgauge.reporting.results import PaperComparison, RunResult

HEADERS = ("Against no privacy", "Advantage", "General-text utility")
NOTE = (
    "Utility is the baseline's general-text perplexity over the model's. The paper gives no formula, data or "
    "settings, so only the shape of its result can be compared. The untuned base model does well on both of "
    "its gauges, which is why the utility gate asks for a gain on held-out records instead."
)


def compare_with_paper(result: RunResult) -> tuple[PaperComparison, ...]:
    baseline = result.baseline
    if baseline is None:
        return ()
    return tuple(
        PaperComparison(
            trial.name,
            1 - trial.advantage.value / baseline.advantage.value if baseline.advantage.value else None,
            baseline.general_perplexity.value / trial.general_perplexity.value - 1,
        )
        for trial in (*result.private_trials, result.base)
    )


def paper_rows(result: RunResult) -> list[tuple[str, str, str]]:
    rows = [("the paper", "-71.5%", "+47% to +50%")]
    for row in result.paper:
        change = "n/a" if row.advantage_reduction is None else f"{-row.advantage_reduction:+.1%}"
        rows.append((row.name, change, f"{row.general_utility_gain:+.0%}"))
    return rows
