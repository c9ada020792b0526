"""All that a release is made of. Its gates, its verdict and its evidence follow from these fields alone."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from importlib.metadata import version
from itertools import repeat
from typing import Any

from leakgauge.auditing import gates
from leakgauge.auditing.findings import CanaryFindings, PositiveControl
from leakgauge.auditing.gates import Gates, Readings
from leakgauge.data.labelled import Labelled
from leakgauge.data.synthetic import Layout
from leakgauge.privacy.guarantee import Guarantee
from leakgauge.privacy.noised import Declared, Noised
from leakgauge.release.evidence import (
    ClassifierEvaluation,
    Dissemination,
    Evaluation,
    Evidence,
    Implementation,
    Outcome,
    Specification,
    Synthetic,
    TextEvaluation,
)
from leakgauge.release.policy import ATTACKS, CLASSIFIER_ATTACKS, DECLARED, TEXT_ATTACKS
from leakgauge.release.standards import NEVER_TESTED, standards
from leakgauge.release.summary import explain, whole_advantage
from leakgauge.training.recipe import Trained
from leakgauge.version import VERSION


@dataclass(frozen=True)
class BaseModel:
    name: str
    revision: str
    commit: str | None  # on the hub
    quantization: str | None = None


@dataclass(frozen=True)
class Text:
    records: list[Labelled]
    layout: Layout
    described: Synthetic
    cells: Sequence[Sequence[Any]] = ()  # of each record, in the released columns
    evaluation: TextEvaluation | None = None


@dataclass(frozen=True)
class Release:
    specification: Declared[Specification]
    guarantee: Declared[Guarantee]
    base: Declared[BaseModel]
    models: tuple[Noised[Trained], ...] = ()
    readings: tuple[
        Noised[Readings], ...
    ] = ()  # of each model's gauges, or of those on the text that it wrote
    control: Declared[PositiveControl] | None = None
    canaries: Declared[CanaryFindings] | None = None  # for the examined model's plan
    text: Noised[Text] | None = None  # released in place of the model
    classifier: Noised[ClassifierEvaluation] | None = None  # of the examined model

    @cached_property
    def _gauged(self) -> list[Gates]:
        guarantee, policy = self.guarantee.value, self.specification.value.policy
        if not (guarantee.gauges and self.control) or policy.max_advantage is None or policy.min_gain is None:
            return []
        limits = policy.max_advantage, policy.min_gain, self.control.value.detected, guarantee.advantage
        # Attacks on text's statistics can be held only against the proof for the whole release.
        proved = (
            repeat(whole_advantage(guarantee))
            if guarantee.statistics
            else (rung.proved.advantage for rung in guarantee.rungs)
        )
        return [
            gates.judge(each.value, guarantee.gauges, own, *limits)
            for each, own in zip(self.readings, proved, strict=False)
        ]

    @property
    def examined(self) -> int:
        """The model that passes the gates, or else the least private."""
        plan = self.guarantee.value.gauges
        return (plan and gates.choose(self._gauged, plan)) or 0

    @property
    def gates(self) -> tuple[Gates, ...]:
        refuted = self.examined if self.canaries and self.canaries.value.refuted else None
        return tuple(gates.refuted(gate) if i == refuted else gate for i, gate in enumerate(self._gauged))

    @cached_property
    def evidence(self) -> Evidence:
        guarantee, specification, judged = self.guarantee.value, self.specification.value, self.gates
        policy, control = specification.policy, self.control.value if self.control else None
        verdict: Outcome = "not evaluated" if self.models else "planned"
        chosen, summary = 0 if self.models else None, tuple[str, ...]()
        text = self.text.value if self.text else None
        possible = [
            name for name in ATTACKS if policy.product == "synthetic text" or name not in TEXT_ATTACKS
        ]
        possible = list(CLASSIFIER_ATTACKS) if policy.product == "classifier" else possible
        possible = possible if guarantee.rungs else list(TEXT_ATTACKS)
        untested = (*(ATTACKS[name] for name in possible if name not in policy.attacks), *NEVER_TESTED)
        evaluation = Evaluation(
            judged,
            control,
            self.canaries.value if self.canaries else None,
            untested,
            text.evaluation if text else None,
            self.classifier.value if self.classifier else None,
        )
        if guarantee.gauges and control and self.readings:
            chosen, verdict = gates.choose(judged, guarantee.gauges), gates.verdict(judged, guarantee.gauges)
            summary = explain(guarantee, policy, evaluation, chosen)
        late = not specification.stored_before_training or any(
            c.after_training for c in specification.changes
        )
        computed = {
            "guarantee",
            *["implementation"] * bool(self.models or judged),
            *["release"] * (chosen is not None),
        }
        computed |= {"gates", *policy.attacks} if judged else set()
        computed |= set() if late or policy.max_advantage is None else {"thresholds"}
        trainings = tuple(model.value.training for model in self.models)
        return Evidence(
            verdict,
            summary,
            guarantee,
            specification,
            Implementation(
                self.base.value.name,
                self.base.value.revision,
                trainings,
                versions(),
                self.base.value.quantization,
            ),
            evaluation,
            Dissemination(chosen, text.described if text else None),
            standards(computed, {name for name in DECLARED if getattr(policy, name)}),
        )


def versions() -> dict[str, str]:
    libraries = ("torch", "transformers", "peft", "dp-accounting")
    return {"leakgauge": VERSION} | {name: version(name) for name in libraries}
