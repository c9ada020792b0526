"""A classifier that reads the mean of its tokens, and still loads in plain transformers.

BERT's head reads only the first token, which knows much less before tuning. So the model gets one more block,
whose attention is uniform: it carries the mean to that token. The block never trains.
"""

from typing import Any

import torch

from leakgauge.models.tasks import blocks_of
from leakgauge.models.types import Model

_LIKE_BERT = ("bert", "roberta", "xlm-roberta", "camembert", "electra")
_GAIN = 1000  # so that the token's own state, which is added to the mean, is lost in the norm after it


def mean_pooling(config: Any) -> dict[str, Any]:
    """What to change in the config. Other architectures keep their own pooling."""
    if config.model_type in _LIKE_BERT and not has_pooling_block(config):
        return {"num_hidden_layers": config.num_hidden_layers + 1}
    return {"classifier_pooling": "mean"} if hasattr(config, "classifier_pooling") else {}


def has_pooling_block(config: Any) -> bool:
    return bool(getattr(config, "last_block_pools", False))


@torch.no_grad()
def fill_pooling_block(model: Model) -> set[str]:
    """Returns the names of its weights."""
    block: Any = blocks_of(model)[-1]
    for name, weight in block.named_parameters():
        weight.fill_(name.endswith("LayerNorm.weight"))
    torch.nn.init.eye_(block.attention.self.value.weight)
    torch.nn.init.eye_(block.attention.output.dense.weight).mul_(_GAIN)
    model.config.last_block_pools, own = True, set(block.parameters())
    return {name for name, weight in model.named_parameters() if weight in own}


def pooled(block: Any, states: torch.Tensor, means: torch.Tensor) -> torch.Tensor:
    """What the pooling block gives, without its products."""
    output: torch.Tensor = block.output.LayerNorm(block.attention.output.LayerNorm(_GAIN * means + states))
    return output


def tuned_blocks(network: Model) -> list[torch.nn.Module]:
    return blocks_of(network)[: -1 if has_pooling_block(network.config) else None]
