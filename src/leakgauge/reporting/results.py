"""What commands return. `--json` prints a result's fields, and `str()` gives its closing lines."""

import html
import math
import shlex
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from tabulate import tabulate

from leakgauge.auditing.gates import Verdict
from leakgauge.release.verify import Verification
from leakgauge.reporting import wording
from leakgauge.reporting.wording import bound


class Result:
    def lines(self) -> list[str]:
        raise NotImplementedError

    def __repr__(self) -> str:
        return "\n".join(self.lines())

    def _repr_html_(self) -> str:
        """For notebooks. Like the text, it holds no private record, since notebooks get shared."""
        verdict = getattr(self, "verdict", None)
        colour = {"pass": "#1a7f37", "fail": "#b3261e", "inconclusive": "#8a5a00"}.get(verdict or "", "#888")
        style = f"border-left: 6px solid {colour}; padding: .6em 1em; white-space: pre-wrap"
        return f'<pre class="tex2jax_ignore" style="{style}">{html.escape(repr(self))}</pre>'


def table(rows: Iterable[Sequence[str]], headers: Sequence[str]) -> str:
    return tabulate(rows, headers, disable_numparse=True)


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

    def lines(self) -> list[str]:
        unit = "one record" if self.group_size == 1 else f"a group of {self.group_size} records"
        generic = (
            f"epsilon {bound(self.generic_epsilon)}" if self.generic_epsilon is not None else "no epsilon"
        )
        return [
            f"Epsilon {bound(self.epsilon)} at delta {self.delta:g} for adding or removing {unit}.",
            *[f"Generic group privacy shows {generic} for the same settings."] * (self.group_size > 1),
            f"Noise multiplier {self.noise_multiplier:.6g}, {self.steps:,} steps, "
            f"Poisson sampling at rate {self.sampling_rate:g}.",
            f"No attack can exceed an advantage of {bound(self.advantage)}, or a true positive rate of "
            f"{bound(self.tpr_at_1pct)} at 1% false positives.",
        ]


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

    def lines(self) -> list[str]:
        extended = [
            f"Tune every weight, starting from: {self.model}",
            "Its vocabulary holds the canaries' tokens. Audit it, and release a model trained without them.",
        ]
        folder = shlex.quote(str(self.canaries))
        added = (
            f"Added {self.included:,} of {self.count:,} {self.kind} canaries, "
            f"{self.repeats} time(s) each, to {self.records:,} records."
        )
        if self.references is None:
            then = f"Then: leakgauge audit MODEL --canaries {folder}"
            return [added, f"Train on: {self.train}", *extended * bool(self.model), then]
        others = "".join(f" REFERENCE-{index + 1}" for index in range(len(self.references)))
        return [
            added,
            "Train one generator on each of these files, all alike, and draw as much text from each:",
            *(f"  {path}" for path in (self.train, *self.references)),
            f"Then: leakgauge audit-text TARGET --canaries {folder}{others and ' --references' + others}",
        ]


_SIGNATURES = {
    "unsigned": "Signature: none. This release is unsigned.",
    "broken": "Signature: broken.",
    "not compared": "Signature: by the key {}. Whose that is was not checked.",
    "another key": "Signature: by another key, {}.",
    "trusted": "Signature: by the key that you gave, {}.",
}


@dataclass(frozen=True, repr=False)
class SignResult(Result):
    signature: Path
    key: str | None
    fingerprint: str | None

    def lines(self) -> list[str]:
        return [
            f"Signed release {self.fingerprint} with the key {self.key}.",
            "Send your public key (the .pub file) to the recipient apart from the release. They run:",
            f"  leakgauge verify {shlex.quote(self.signature.parent.name)} --key YOUR_KEY.pub",
        ]


@dataclass(frozen=True, repr=False)
class ExportResult(Result):
    model: Path
    fingerprint: str | None  # of the release
    difference: float  # the largest in any log-probability, on public text

    def lines(self) -> list[str]:
        return [
            "The release verifies, and the exported model scores public text as it does "
            f"(log-probabilities differ by at most {self.difference:.1g}).",
            f"Model:    {self.model}",
            f"Evidence: {self.model / 'release' / 'report.html'}",
        ]


@dataclass(frozen=True, repr=False)
class VerifyResult(Result, Verification):
    def lines(self) -> list[str]:
        lines = {
            "pass": [
                f"PASS. All {self.files} files match the manifest, and their figures match the guarantee."
            ],
            "fail": ["FAIL. Do not rely on this release.", *(f"  {problem}" for problem in self.problems)],
            "inconclusive": ["INCONCLUSIVE. The model matches its digest, but there is no manifest."],
        }[self.verdict]
        if self.guarantee and self.epsilon is not None and math.isfinite(self.epsilon):
            lines += [f"Claimed: {wording.guarantee_line(self.guarantee)}"] * (self.verdict != "fail")
            lines.append(f"Recomputed from the recorded plan: epsilon {bound(self.epsilon)}.")
        lines.append(_SIGNATURES[self.signature.status].format(self.signature.key))
        lines += [f"Fingerprint: {self.fingerprint}"] * bool(self.fingerprint)
        return [*lines, "This check cannot prove:", *(f"  - {line}" for line in self.cannot_prove)]


@dataclass(frozen=True, repr=False)
class ReportResult(Result):
    verdict: Verdict
    report: Path

    def lines(self) -> list[str]:
        return [f"Report: {self.report}"]
