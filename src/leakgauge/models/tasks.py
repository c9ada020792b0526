"""How text becomes a model's input and one loss. Language models and classifiers share all the rest.

A classifier's example ends in the number of its label, where a language model's ends in its last token.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from leakgauge.models.encode import Example, encode
from leakgauge.models.types import Model, Tokenizer


@dataclass(frozen=True)
class Task:
    noun: str
    auto_class: str  # of transformers
    examples: Callable[[Sequence[str], Tokenizer, int], list[Example]]  # from public text, for the checks
    head: Callable[[Model], Any]
    logits: Callable[[Model, Example], torch.Tensor]  # a row for each target, by the model's plain forward


def encode_labelled(
    texts: Sequence[str], labels: Sequence[int], tokenizer: Tokenizer, max_length: int
) -> list[Example]:
    """As transformers' pipeline reads a text, with `truncation`."""
    examples = []
    for start in range(0, len(texts), 2048):
        block = list(texts[start : start + 2048])
        whole = tokenizer(block, verbose=False, return_attention_mask=False).input_ids
        for text, ids, label in zip(block, whole, labels[start : start + 2048], strict=True):
            kept = (
                ids
                if len(ids) <= max_length
                else tokenizer(text, truncation=True, max_length=max_length).input_ids
            )
            examples.append(labelled_example(kept or [0], label, max(len(ids) - max_length, 0)))
    return examples


def labelled_example(tokens: Sequence[int], label: int, cut: int = 0) -> Example:
    return Example(np.array([*tokens, label], np.int32), np.arange(len(tokens) + 1) == len(tokens), cut)


def _two_classes(texts: Sequence[str], tokenizer: Tokenizer, max_length: int) -> list[Example]:
    return encode_labelled(texts, [index % 2 for index in range(len(texts))], tokenizer, max_length)


def _inputs(model: Model, example: Example) -> torch.Tensor:
    return torch.from_numpy(example.inputs).long().to(model.device)[None]


def _next_tokens(model: Model, example: Example) -> torch.Tensor:
    logits: torch.Tensor = model(input_ids=_inputs(model, example), use_cache=False).logits[0]
    return logits[torch.from_numpy(example.scored[1:]).to(model.device)]


def _classes(model: Model, example: Example) -> torch.Tensor:
    logits: torch.Tensor = model(input_ids=_inputs(model, example)).logits
    return logits


def _output_embeddings(model: Model) -> Any:
    return model.get_output_embeddings()


def _last_linear(model: Model) -> Any:
    return [layer for layer in model.modules() if isinstance(layer, torch.nn.Linear)][-1]


GENERATE = Task("causal language model", "AutoModelForCausalLM", encode, _output_embeddings, _next_tokens)
CLASSIFY = Task("text classifier", "AutoModelForSequenceClassification", _two_classes, _last_linear, _classes)


def network_of(model: Model) -> Model:
    """The transformers model inside any adapter."""
    return model.get_base_model() if hasattr(model, "get_base_model") else model


def task_of(model: Model) -> Task:
    return CLASSIFY if type(network_of(model)).__name__.endswith("ForSequenceClassification") else GENERATE


def saved_task(config: Any) -> Task:
    saved = any(name.endswith("ForSequenceClassification") for name in config.architectures or ())
    return CLASSIFY if saved else GENERATE


def head_of(model: Model) -> Any:
    return task_of(model).head(model)


def replace_head(network: Model, head: torch.nn.Linear) -> None:
    old = head_of(network)
    network.set_submodule(next(name for name, layer in network.named_modules() if layer is old), head)


def blocks_of(network: Model) -> list[torch.nn.Module]:
    """The layers that a model repeats."""
    lists = [layer for layer in network.modules() if isinstance(layer, torch.nn.ModuleList)]
    return list(max(lists, key=lambda each: sum(p.numel() for p in each.parameters()), default=[]))


def head_weights(network: Model) -> list[str]:
    """The names of a classifier's weights that come after its blocks."""
    names, weights = zip(*network.named_parameters(), strict=True)
    last = list(blocks_of(network)[-1].parameters())[-1]
    return list(names[next(index for index, weight in enumerate(weights) if weight is last) + 1 :])


def has_experts(model: Model) -> bool:
    """They compute on the tokens that are routed to them, so their shapes follow the whole batch."""
    return any("expert" in name for name, _ in model.named_parameters())
