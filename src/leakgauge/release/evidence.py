"""The evidence, in LLM-SIED's four phases. All of it may be released: it follows from the options, public
text and noised answers alone. No exact figure, id or name of a file or column belongs here.
"""

from dataclasses import dataclass
from typing import Any, Literal

from pydantic import TypeAdapter

from leakgauge.auditing.findings import CanaryFindings, PositiveControl
from leakgauge.auditing.gates import Gates, Verdict
from leakgauge.auditing.statistics import Estimate
from leakgauge.data.labelled import Labelled
from leakgauge.privacy.guarantee import Guarantee
from leakgauge.storage import FORMAT_VERSION
from leakgauge.training.recipe import Training

Product = Literal["model", "classifier", "synthetic text"]
Outcome = Verdict | Literal["not evaluated", "planned"]


@dataclass(frozen=True)
class Policy:
    """What the operator decided and declared. The thresholds are null for a model that is not evaluated."""

    product: Product
    purpose: str | None
    recipients: str | None
    legal_basis: str | None
    data_origin: str | None
    unit: Literal["record", "user"]
    epsilon: float | None
    ladder: tuple[float, ...] | None
    delta: float
    budget: float | None
    public_count: bool
    max_advantage: float | None
    min_gain: float | None
    attacks: tuple[str, ...]


@dataclass(frozen=True)
class Change:
    """A part of the policy that had another value earlier in the same run folder."""

    name: str
    before: str
    after: str
    after_training: bool


@dataclass(frozen=True)
class Specification:
    """`digest` is the SHA-256 of the policy, and `date` the day on which it was first stored (UTC)."""

    policy: Policy
    digest: str
    stored_before_training: bool
    changes: tuple[Change, ...]
    operator: str | None = None
    data_name: str | None = None
    date: str | None = None


@dataclass(frozen=True)
class Implementation:
    """`revision` is the hub's commit, or a digest of the model's folder."""

    base_model: str
    revision: str
    trainings: tuple[Training, ...]
    versions: dict[str, str]
    quantization: str | None = None  # of the base model, as the adapter was tuned and tested on it

    @property
    def named_base(self) -> dict[str, str]:
        named = {"name": self.base_model, "revision": self.revision}
        return named | ({"quantization": self.quantization} if self.quantization else {})


@dataclass(frozen=True)
class Accuracies:
    """Noised shares of the held-out units that are labelled rightly."""

    released: float  # by the classifier, or by a linear one that learned from the text
    commonest_label: float
    without_data: float  # from the labels' names and the base model alone


@dataclass(frozen=True)
class ClassifierEvaluation:
    labels: tuple[str, ...]
    accuracies: Accuracies


@dataclass(frozen=True)
class TextEvaluation:
    blur: float  # the factor on the statistics' noise at which the text was written
    advantages: dict[str, Estimate]  # of the best attack on any statistic, by the factor
    accuracies: Accuracies | None  # None without labels
    judged_records: int  # the generator is judged once, by this many of its records


@dataclass(frozen=True)
class Evaluation:
    """What was measured, for each rung that was reached. What is proved is in the guarantee."""

    gates: tuple[Gates, ...]
    positive_control: PositiveControl | None
    canaries: CanaryFindings | None
    not_tested: tuple[str, ...]
    text: TextEvaluation | None = None
    classifier: ClassifierEvaluation | None = None

    @property
    def accuracies(self) -> Accuracies | None:
        return judged.accuracies if (judged := self.text or self.classifier) else None


@dataclass(frozen=True)
class Synthetic:
    """The released text. The labels' counts follow noised ones."""

    file: str
    records: int
    labels: dict[str, int]
    temperature: float
    top_p: float
    samples: tuple[Labelled, ...]


@dataclass(frozen=True)
class Dissemination:
    """`released_rung` is an index into the guarantee's rungs, or 0 if no model was tuned."""

    released_rung: int | None
    synthetic: Synthetic | None = None


@dataclass(frozen=True)
class Provision:
    """A point of a standard, and the evidence that bears on it."""

    reference: str
    asks: str
    evidence: str
    status: Literal["computed", "declared", "not assessed"]


@dataclass(frozen=True)
class Standard:
    """`checked` says what the references were checked against."""

    name: str
    edition: str
    checked: str
    provisions: tuple[Provision, ...]


@dataclass(frozen=True)
class Evidence:
    """The report of a leakgauge release."""

    verdict: Outcome
    summary: tuple[str, ...]
    guarantee: Guarantee
    specification: Specification
    implementation: Implementation
    evaluation: Evaluation
    dissemination: Dissemination
    standards: tuple[Standard, ...]
    format_version: int = FORMAT_VERSION


@dataclass(frozen=True)
class Statement:
    """`guarantee.json`."""

    format_version: int
    guarantee: Guarantee
    released_rung: int
    base_model: dict[str, str]
    model_digest: str  # blank if no model was tuned


MANIFEST = "manifest.json"


@dataclass(frozen=True)
class Manifest:
    """The SHA-256 of every other file. Its own is the release's fingerprint."""

    files: dict[str, str]
    format_version: int = FORMAT_VERSION


def schema() -> dict[str, Any]:
    return {"$schema": "https://json-schema.org/draft/2020-12/schema"} | TypeAdapter(Evidence).json_schema()
