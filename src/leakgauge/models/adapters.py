"""A tuned model, read back as those who serve it would read it."""

import warnings
from collections import Counter
from pathlib import Path

import torch
import transformers

from leakgauge.models.base import Base, adapter_config, loading
from leakgauge.models.load import load_base, load_model
from leakgauge.models.tasks import GENERATE
from leakgauge.models.types import Model
from leakgauge.models.weight_types import twin


def load_tuned(base: Base, tuned: str | Path, device: torch.device, merge: bool = True) -> Model:
    """An adapter on this base, or a whole model."""
    if adapter_config(name := str(tuned)) is None:
        return load_model(name, device, like=base)
    from peft import PeftModel, load_peft_weights

    model = load_base(base, device) if base.task is GENERATE else _adapted_classifier(base, device)
    with loading(name), warnings.catch_warnings():
        # PEFT would go on without them, and an audit of the bare base model would pass.
        warnings.filterwarnings("error", message=".*Found (missing|unexpected) adapter keys")
        # An adapter that added tokens carries its embeddings, which may be padded past the tokenizer's size.
        table = model.get_input_embeddings()
        path = next(own for own, module in model.named_modules() if module is table)
        for key, weight in load_peft_weights(name, "cpu").items():
            if key.replace(".base_layer", "").endswith(f"{path}.weight") and len(weight) != len(table.weight):
                model.resize_token_embeddings(len(weight), mean_resizing=False)
        model = PeftModel.from_pretrained(model, name)
        return (merged(model) if merge else model).eval()


def _adapted_classifier(base: Base, device: torch.device) -> Model:
    """As transformers builds it, since the adapter brings its own head."""
    with loading(base.name):
        kind = transformers.AutoModelForSequenceClassification
        options = {"num_labels": len(base.labels), "dtype": torch.float32, "ignore_mismatched_sizes": True}
        return kind.from_pretrained(base.name, revision=base.commit, trust_remote_code=False, **options).to(
            device
        )


def merged(adapted: Model) -> Model:
    """Merging is faster to score. But it would change a tied weight's twin too, and round away part of an
    adapter on narrow weights; and other kinds of adapter have no merged form.
    """
    from peft.tuners import lora, tuners_utils

    uses = Counter(id(weight) for _, weight in adapted.named_parameters(remove_duplicate=False))
    layers = [layer for layer in adapted.modules() if isinstance(layer, tuners_utils.BaseTunerLayer)]
    plain = all(
        type(layer) is lora.Linear
        and not layer.lora_variant
        and uses[id(layer.weight)] == 1
        and layer.weight.dtype == torch.float32
        for layer in layers
    )
    return adapted.merge_and_unload() if layers and plain and not adapted.modules_to_save else adapted


def without_adapter(model: Model) -> Model | None:
    """The base model under a plain, unmerged LoRA adapter, in the same memory."""
    if not hasattr(model, "get_base_model") or model.modules_to_save:
        return None
    return twin(model, model).unload()
