"""Weights into memory, and the device to run them on."""

import copy
from typing import Any

import torch
import transformers
from safetensors.torch import load_file
from transformers.activations import NewGELUActivation

from leakgauge.errors import LeakgaugeError
from leakgauge.models.base import Base, loading
from leakgauge.models.pooling import fill_pooling_block, has_pooling_block, mean_pooling
from leakgauge.models.tasks import CLASSIFY, GENERATE, blocks_of, head_of, head_weights
from leakgauge.models.types import Model
from leakgauge.models.weight_types import four_bits, widen
from leakgauge.privacy.precision import full_precision


@full_precision()
def load_model(
    name: str,
    device: torch.device,
    revision: str | None = None,
    like: Base | None = None,
    new_head: bool = False,
) -> Model:
    """Without dropout, and in float32 whatever its checkpoint holds. `like` may ask for narrower matrices."""
    task, narrow = like.task if like else GENERATE, like and (like.narrow or like.quantize)
    options: dict[str, Any] = {"dtype": "auto" if narrow else torch.float32}
    if like and like.quantize:
        options |= {"quantization_config": four_bits(), "device_map": {"": device}}
    if like and new_head:
        options |= {"id2label": dict(enumerate(like.labels)), "ignore_mismatched_sizes": True}
        options |= {"label2id": {label: code for code, label in enumerate(like.labels)}}
        options |= mean_pooling(like.config) if like.pooled else {}
    with loading(name):
        model, report = getattr(transformers, task.auto_class).from_pretrained(
            name, revision=revision, trust_remote_code=False, output_loading_info=True, **options
        )
    missing = set(report["missing_keys"]) - (_start_head(model) if new_head else set())
    if "num_hidden_layers" in options:
        missing -= fill_pooling_block(model)
    if new_head and has_pooling_block(model.config):
        blocks_of(model)[-1].requires_grad_(False)
    if missing:  # transformers would fill them with random numbers
        raise LeakgaugeError(f"{name!r} lacks weights for {min(missing)}")
    if narrow:
        widen(model.requires_grad_(False))
    for module in list(model.modules()):
        for attribute, child in module.named_children():
            if isinstance(child, NewGELUActivation):  # the same function in one kernel, not eight
                setattr(module, attribute, torch.nn.GELU(approximate="tanh"))
    model = steadied(model).to(device)
    if task is GENERATE:
        _check_causal(model, name)
    return model


def empty_model(base: Base) -> Model:
    """Shapes without weights, to size a job."""
    with torch.device("meta"):
        kind = getattr(transformers, base.task.auto_class)
        return kind.from_config(
            copy.deepcopy(base.config), dtype=torch.float32, trust_remote_code=False
        ).eval()


def steadied(model: Model) -> Model:
    for module in model.modules():
        # bitsandbytes would repack its weights on first use, and adding an adapter after that scrambles them.
        if hasattr(module, "support_avx512bf16_for_cpu"):
            module.support_avx512bf16_for_cpu = False
    return model.eval()


def load_base(base: Base, device: torch.device) -> Model:
    base.check_unchanged()
    model = load_model(base.name, device, base.commit, base, new_head=base.task is CLASSIFY)
    if (known := len(model.get_input_embeddings().weight)) < base.vocabulary:  # an audited model added some
        add_tokens(model, known, base.vocabulary - known)
    if base.head:
        head_of(model).load_state_dict(load_file(base.head))
    return model


@torch.no_grad()
def _start_head(model: Model) -> set[str]:
    """The layers after the blocks pass the encoder's output on. Returns the names of their weights."""
    names, head, generator = head_weights(model), head_of(model), torch.Generator().manual_seed(0)
    for layer in (
        model.get_submodule(name.removesuffix(".weight")) for name in names if name.endswith("weight")
    ):
        if layer is head:
            layer.weight.normal_(0, 0.02, generator=generator)
        elif isinstance(layer, torch.nn.Linear):
            torch.nn.init.eye_(layer.weight)
        if isinstance(layer, torch.nn.Linear) and layer.bias is not None:
            layer.bias.zero_()
    model.config.problem_type = "single_label_classification"  # so that a pipeline takes the softmax
    return set(names)


def add_tokens(model: Model, first: int, count: int) -> None:
    """New tokens from id `first` on. All start as the mean token, so only training tells them apart."""
    size = max(first + count, model.config.get_text_config().vocab_size)
    model.resize_token_embeddings(size, mean_resizing=False)
    for layer in (model.get_input_embeddings(), model.get_output_embeddings()):
        for weight in layer.parameters():
            rows = weight.data[:first]
            # A norm layer magnifies the gradient of a very short input, which would then fill the clip norm.
            stretch = rows.norm(dim=1).mean() / 2 / rows.mean(0).norm() if weight.dim() == 2 else 1
            weight.data[first:] = rows.mean(0) * max(float(stretch), 1)


def _check_causal(model: Model, name: str) -> None:
    """Encoders such as BERT load as causal models, yet they see the token that they predict."""
    ids = torch.tensor([[1, 2, 3], [1, 2, 4]], device=model.device)
    with torch.no_grad():
        first, second = model(input_ids=ids, use_cache=False).logits[:, :2].log_softmax(-1)
    if not torch.allclose(first, second, atol=1e-2):
        raise LeakgaugeError(f"{name!r} is not a causal language model, or its weights are not finite")


def choose_device(choice: str) -> torch.device:
    if choice == "cuda" and not torch.cuda.is_available():
        raise LeakgaugeError("--device cuda was asked for, but PyTorch finds no GPU")
    return torch.device("cuda" if choice != "cpu" and torch.cuda.is_available() else "cpu")


def has_bf16(device: torch.device) -> bool:
    """Whether bf16 products run in hardware. Emulated, they are slower than float32."""
    if device.type == "cuda":
        return bool(torch.cuda.is_bf16_supported(including_emulation=False))
    return bool(torch.cpu._is_avx512_bf16_supported())
