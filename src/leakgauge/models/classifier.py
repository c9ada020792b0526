"""A classifier's logits and features. Each record's are the same to the last bit in any company."""

from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray

from leakgauge.errors import LeakgaugeError
from leakgauge.models.embed import read_rows
from leakgauge.models.encode import Example
from leakgauge.models.tasks import head_of
from leakgauge.models.types import Model


def class_logits(model: Model, examples: Sequence[Example], description: str) -> NDArray[np.float32]:
    rows = [example.inputs.tolist() for example in examples]
    return read_rows(model, rows, lambda inputs: model(**inputs).logits, description, {})


def head_inputs(model: Model, examples: Sequence[Example]) -> NDArray[np.float32]:
    def read(inputs: dict[str, torch.Tensor]) -> torch.Tensor:
        seen: list[torch.Tensor] = []
        with head_of(model).register_forward_pre_hook(lambda _, args: seen.append(args[0])):
            model(**inputs)
        if seen[0].dim() != 2:
            raise LeakgaugeError("a classifier needs an encoder as its model, such as BERT or RoBERTa")
        return seen[0]

    return read_rows(model, [example.inputs.tolist() for example in examples], read, "embedding", {})
