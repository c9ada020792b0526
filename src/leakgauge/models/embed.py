"""Sentence embeddings: the mean of an encoder's token states, at unit length."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import transformers
from numpy.typing import NDArray

from leakgauge import progress
from leakgauge.models.base import loading, revision_of
from leakgauge.models.batching import micro_batches, token_budget
from leakgauge.models.products import fastest_products
from leakgauge.models.types import Model, Tokenizer

_TOKENS = 256  # what small sentence encoders are trained on


@dataclass(frozen=True)
class Encoder:
    revision: str
    model: Model
    tokenizer: Tokenizer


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


def padded(encoder: Encoder, rows: Sequence[list[int]]) -> dict[str, torch.Tensor]:
    width, pad = max(map(len, rows)), encoder.tokenizer.pad_token_id or 0
    inputs = {
        "input_ids": [row + [pad] * (width - len(row)) for row in rows],
        "attention_mask": [[1] * len(row) + [0] * (width - len(row)) for row in rows],
    }
    return {name: torch.tensor(value, device=encoder.model.device) for name, value in inputs.items()}


@torch.inference_mode()
def embed(encoder: Encoder, texts: Sequence[str]) -> NDArray[np.float32]:
    rows, model = tokenized(encoder, texts, _TOKENS), encoder.model
    vectors = np.empty((len(rows), model.config.hidden_size), np.float32)
    with fastest_products(model), progress.bar("embedding", len(rows), "text") as bar:
        for batch in micro_batches(list(map(len, rows)), 2 * token_budget(model.device)):
            inputs = padded(encoder, [rows[index] for index in batch])
            states = model(**inputs).last_hidden_state * inputs["attention_mask"][:, :, None]
            vectors[batch] = torch.nn.functional.normalize(states.sum(1)).cpu().numpy()
            bar.update(len(batch))
    return vectors
