"""What it takes to train or to score, whatever the records."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Literal

import torch

from leakgauge.distributed import ranks
from leakgauge.errors import UsageError
from leakgauge.models.base import Base, open_base
from leakgauge.models.encode import Example, Units
from leakgauge.models.load import choose_device, has_bf16, load_base
from leakgauge.models.tasks import CLASSIFY, GENERATE
from leakgauge.models.types import Model
from leakgauge.options import Tuning
from leakgauge.training.memory import Batching, room_on
from leakgauge.training.recipe import Precision, Recipe, SelfCheck
from leakgauge.training.weights import Trainable, make_trainable


@dataclass(frozen=True)
class Setup:
    options: Tuning
    base: Base
    device: torch.device
    max_length: int
    room: int  # bytes of the device's memory
    # What public text showed of the model, so that a command's later trainings need not find it again.
    checks: dict[object, tuple[SelfCheck, Batching]] = field(default_factory=dict, compare=False)
    # Trains and stores the private model in place of our own loop, for a user's script.
    tuner: Callable[[Path, Units, Recipe], None] | None = None

    @property
    def precision(self) -> Precision | Literal["faster"]:
        if self.options.precision != "auto":
            return self.options.precision
        return "faster" if has_bf16(self.device) else "fp32"

    @property
    def key(self) -> dict[str, str | None]:
        """What a trained model depends on, beside its records and its recipe."""
        targets = ",".join(self.options.target_modules) or None
        return {"base": self.base.identity, "precision": self.options.precision, "targets": targets}

    def load_base(self) -> Model:
        return load_base(self.base, self.device)

    def trainable(self, model: Model, seed: int = 0) -> Trainable:
        return make_trainable(model, self.options.rank, seed, targets=self.options.target_modules)

    def examples(self, texts: Sequence[str], most: int | None = None) -> list[Example]:
        """Of public text, for the checks."""
        return self.base.task.examples(
            texts, self.base.tokenizer, min(self.max_length, most or self.max_length)
        )


def open_setup(options: Tuning, base: Base | None = None) -> Setup:
    device = choose_device(options.device)
    base = base or open_base(options.model, task=CLASSIFY if options.classifies else GENERATE)
    room, config = room_on(device, options.device_memory), base.config.get_text_config()
    if ranks.size > 1 and (options.quantize or base.quantize):
        raise UsageError("--quantize works on one device, so run the command without torchrun")
    # A CPU multiplies float32 fastest, so it widens the weights once if they are small beside its memory.
    blocks = 4 * 12 * getattr(config, "num_hidden_layers", 0) * getattr(config, "hidden_size", 0) ** 2
    narrow = bool(options.rank) and base.task is GENERATE and (device.type == "cuda" or blocks > room / 4)
    base = replace(base, narrow=narrow, quantize=options.quantize or base.quantize)
    return Setup(options, base, device, base.fitted(options.max_length), room)
