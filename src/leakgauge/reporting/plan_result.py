"""The result of `plan`."""

import math
import shlex
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

from leakgauge.data.shapes import DataSummary
from leakgauge.methods.design import Design
from leakgauge.privacy.guarantee import Guarantee
from leakgauge.privacy.plan import Method
from leakgauge.release.summary import ADVANTAGE, whole_advantage
from leakgauge.reporting import wording
from leakgauge.reporting.results import Result, table
from leakgauge.reporting.wording import bound
from leakgauge.session.totals import Spent
from leakgauge.training.recipe import Footprint, Searched
from leakgauge.training.sampling import Candidate


@dataclass(frozen=True)
class MethodCost:
    candidate: Candidate
    records_dropped: int  # of all in the file
    seconds: float  # to train one model


@dataclass(frozen=True)
class Longer:
    """The run at some number of epochs, and the same epsilon."""

    epochs: float
    seconds: float
    signal: float  # over the noise, in all that the model learns, as a multiple of the plan's


@dataclass(frozen=True)
class SynthesisCost:
    """What `synthesize` adds to a run. The plan's times include it."""

    records: int
    seconds: float  # to write them
    echo_models: int
    echo_canaries: int
    echo_seconds: float
    likely_records: tuple[int, int] | None = None  # from a noised census, nine times in ten
    rare_labels: tuple[int, int] | None = None  # those that may miss the threshold, and all

    def lines(self) -> list[str]:
        writing, echo = wording.minutes(self.seconds), wording.minutes(self.echo_seconds)
        lines = [f"Writing {self.records:,} synthetic records takes about {writing} minute(s) of that."]
        if self.likely_records:
            low, high = self.likely_records
            lines.append(
                f"A run's noised count will likely call for {low:,} to {high:,}; --count fixes the number."
            )
        if self.rare_labels and self.rare_labels[0]:
            rare, labels = self.rare_labels
            lines.append(
                f"{rare:,} of the {labels:,} labels are so rare that a run may drop them. If the labels "
                "are no secret, list them with --labels."
            )
        if self.echo_models:
            lines.append(
                f"The Echo audit makes and samples {self.echo_models} more generators, with "
                f"{self.echo_canaries:,} canaries: about {echo} minute(s) of that, and no epsilon."
            )
        return lines


@dataclass(frozen=True)
class Search:
    config: Path
    units: int  # the private data's, to the nearest power of two
    tried: tuple[Searched, ...]
    best: Searched

    def lines(self) -> list[str]:
        rows = [
            (
                f"{t.learning_rate:g}",
                f"{t.clip_norm:.3g}",
                f"{t.loss:.3f}" if t.loss else "diverged",
                "best" * (t == self.best),
            )
            for t in self.tried
        ]
        return [
            "",
            f"Settings tried on the public file, with the noise that data of size {self.units:,} would get:",
            table(rows, ("--learning-rate", "--clip-norm", "Held-out loss", "")),
            f"Nothing was spent. To use the best, add: --config {shlex.quote(str(self.config))}",
        ]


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
    longer: tuple[Longer, ...] = ()  # the plan, and what more time would buy
    memory: tuple[Footprint, ...] = ()  # with --device-memory: as asked, and then leaner until it fits
    search: Search | None = None

    def lines(self) -> list[str]:
        design = self.design
        rows = [
            (f"epsilon {r.proved.epsilon:g}", bound(r.proved.advantage), bound(r.proved.tpr_at_1pct))
            for r in self.guarantee.rungs
        ]
        minutes = dict.fromkeys(map(wording.minutes, (self.least_seconds, self.most_seconds)))
        lines = [
            *wording.data_lines(self.data),
            *wording.design_lines(design),
            "",
            *self._method_lines(),
            *[table(rows, ("Model", "Proved advantage", "Proved true positives at 1% false"))] * bool(rows),
            f"For the whole release, the proved advantage is {bound(whole_advantage(self.guarantee))}. "
            + ADVANTAGE,
            "",
            f"{design.holdout:.0%} of the {self.guarantee.unit}s are held out. That can show an advantage "
            f"below {design.advantage_resolution:.2f}, and a gain above "
            f"{design.gain_resolution:.2f}.",
            f"Time on this machine: roughly {' to '.join(minutes)} minute(s).",
            *(self.synthesis.lines() if self.synthesis else []),
            *self._longer_lines(),
            *self._memory_lines(),
            wording.ledger_line(self.ledger),
        ]
        if self.refusal:
            lines.append(f"A new run would be refused. {self.refusal}.")
        if self.guarantee.count:
            lines.append("A run starts from noised counts, so its settings will differ a little.")
        hint = "Give --out FOLDER to store the policy, with a page for an impact assessment."
        return [
            *lines,
            f"Policy {self.policy_digest}",
            f"Report: {self.report}" if self.report else hint,
            *(self.search.lines() if self.search else []),
        ]

    def _memory_lines(self) -> list[str]:
        if not self.memory:
            return []
        rows = [
            (
                f"--tune {each.tune}" + f" --quantize {each.quantize}" * bool(each.quantize),
                f"{each.weights:.1f}",
                f"{each.peak:.1f}",
                f"{each.batch_tokens:,}" + ", recomputed" * each.recompute,
                "yes" if each.fits else "no",
            )
            for each in self.memory
        ]
        outcome = (
            "The job fits the card as it is."
            if self.memory[0].fits
            else f"To fit the card, use {rows[-1][0]}."
        )
        outcome = (
            outcome if self.memory[-1].fits else "It does not fit: use a smaller --model or --max-length."
        )
        return [
            table(rows, ("On the GPU", "Weights, GiB", "Peak, GiB", "Tokens a batch", "Fits")),
            outcome,
            "",
        ]

    def _longer_lines(self) -> list[str]:
        rows = [
            (f"{each.epochs:.2g}", f"{wording.minutes(each.seconds)}m", f"{each.signal:.2f}x")
            for each in self.longer
        ]
        opening = "More time costs no more epsilon. It leaves less noise in what the model learns:"
        return ["", opening, table(rows, ("--epochs", "or --time", "Signal over noise")), ""] if rows else []

    def _method_lines(self) -> list[str]:
        if not (comparison := self.design.comparison):
            return []
        rows = [
            (
                name.upper() + " (chosen)" * (name == self.guarantee.rungs[0].plan.method),
                str(cost.candidate.sampling.cap),
                f"{cost.records_dropped:,} ({cost.records_dropped / self.data.usable:.0%})",
                f"{cost.candidate.noise_multiplier:.3g}",
                f"{cost.candidate.predicted_noise:.3g}",
                wording.minutes(cost.seconds),
            )
            for name, cost in self.methods.items()
        ]
        headers = (
            "Method",
            "Cap",
            "Records dropped",
            "Noise multiplier",
            "Predicted noise",
            "Minutes a model",
        )
        most, bars = max(c.predicted_noise for c in comparison.sweep), defaultdict(list)
        for c in comparison.sweep:
            mark = " <" if c in (comparison.els, comparison.uls) else ""
            bars[c.sampling.cap].append(
                f"{'#' * math.ceil(26 * c.predicted_noise / most)} {c.predicted_noise:.3g}{mark}"
            )
        plot = table([(str(cap), *pair) for cap, pair in bars.items()], ("Cap", "ELS", "ULS"))
        return [table(rows, headers), "", "Predicted noise against the cap, at equal compute:", plot, ""]
