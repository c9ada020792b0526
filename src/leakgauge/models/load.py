"""Weights into memory, and the device to run them on."""

from typing import Any

import torch
import transformers
from transformers.activations import NewGELUActivation

from leakgauge.errors import LeakgaugeError
from leakgauge.models.base import Base, loading
from leakgauge.models.types import Model
from leakgauge.privacy.precision import full_precision


@full_precision()
def load_model(name: str, device: torch.device, revision: str | None = None) -> Model:
    """The model in float32, whatever its checkpoint holds, and without dropout."""
    with loading(name):
        loaded: Any = transformers.AutoModelForCausalLM.from_pretrained(
            name, revision=revision, dtype=torch.float32, trust_remote_code=False, output_loading_info=True
        )
    model, report = loaded
    if report["missing_keys"]:  # transformers would fill them with random numbers
        raise LeakgaugeError(f"{name!r} lacks weights for {min(report['missing_keys'])}")
    for module in list(model.modules()):
        # bitsandbytes would repack its weights on first use, and adding an adapter after that scrambles them.
        if hasattr(module, "support_avx512bf16_for_cpu"):
            module.support_avx512bf16_for_cpu = False
        for attribute, child in module.named_children():
            if isinstance(child, NewGELUActivation):  # the same function in one kernel, not eight
                setattr(module, attribute, torch.nn.GELU(approximate="tanh"))
    model = model.to(device).eval()
    _check_causal(model, name)
    return model


def load_base(base: Base, device: torch.device) -> Model:
    base.check_unchanged()
    model = load_model(base.name, device, base.commit)
    if (known := len(model.get_input_embeddings().weight)) < base.vocabulary:  # an audited model added some
        add_tokens(model, known, base.vocabulary - known)
    return model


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
