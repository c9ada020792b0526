"""Sentence embeddings: the mean of an encoder's token states, at unit length."""

from collections import defaultdict
from collections.abc import Sequence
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


def padded(encoder: Encoder, rows: Sequence[list[int]], width: int | None = None) -> dict[str, torch.Tensor]:
    width, pad = width or max(map(len, rows)), encoder.tokenizer.pad_token_id or 0
    inputs = {
        "input_ids": [row + [pad] * (width - len(row)) for row in rows],
        "attention_mask": [[1] * len(row) + [0] * (width - len(row)) for row in rows],
    }
    return {name: torch.tensor(value, device=encoder.model.device) for name, value in inputs.items()}


@full_precision()
@torch.inference_mode()
def embed(encoder: Encoder, texts: Sequence[str]) -> NDArray[np.float32]:
    """A text chooses its batch's shape alone, so its vector is the same to the last bit in any company."""
    rows, model, by_width = tokenized(encoder, texts, _TOKENS), encoder.model, defaultdict(list)
    limit = getattr(model.config, "max_position_embeddings", _TOKENS + 1)
    for index, row in enumerate(rows):
        # Wider than the text: a batch that happened to need no mask would take another kernel.
        by_width[width_for(len(row) + 1) or limit + 1].append(index)
    vectors = np.empty((len(rows), model.config.hidden_size), np.float32)

    def read(batch: Sequence[list[int]], width: int | None) -> NDArray[np.float32]:
        inputs = padded(encoder, batch, width)
        states = model(**inputs).last_hidden_state * inputs["attention_mask"][:, :, None]
        return np.asarray(torch.nn.functional.normalize(states.sum(1)).cpu())

    with fastest_products(model), progress.bar("embedding", len(rows), "text") as bar:
        for width, indices in by_width.items():
            size = token_budget(model.device) // width if width <= min(limit, _WIDEST_SHARED) else 1
            if size > 1 and width not in encoder.steady:
                tried = read([[token % 97 for token in range(width - 1)]] * size, width)
                encoder.steady[width] = bool((tried == tried[0]).all())
            size = size if encoder.steady.get(width) else 1
            for start in range(0, len(indices), size):
                batch = [rows[index] for index in indices[start : start + size]]
                filled = read([*batch, *[[0]] * (size - len(batch))], width if size > 1 else None)
                vectors[indices[start : start + size]] = filled[: len(batch)]
                bar.update(len(batch))
    return vectors
