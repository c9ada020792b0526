"""What it takes to train or to score, whatever the records."""

from dataclasses import dataclass, field
from typing import Literal

import torch

from leakgauge.models.base import Base, open_base
from leakgauge.models.load import choose_device, has_bf16, load_base
from leakgauge.models.types import Model
from leakgauge.options import Tuning
from leakgauge.training.memory import room_on
from leakgauge.training.recipe import Precision, SelfCheck


@dataclass(frozen=True)
class Setup:
    options: Tuning
    base: Base
    device: torch.device
    max_length: int
    room: int  # bytes of the device's memory
    # What public text showed of the model, so that a command's later trainings need not find it again.
    checks: dict[object, tuple[SelfCheck, int, bool]] = field(default_factory=dict, compare=False)

    @property
    def precision(self) -> Precision | Literal["faster"]:
        if self.options.precision != "auto":
            return self.options.precision
        return "faster" if has_bf16(self.device) else "fp32"

    @property
    def key(self) -> dict[str, str]:
        """What a trained model depends on, beside its records and its recipe."""
        return {"base": self.base.identity, "precision": self.options.precision}

    def load_base(self) -> Model:
        return load_base(self.base, self.device)


def open_setup(options: Tuning, base: Base | None = None) -> Setup:
    device, base = choose_device(options.device), base or open_base(options.model)
    return Setup(options, base, device, base.fitted(options.max_length), room_on(device))
