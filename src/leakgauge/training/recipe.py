"""What a training was asked to do and how it went. Readable without PyTorch."""

from dataclasses import dataclass
from typing import Literal

from leakgauge.privacy.plan import Plan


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


@dataclass(frozen=True)
class SelfCheck:
    """The gradient path to train on, and the evidence for it."""

    path: Literal["fast", "exact"]
    precision: Literal["fp32", "bf16"]
    gradient_error: float | None = None  # the worst record's distance from plain autograd, relative
    norm_error: float | None = None  # how far a reported norm is from that of the gradient added
    note: str | None = None
    cell_size: int | None = None  # the records that may be batched together, on average; None is any number


@dataclass(frozen=True)
class TrainingLog:
    recipe: Recipe
    self_check: SelfCheck
    device: str
    tokens_per_second: float
