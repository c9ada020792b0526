"""A script's model and tokenized data set, as leakgauge's own options and records."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from leakgauge import storage
from leakgauge.errors import LeakgaugeError, UsageError
from leakgauge.integrations.arguments import refuse
from leakgauge.integrations.resuming import is_checkpoint
from leakgauge.models.base import Base, open_base
from leakgauge.models.encode import Example, example_of
from leakgauge.models.tasks import CLASSIFY, blocks_of, head_weights, labelled_example, network_of, task_of
from leakgauge.models.types import Model, Tokenizer

_IGNORED = -100  # transformers' label for a token that has no loss
_LOADED_TYPES = (torch.float32, torch.bfloat16, torch.float16)
TRAINED = "trained_by_leakgauge"  # an attribute of the model
TEXT, LABEL = "leakgauge text", "leakgauge label"


def base_of(model: Model, tokenizer: Tokenizer | None) -> Base:
    config, task = model.config, task_of(model)
    if task is not CLASSIFY and not model.can_generate():
        raise refuse(type(model).__name__, "it trains causal language models and text classifiers")
    if not config.name_or_path:
        raise UsageError(
            "load the model with from_pretrained, since the attacks compare it with its original"
        )
    if task is CLASSIFY and (
        config.num_labels < 2 or config.problem_type not in (None, "single_label_classification")
    ):
        raise refuse("this problem_type", "a classifier needs one class for each record")
    base = open_base(config.name_or_path, getattr(config, "_commit_hash", None), task)
    labels = tuple(str(config.id2label[code]).strip() for code in range(config.num_labels))
    vocabulary = max(base.vocabulary, len(model.get_input_embeddings().weight))
    return replace(
        base, tokenizer=tokenizer or base.tokenizer, labels=labels, vocabulary=vocabulary, pooled=False
    )


def model_options(model: Model, base: Base) -> dict[str, Any]:
    adapter, quantized = (
        getattr(model, "active_peft_config", None),
        getattr(model.config, "quantization_config", None),
    )
    if adapter and adapter.peft_type != "LORA":
        raise refuse(f"an adapter of type {adapter.peft_type.value}", "it supports LoRA")
    if quantized and (
        getattr(quantized, "bnb_4bit_quant_type", "") != "nf4" or quantized.bnb_4bit_use_double_quant
    ):
        raise refuse("this quantization_config", "it supports 4-bit nf4 without double quantization")
    options: dict[str, Any] = {"tune": "lora", "lora_r": adapter.r} if adapter else {"tune": "full"}
    options |= {"task": "classify", "label": LABEL, "labels": base.labels} if base.task is CLASSIFY else {}
    return options | {"model": base.name, "text": TEXT, "quantize": "4bit" if quantized else None}


def _block_samples(model: Model) -> dict[str, torch.Tensor]:
    """A few numbers of each weight in the blocks, by its name without any adapter's wrapping."""
    return {
        f"{index}.{name.replace('.base_layer', '')}": weight.detach().flatten()[:256].float().cpu()
        for index, block in enumerate(blocks_of(model))
        for name, weight in block.named_parameters()
        if weight.is_floating_point() and "lora_" not in name
    }


def start_digest(model: Model) -> str:
    """Of what trains, and of the type of the weights. `check_untrained` ties them to the base model's."""
    kept = [sample[:16].tolist() for sample in _block_samples(model).values()]
    return storage.digest(kept, [(name, w.shape) for name, w in model.named_parameters() if w.requires_grad])


def check_untrained(model: Model, original: Model) -> None:
    """The release names its base model as the start. Earlier training would be outside its epsilon."""
    own, theirs = _block_samples(model), _block_samples(original)
    same = all(
        any(torch.equal(own[name], sample.to(kind).float()) for kind in _LOADED_TYPES)
        for name, sample in theirs.items()
    )
    adapted = any("lora_B" in name and weight.any() for name, weight in model.named_parameters())
    if adapted or not same or getattr(model, TRAINED, False) or is_checkpoint(model.config.name_or_path):
        raise LeakgaugeError(
            "this model has been trained since it was published, and the guarantee could not cover that. "
            "Nothing was spent. Load it afresh; to go on after a crash, train() finds its checkpoint itself"
        )


def start_head(model: Model, start: Model) -> None:
    """Gives a new classifier's layers after its blocks, which are random, the weights of `start`'s."""
    own = {
        name.replace(".base_layer", "").replace(".modules_to_save.default", ""): w
        for name, w in network_of(model).named_parameters()
    }
    for name in head_weights(start):
        own[name].data.copy_(start.get_parameter(name))


def read_dataset(
    dataset: Iterable[Mapping[str, Any]],
    collate: Callable[[list[Any]], Mapping[str, Any]],
    inputs: Callable[[str], bool],
    base: Base,
    max_length: int,
) -> tuple[list[dict[str, Any]], list[Example]]:
    """Each record's row and its tokens. It is collated alone, so no other record can shape it."""
    rows, examples = [], []
    for number, record in enumerate(dataset):
        batch = collate([{name: value for name, value in record.items() if inputs(name)}])
        example = _example(
            {name: np.asarray(value) for name, value in batch.items()}, base, max_length, number
        )
        own = record.get("text")  # by which the ledger knows the data, here and on the command line
        text = (
            own if isinstance(own, str) else base.tokenizer.decode(example.inputs, skip_special_tokens=True)
        )
        row = {name: value for name, value in record.items() if not inputs(name) and np.ndim(value) == 0}
        row |= {LABEL: base.labels[example.ids[-1]]} if base.task is CLASSIFY else {}
        rows.append(row | {TEXT: text if text.strip() else "(blank)"})
        examples.append(example)
    return rows, examples


def _example(batch: dict[str, np.ndarray], base: Base, max_length: int, number: int) -> Example:
    if not {"input_ids", "labels"} <= set(batch) or batch["input_ids"].shape[:-1] != (1,):
        raise LeakgaugeError(f"record {number} should be collated to one row of input_ids, with labels")
    ids, labels = batch.pop("input_ids")[0], batch.pop("labels")[0]
    real = batch.pop("attention_mask", np.ones((1, len(ids))))[0] > 0
    for name in (name for name, value in batch.items() if value.any()):
        raise refuse(
            f"the input {name}", "it reads input_ids, attention_mask and labels, for one text a record"
        )
    if base.task is CLASSIFY:
        if labels.size > 1 or labels.dtype.kind not in "iu" or not 0 <= labels.item() < len(base.labels):
            raise LeakgaugeError(
                f"record {number}: its label should be a whole number below {len(base.labels)}"
            )
        if real.sum() > max_length:
            raise LeakgaugeError(
                f"record {number} is longer than {max_length} tokens; tokenize with truncation"
            )
        return labelled_example(ids[real].tolist() or [0], labels.item())
    if labels.shape != ids.shape or ((labels != ids) & (labels != _IGNORED)).any():
        raise LeakgaugeError(f"record {number}: each label should be its own token, or {_IGNORED}")
    return (
        example_of(ids[real], labels[real] != _IGNORED, 0, max_length)
        if real.any()
        else example_of([0], [False])
    )
