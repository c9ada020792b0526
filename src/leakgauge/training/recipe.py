"""What a training was asked to do and how it went. Readable without PyTorch."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from leakgauge.privacy.plan import Plan

Precision = Literal["fp32", "bf16"]


@dataclass(frozen=True)
class Ordinary:
    """Training without privacy: shuffled epochs, no clipping of records and no noise."""

    batch_size: int
    steps: int
    seed: int


@dataclass(frozen=True)
class Recipe:
    plan: Plan | Ordinary
    learning_rate: float | None  # None leaves it to the model's noise tolerance
    lora_r: int | None  # None trains every weight
    seed: int

    @property
    def key(self) -> list[float | str | None]:
        """What a model that is trained by it depends on."""
        plan, rest = self.plan, [self.learning_rate, self.lora_r, self.seed]
        if isinstance(plan, Ordinary):
            return [plan.batch_size, plan.steps, plan.seed, *rest]
        noise = map(float, (plan.sampling_rate, plan.noise_multiplier, plan.clip_norm, plan.divisor))
        return [*noise, plan.steps, plan.method, plan.cap, *rest]


@dataclass(frozen=True)
class SelfCheck:
    """The gradient path to train on, and the evidence for it."""

    path: Literal["fast", "exact"]
    precision: Precision
    gradient_error: float | None = None  # the worst record's distance from plain autograd, relative
    norm_error: float | None = None  # how far a reported norm is from that of the gradient added
    note: str | None = None
    # The token counts, largest first, of the batches in which a unit's gradient is the same to the last bit
    # wherever it lies. With none, each unit goes alone.
    batch_shapes: tuple[int, ...] = ()
    threads: int | None = None  # that give those bits, if the machine's own number does not
    row_counts: dict[int, tuple[int, ...]] = field(default_factory=dict)  # a classifier's shapes, by width


@dataclass(frozen=True)
class Training:
    """One model that was trained, with the self-check that ran on public text before it."""

    recipe: Recipe
    self_check: SelfCheck
    device: str


@dataclass(frozen=True)
class TrainingLog(Training):
    tokens_per_second: float  # which tells of the records' lengths
    losses: tuple[float | None, ...] = ()  # of the last steps' batches, exact; None if one was empty


@dataclass(frozen=True)
class Trained:
    folder: Path
    digest: str
    training: Training


@dataclass(frozen=True)
class Footprint:
    """A run's estimated use of a GPU, in GiB."""

    tune: str
    quantize: str | None
    weights: float
    peak: float
    batch_tokens: int
    recompute: bool
    fits: bool


@dataclass(frozen=True)
class Searched:
    learning_rate: float
    clip_norm: float
    loss: float | None  # on held-out public records; None if training diverged
