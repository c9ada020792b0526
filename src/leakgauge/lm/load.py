"""Models and tokenizers by name or folder, and the device to run them on."""

import json
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers.activations import NewGELUActivation
from transformers.utils.hub import cached_file
from transformers.utils.peft_utils import find_adapter_config_file

from leakgauge import store
from leakgauge.errors import LeakgaugeError, first_line
from leakgauge.lm.types import Model, Tokenizer


@dataclass(frozen=True)
class Base:
    """A pretrained model whose weights are not loaded yet."""

    name: str
    revision: str  # the hub's commit, or a digest of the folder
    config: Any
    tokenizer: Tokenizer

    def fitted(self, length: int) -> int:
        """At most the model's context."""
        return min(length, getattr(self.config.get_text_config(), "max_position_embeddings", None) or length)


@contextmanager
def loading(name: str) -> Iterator[None]:
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    try:
        yield
    except Exception as error:  # the hub client, safetensors and transformers share no error type
        raise LeakgaugeError(
            f"cannot load the model {name!r} (give a Hugging Face name or a folder): {first_line(error)}"
        ) from error


def open_base(name: str) -> Base:
    if (Path(name) / "adapter_config.json").exists():
        raise LeakgaugeError(f"{name!r} is an adapter; merge it into its base model and give that folder")
    with loading(name):
        config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
        tokenizer = transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=False)
    if type(config) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
        raise LeakgaugeError(f"{name!r} is not a causal language model")
    if tokenizer.eos_token_id is None or not tokenizer("a", add_special_tokens=False).input_ids:
        raise LeakgaugeError(f"{name!r} needs a tokenizer with a vocabulary and an end-of-text token")
    return Base(*pinned(name, "config.json"), config, tokenizer)


def pinned(name: str, file: str) -> tuple[str, str]:
    if Path(name).is_dir():
        return str(Path(name).resolve()), store.digest_folder(Path(name))
    # The hub's cache keeps each file in a folder named after its commit.
    return name, Path(str(cached_file(name, file))).parent.name


def load_model(name: str, device: torch.device, revision: str | None = None) -> Model:
    """The model in float32, whatever its checkpoint holds, and without dropout."""
    with loading(name):
        loaded: Any = transformers.AutoModelForCausalLM.from_pretrained(
            name, revision=revision, dtype=torch.float32, trust_remote_code=False, output_loading_info=True
        )
    model, found = loaded
    if found["missing_keys"]:  # transformers would fill them with random numbers
        raise LeakgaugeError(f"{name!r} lacks weights for {min(found['missing_keys'])}")
    for module in list(model.modules()):
        for attribute, child in module.named_children():
            if isinstance(child, NewGELUActivation):  # the same function in one kernel, not eight
                setattr(module, attribute, torch.nn.GELU(approximate="tanh"))
    model = model.to(device).eval()
    _check_causal(model, name)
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


def load_tuned(base: Base, tuned: str | Path, device: torch.device) -> Model:
    """An adapter on this base, or a whole model, read back as its users would read it."""
    if adapter_base(str(tuned)) is None:
        return load_model(str(tuned), device)
    from peft import PeftModel

    model = load_model(base.name, device, base.revision)
    with loading(str(tuned)), warnings.catch_warnings():
        # PEFT would go on without them, and an audit of the bare base model would pass.
        warnings.filterwarnings("error", message=".*Found (missing|unexpected) adapter keys")
        adapted: Model = PeftModel.from_pretrained(model, str(tuned))
        return adapted.merge_and_unload().eval()


def adapter_base(name: str) -> str | None:
    """The base model that an adapter names, which may be blank; None for a whole model."""
    with loading(name):
        config = find_adapter_config_file(name)
        return (
            None
            if config is None
            else json.loads(Path(config).read_bytes()).get("base_model_name_or_path") or ""
        )


def open_adapter(name: str, base: Base) -> Base:
    """With the adapter's own tokenizer, if it has one."""
    with loading(name):
        own = cached_file(name, "tokenizer_config.json", _raise_exceptions_for_missing_entries=False)
        tokenizer = (
            transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=False)
            if own
            else base.tokenizer
        )
    return Base(*pinned(name, "adapter_config.json"), base.config, tokenizer)


def choose_device(choice: str) -> torch.device:
    if choice == "cuda" and not torch.cuda.is_available():
        raise LeakgaugeError("--device cuda was asked for, but PyTorch finds no GPU")
    return torch.device("cuda" if choice != "cpu" and torch.cuda.is_available() else "cpu")


def has_bf16(device: torch.device) -> bool:
    """Whether bf16 products run in hardware. Emulated, they are slower than float32."""
    if device.type == "cuda":
        return bool(torch.cuda.is_bf16_supported(including_emulation=False))
    return bool(torch.cpu._is_avx512_bf16_supported())
