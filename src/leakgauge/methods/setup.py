"""What it takes to train or to score, whatever the records."""

from dataclasses import dataclass

import torch

from leakgauge.models.base import Base, open_base
from leakgauge.models.load import choose_device, has_bf16, load_base
from leakgauge.models.types import Model
from leakgauge.options import Tuning
from leakgauge.training.memory import room_on


@dataclass(frozen=True)
class Setup:
    options: Tuning
    base: Base
    device: torch.device
    max_length: int
    room: int  # bytes of the device's memory

    @property
    def bf16(self) -> bool:
        precision = self.options.precision
        return has_bf16(self.device) if precision == "auto" else precision == "bf16"

    @property
    def key(self) -> dict[str, str]:
        """What a trained model depends on, beside its records and its recipe."""
        return {"base": self.base.identity, "precision": self.options.precision}

    def load_base(self) -> Model:
        return load_base(self.base, self.device)


def open_setup(options: Tuning, base: Base | None = None) -> Setup:
    device, base = choose_device(options.device), base or open_base(options.model)
    return Setup(options, base, device, base.fitted(options.max_length), room_on(device))
