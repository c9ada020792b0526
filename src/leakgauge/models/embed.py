"""Sentence embeddings: the mean of an encoder's token states, at unit length."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
import transformers
from numpy.typing import NDArray

from leakgauge import progress
from leakgauge.models.base import loading, revision_of
from leakgauge.models.batching import token_budget
from leakgauge.models.fixed_shapes import width_for
from leakgauge.models.products import fastest_products
from leakgauge.models.types import Model, Tokenizer
from leakgauge.privacy.precision import full_precision

_TOKENS = 256  # what small sentence encoders are trained on
_WIDEST_SHARED = 128
Inputs = dict[str, torch.Tensor]


@dataclass(frozen=True)
class Encoder:
    revision: str
    model: Model
    tokenizer: Tokenizer
    steady: dict[int, bool] = field(default_factory=dict)  # by width: a row rounds alike wherever it lies


def load_encoder(
    name: str, device: torch.device, kind: Any = transformers.AutoModel, **config: Any
) -> Encoder:
    with loading(name):
        model = kind.from_pretrained(name, dtype=torch.float32, trust_remote_code=False, **config)
        tokenizer = transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=False)
    return Encoder(revision_of(name, "config.json"), model.to(device).eval(), tokenizer)


def tokenized(encoder: Encoder, texts: Sequence[str], tokens: int) -> list[list[int]]:
    limit = min(tokens, getattr(encoder.model.config, "max_position_embeddings", tokens))
    return [ids or [0] for ids in encoder.tokenizer(list(texts), truncation=True, max_length=limit).input_ids]


def padded(model: Model, rows: Sequence[list[int]], width: int | None = None) -> Inputs:
    width, pad = width or max(map(len, rows)), getattr(model.config, "pad_token_id", None) or 0
    inputs = {
        "input_ids": [row + [pad] * (width - len(row)) for row in rows],
        "attention_mask": [[1] * len(row) + [0] * (width - len(row)) for row in rows],
    }
    return {name: torch.tensor(value, device=model.device) for name, value in inputs.items()}


def widest_shared(model: Model) -> int:
    """Of a padded row. Some models count their positions from 2."""
    return min(_WIDEST_SHARED, int(getattr(model.config, "max_position_embeddings", 1024)) - 2)


def embed(encoder: Encoder, texts: Sequence[str]) -> NDArray[np.float32]:
    def read(inputs: Inputs) -> torch.Tensor:
        states = encoder.model(**inputs).last_hidden_state * inputs["attention_mask"][:, :, None]
        return torch.nn.functional.normalize(states.sum(1))

    return read_rows(encoder.model, tokenized(encoder, texts, _TOKENS), read, "embedding", encoder.steady)


@full_precision()
@torch.inference_mode()
def read_rows(
    model: Model,
    rows: Sequence[list[int]],
    read: Callable[[Inputs], torch.Tensor],
    description: str,
    steady: dict[int, bool],
) -> NDArray[np.float32]:
    """A vector for each row, which chooses its batch's shape alone and so rounds alike in any company."""

    def vectors_of(batch: Sequence[list[int]], width: int | None) -> NDArray[np.float32]:
        return np.asarray(read(padded(model, batch, width)).cpu())

    by_width = defaultdict(list)
    for index, row in enumerate(rows):
        # Wider than the text: a batch that happened to need no mask would take another kernel.
        by_width[width_for(len(row) + 1)].append(index)
    # A decoder finds a row's end by its padding token, so without one it reads a single row.
    widest = widest_shared(model) if getattr(model.config, "pad_token_id", None) is not None else 0
    with fastest_products(model), progress.bar(description, len(rows), "text") as bar:
        vectors = np.empty((len(rows), vectors_of([[0]], None).shape[1]), np.float32)
        for width, indices in by_width.items():
            size = token_budget(model.device) // width if 0 < width <= widest else 1
            if size > 1 and width not in steady:
                tried = vectors_of([[token % 97 for token in range(width - 1)]] * size, width)
                steady[width] = bool((tried == tried[0]).all())
            size = size if steady.get(width) else 1
            for start in range(0, len(indices), size):
                batch = [rows[index] for index in indices[start : start + size]]
                filled = vectors_of([*batch, *[[0]] * (size - len(batch))], width if size > 1 else None)
                vectors[indices[start : start + size]] = filled[: len(batch)]
                bar.update(len(batch))
    return vectors
