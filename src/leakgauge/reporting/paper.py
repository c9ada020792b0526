"""The demo's figures in the terms of LLM-CEG (Mivule, arXiv 2604.23795)."""

from collections.abc import Sequence
from dataclasses import dataclass

HEADERS = ("Against no privacy", "Advantage", "General-text utility")
NOTE = (
    "Utility is the baseline's general-text perplexity over the model's. The paper gives no formula, data or "
    "settings, so only the shape of its result can be compared. The untuned base model does well on both of "
    "its gauges, which is why the utility gate asks for a gain on held-out records instead."
)


@dataclass(frozen=True)
class PaperComparison:
    """A private model by LLM-CEG's two gauges, as fractions of the non-private baseline."""

    name: str
    advantage_reduction: float | None
    general_utility_gain: float


def paper_rows(comparisons: Sequence[PaperComparison]) -> list[tuple[str, str, str]]:
    rows = [("the paper", "-71.5%", "+47% to +50%")]
    for row in comparisons:
        change = "n/a" if row.advantage_reduction is None else f"{-row.advantage_reduction:+.1%}"
        rows.append((row.name, change, f"{row.general_utility_gain:+.0%}"))
    return rows
