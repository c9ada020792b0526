"""What each command returns. `--json` prints these fields, and `str()` gives the closing text."""

import html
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
from leakgauge.data.records import Shape
from leakgauge.ledger import Spent
from leakgauge.privacy.budget import Guarantee, Rung
from leakgauge.privacy.plan import GaugePlan, Method
from leakgauge.reporting.evidence import Evidence
from leakgauge.store import FORMAT_VERSION
from leakgauge.training.methods import Candidate, Comparison
from leakgauge.training.recipe import Recipe, TrainingLog


class Result:
    def __repr__(self) -> str:
        from leakgauge.reporting.text import render_text

        return render_text(self)

    def _repr_html_(self) -> str:
        """For notebooks. Like the text, it holds no private record, since notebooks get shared."""
        verdict = getattr(self, "verdict", None)
        colour = {"pass": "#1a7f37", "fail": "#b3261e", "inconclusive": "#8a5a00"}.get(verdict or "", "#888")
        style = f"border-left: 6px solid {colour}; padding: .6em 1em; white-space: pre-wrap"
        return f'<pre class="tex2jax_ignore" style="{style}">{html.escape(repr(self))}</pre>'


@dataclass(frozen=True)
class DataSummary:
    records: int
    users: int | None
    shape: Shape
    columns: tuple[str, ...]
    usable: int
    tokens: int
    records_cut: int
    tokens_cut: int
    notes: tuple[str, ...]


@dataclass(frozen=True)
class Design:
    guarantee: Guarantee
    gauges: GaugePlan
    holdout: float
    audit_rate: float
    audit_cap: int  # the records of each unit that are scored
    comparison: Comparison | None  # of the methods for users
    batch_size: float  # records a step
    recipes: tuple[Recipe, ...]  # one for each rung
    baseline: Recipe | None
    advantage_resolution: float
    gain_resolution: float
    reason: str | None  # why there is no ladder


@dataclass(frozen=True)
class Trial:
    """One model. Only `gates` is noised; the other figures are exact, and so confidential."""

    name: str
    epsilon: float | None
    advantage: Estimate
    perplexity: Estimate
    general_perplexity: Estimate
    attacks: dict[str, AttackResult]
    gates: Gates | None
    training: TrainingLog | None
    detection: Detection | None = None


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


@dataclass(frozen=True)
class PaperComparison:
    """A private model by LLM-CEG's two gauges, as fractions of the non-private baseline."""

    name: str
    advantage_reduction: float | None
    general_utility_gain: float


@dataclass(frozen=True)
class MethodCost:
    candidate: Candidate
    records_dropped: int  # of all in the file
    seconds: float  # to train one model


@dataclass(frozen=True)
class SynthesisCost:
    """What `synthesize` adds to a run. The plan's times include it."""

    records: int
    seconds: float  # to write them
    echo_models: int
    echo_canaries: int
    echo_seconds: float


@dataclass(frozen=True, repr=False)
class AccountResult(Result):
    epsilon: float
    delta: float
    noise_multiplier: float
    sampling_rate: float
    steps: int
    group_size: int
    advantage: float
    tpr_at_1pct: float
    generic_epsilon: float | None  # by group privacy from one record's guarantee, if that shows any


@dataclass(frozen=True, repr=False)
class PlanResult(Result):
    data: DataSummary
    guarantee: Guarantee
    design: Design
    least_seconds: float
    most_seconds: float
    methods: dict[Method, MethodCost]  # empty without users
    ledger: Spent
    refusal: str | None  # why --budget would stop the run
    synthesis: SynthesisCost | None = None
    policy_digest: str | None = None
    report: Path | None = None  # the page for an impact assessment, with --out


@dataclass(frozen=True, repr=False)
class TrainResult(Result):
    model: Path
    guarantee: Guarantee | None
    tokens_per_second: float
    data: DataSummary
    training: TrainingLog
    ledger: Spent | None


@dataclass(frozen=True, repr=False)
class RunResult(Result):
    verdict: Verdict
    summary: tuple[str, ...]
    guarantee: Guarantee
    chosen: int | None  # index into guarantee.rungs
    report: Path
    release: Path | None
    base: Trial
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


@dataclass(frozen=True, repr=False)
class AuditResult(Result):
    verdict: Verdict
    summary: tuple[str, ...]
    leak_detected: bool
    confounded: bool
    attacks: dict[str, AttackResult]
    advantage: Estimate
    detection: Detection
    controls: Controls | None  # canaries need none: coins chose their sides
    extraction: dict[str, Extraction]
    canaries: CanaryFindings | None
    model: str
    base: str | None
    unit: str
    members: int
    non_members: int
    notes: tuple[str, ...]
    report: Path
    settings: dict[str, Any]
    versions: dict[str, str]
    subject: Literal["model", "text"] = "model"  # what `model` names
    format_version: int = FORMAT_VERSION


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


@dataclass(frozen=True, repr=False)
class PlantResult(Result):
    canaries: Path  # the folder to give to `audit`
    train: Path
    model: Path | None  # the base model with the new tokens, if there are any
    kind: str
    count: int
    included: int
    repeats: int
    records: int
    references: tuple[Path, ...] | None = None  # with --echo, the reference generators' training files


@dataclass(frozen=True, repr=False)
class VerifyResult(Result):
    verdict: Verdict
    problems: tuple[str, ...]
    files: int
    fingerprint: str | None
    guarantee: Guarantee | None
    epsilon: float | None  # recomputed
    cannot_prove: tuple[str, ...]


@dataclass(frozen=True, repr=False)
class ReportResult(Result):
    verdict: Verdict
    report: Path
