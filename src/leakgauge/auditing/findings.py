"""What an audit finds. Readable without scikit-learn or a model."""

from dataclasses import dataclass

from leakgauge.auditing.detection import Detection
from leakgauge.auditing.statistics import AttackResult, Estimate
from leakgauge.privacy.plan import Event


@dataclass(frozen=True)
class Membership:
    attacks: dict[str, AttackResult]
    advantage: Estimate
    detection: Detection


@dataclass(frozen=True)
class Controls:
    confounded: bool
    p_value: float
    aucs: dict[str, Estimate]
    duplicates: int  # non-members' records that a member has too
    near_duplicates: int


@dataclass(frozen=True)
class PositiveControl:
    detected: bool
    auc: Estimate  # of the best attack


@dataclass(frozen=True)
class Count:
    tried: int  # units
    hits: int
    base_hits: int | None


@dataclass(frozen=True)
class Extraction:
    members: Count
    non_members: Count
    p_value: float
    leak: bool


@dataclass(frozen=True)
class Exposed:
    """A member's record, with how much tuning raised each token's log-probability."""

    outranks: float  # the share of non-members that score lower
    tokens: tuple[tuple[str, float], ...]


@dataclass(frozen=True)
class Claim:
    """What is said to hold for one canary with all its repeats."""

    epsilon: float
    delta: float
    group_size: int
    event: Event | None  # the mechanism, if it is known


@dataclass(frozen=True)
class MeasuredEpsilon:
    """Lower bounds at 95% confidence. They can refute a guarantee, and never prove one."""

    at_least: float  # for any mechanism
    by_curve: float  # if the trade-off curve is the claimed mechanism's at some noise, or else Gaussian
    ceiling: float  # `at_least` for a perfect attack
    delta: float


@dataclass(frozen=True)
class Exposure:
    """In bits. Chance gives a mean of 1.44."""

    mean: float
    most: float
    ceiling: float


@dataclass(frozen=True)
class CanaryFindings:
    kind: str
    count: int
    included: int
    auc: Estimate
    exposure: Exposure
    epsilon: MeasuredEpsilon
    claim: Claim | None
    refuted: bool
    refutable: bool  # a perfect attack would have refuted the claim


@dataclass(frozen=True)
class Accuracy:
    """Of a classifier on held-out real text, by what it was trained on."""

    synthetic: Estimate
    real: Estimate
    commonest_label: Estimate


@dataclass(frozen=True)
class Profile:
    words: tuple[float, float, float]  # the 5th, 50th and 95th percentiles
    distinct_pairs: float  # the share of word pairs that are new
    repeated: float  # the share of texts that repeat another
    distance: float | None  # Fréchet, from the held-out texts' embeddings
    loss: float | None = None  # of an outside model, in nats a token


@dataclass(frozen=True)
class Utility:
    accuracy: Accuracy | None
    synthetic: Profile
    real: Profile
    encoder: str | None = None  # of the distances, if it had no part in the writing
