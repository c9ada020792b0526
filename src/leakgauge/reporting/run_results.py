"""The results of `train`, `run` and `synthesize`."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from leakgauge.auditing.detection import Detection
from leakgauge.auditing.findings import (
    CanaryFindings,
    Controls,
    Exposed,
    Extraction,
    PositiveControl,
    Utility,
)
from leakgauge.auditing.gates import Gates, Verdict
from leakgauge.auditing.statistics import AttackResult, Estimate
from leakgauge.data.labelled import Labelled
from leakgauge.data.shapes import DataSummary
from leakgauge.privacy.guarantee import Guarantee, Rung
from leakgauge.release.evidence import Evidence
from leakgauge.reporting import paper, plain, wording
from leakgauge.reporting.audit_result import AuditResult
from leakgauge.reporting.paper import PaperComparison
from leakgauge.reporting.results import Result, table
from leakgauge.reporting.wording import interval
from leakgauge.session.totals import Spent
from leakgauge.storage import FORMAT_VERSION
from leakgauge.training.recipe import TrainingLog
from leakgauge.training.sampling import Comparison


@dataclass(frozen=True)
class Trial:
    """One model. Only `gates` is noised; the other figures are exact, and so confidential."""

    name: str
    epsilon: float | None
    advantage: Estimate
    perplexity: Estimate | None  # a classifier has an accuracy in place of these two
    general_perplexity: Estimate | None
    attacks: dict[str, AttackResult]
    gates: Gates | None
    training: TrainingLog | None
    detection: Detection | None = None
    accuracy: Estimate | None = None

    @property
    def usefulness(self) -> dict[str, str]:
        """Its figures, by their headings."""
        if self.perplexity and self.general_perplexity:
            return {
                "Held-out perplexity": interval(self.perplexity, ".1f"),
                "General": f"{self.general_perplexity.value:.1f}",
            }
        return {"Held-out accuracy": interval(self.accuracy)} if self.accuracy else {}


@dataclass(frozen=True)
class ClassAccuracy:
    label: str
    records: int  # held out
    accuracy: Estimate
    released: bool  # the classifier can give this label


@dataclass(frozen=True)
class Evaluated:
    """On the file of --eval."""

    records: int
    measure: Literal["accuracy", "perplexity"]
    before: Estimate  # the tuning
    after: Estimate

    def line(self) -> str:
        style, better = (".3f", "higher") if self.measure == "accuracy" else (".1f", "lower")
        return (
            f"On the {self.records:,} records of --eval, {self.measure} is "
            f"{interval(self.after, style)}; before "
            f"tuning it was {self.before.value:{style}} ({better} is better)."
        )


@dataclass(frozen=True)
class Checks:
    """A run's audit beyond the gauges. Only the two that use no private record can affect the release."""

    examined: int  # the rung that the canaries and the extraction attacks looked at
    positive_control: PositiveControl
    controls: Controls
    canaries: CanaryFindings
    extraction: dict[str, Extraction]


@dataclass(frozen=True)
class Quoted:
    """Text for the confidential page of `synthesize`. It stays out of the result, which ends up in logs."""

    by_text: tuple[Exposed, ...]
    samples: tuple[Labelled, ...]
    by_model: tuple[Exposed, ...] = ()


@dataclass(frozen=True, repr=False)
class TrainResult(Result):
    model: Path
    guarantee: Guarantee | None
    tokens_per_second: float
    data: DataSummary
    training: TrainingLog
    ledger: Spent | None
    evaluated: Evaluated | None = None

    def lines(self) -> list[str]:
        log = self.training
        return [
            wording.guarantee_line(self.guarantee)
            if self.guarantee
            else "No privacy: do not release this model.",
            *([wording.ledger_line(self.ledger)] if self.ledger else []),
            f"{wording.recipe_line(log.recipe)}.",
            f"{self.tokens_per_second:,.0f} tokens a second on the {log.self_check.path} path "
            f"({log.device}, {log.self_check.precision}). The model was not attacked.",
            *([self.evaluated.line()] if self.evaluated else []),
            f"Model: {self.model}",
        ]


@dataclass(frozen=True, repr=False)
class RunResult(Result):
    verdict: Verdict
    summary: tuple[str, ...]
    guarantee: Guarantee
    chosen: int | None  # index into guarantee.rungs
    report: Path
    release: Path | None
    base: Trial | None  # None if no model was tuned
    trials: tuple[Trial, ...]
    data: DataSummary
    trained: int
    audited_members: int
    held_out: int
    reason: str | None
    settings: dict[str, Any]
    versions: dict[str, str]
    audit_cap: int = 1
    comparison: Comparison | None = None
    ledger: Spent | None = None  # never in release/: it tells which earlier data was the same
    ticket: str | None = None  # names this run in the ledger
    checks: Checks | None = None
    paper: tuple[PaperComparison, ...] = ()
    evidence: Evidence | None = None  # the part that may be released
    fingerprint: str | None = None  # of the release
    classes: tuple[ClassAccuracy, ...] = ()  # a classifier's, the worst first
    evaluated: Evaluated | None = None
    format_version: int = FORMAT_VERSION

    @property
    def baseline(self) -> Trial | None:
        return next((trial for trial in self.trials if trial.epsilon is None), None)

    @property
    def private_trials(self) -> list[Trial]:
        """In the order of `guarantee.rungs`; rungs that were not reached are absent."""
        return [trial for trial in self.trials if trial.epsilon is not None]

    @property
    def rungs(self) -> dict[str, Rung]:
        """Those that were reached, by their trials' names."""
        return dict(zip((trial.name for trial in self.private_trials), self.guarantee.rungs, strict=False))

    def beside_the_paper(self) -> tuple[PaperComparison, ...]:
        if (baseline := self.baseline) is None or self.base is None or not baseline.general_perplexity:
            return ()
        return tuple(
            PaperComparison(
                trial.name,
                1 - trial.advantage.value / baseline.advantage.value if baseline.advantage.value else None,
                baseline.general_perplexity.value / trial.general_perplexity.value - 1,
            )
            for trial in (*self.private_trials, self.base)
            if trial.general_perplexity
        )

    def lines(self) -> list[str]:
        return [*self.trial_lines(), *_closing(self, self)]

    def classes_line(self) -> str | None:
        """The labels' names are in the report alone, since one that is not released may be a secret."""
        if not self.classes:
            return None
        weak, dropped = (
            sum(each.accuracy.value < 0.5 for each in self.classes),
            sum(not each.released for each in self.classes),
        )
        rare = f" Too rare to be released: {dropped:,}; if they are no secret, list them with --labels."
        line = f"Classes with an accuracy below one half: {weak:,} of {len(self.classes):,}."
        return line + rare * bool(dropped)

    def trial_lines(self) -> list[str]:
        if self.base is None:
            return []
        rows = [
            (
                trial.name,
                interval(trial.advantage),
                *trial.usefulness.values(),
                f"{trial.gates.privacy} ({trial.gates.privacy_basis})" if trial.gates else "",
                trial.gates.utility if trial.gates else "",
            )
            for trial in (self.base, *self.trials)
        ]
        lines = [
            table(rows, ("Model", "Advantage", *self.base.usefulness, "Privacy", "Usefulness")),
            "",
        ]
        if self.paper:
            lines += [table(paper.paper_rows(self.paper), paper.HEADERS), "", paper.NOTE, ""]
        return lines


@dataclass(frozen=True, repr=False)
class SynthesisResult(Result):
    verdict: Verdict
    summary: tuple[str, ...]
    guarantee: Guarantee | None
    report: Path
    release: Path | None
    trials: tuple[Trial, ...]
    synthetic: Path  # in the release or, without one, in private/
    records: int
    audit: AuditResult  # of the text, against the training and the held-out units
    echo: AuditResult | None
    utility: Utility
    run: RunResult | None  # None without privacy
    format_version: int = FORMAT_VERSION

    def lines(self) -> list[str]:
        return [
            *(self.run.trial_lines() if self.run else []),
            *(line for audit in (self.audit, self.echo) if audit for line in (*audit.attack_lines(), "")),
            table(wording.utility_rows(self.utility), ("Utility", "Synthetic", "Real")),
            "",
            *_closing(self, self.run),
            f"Text:    {self.synthetic} ({self.records:,} records{', private' * (not self.release)})",
        ]


def _closing(result: RunResult | SynthesisResult, run: RunResult | None) -> list[str]:
    lines = wording.verdict_lines(result.verdict, result.summary)
    if run:
        lines += [
            *(plain.cautions(run.evidence) if run.evidence else []),
            *filter(None, [run.reason, run.classes_line(), run.evaluated.line() if run.evaluated else None]),
            *([wording.canary_line(run.checks.canaries)] if run.checks else []),
            wording.guarantee_line(run.guarantee),
            *([wording.ledger_line(run.ledger)] if run.ledger else []),
        ]
    return [*lines, f"Report:  {result.report}", f"Release: {result.release or 'none'}"]
