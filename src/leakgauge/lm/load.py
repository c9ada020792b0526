"""Models and tokenizers by name or folder, and the device to run them on."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers.activations import NewGELUActivation
from transformers.utils.hub import cached_file

from leakgauge import store
from leakgauge.errors import LeakgaugeError, first_line

# transformers builds its classes at run time, so their attributes have no useful static types.
Model = Any
Tokenizer = Any


@dataclass(frozen=True)
class Base:
    """A pretrained model whose weights are not loaded yet."""

    name: str
    revision: str  # the hub's commit, or a digest of the folder
    config: Any
    tokenizer: Tokenizer

    @property
    def context(self) -> int | None:
        return getattr(self.config.get_text_config(), "max_position_embeddings", None)


@contextmanager
def _loading(name: str) -> Iterator[None]:
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    try:
        yield
    except Exception as error:  # the hub client, safetensors and transformers share no error type
        raise LeakgaugeError(
            f"cannot load the model {name!r} (give a Hugging Face name or a folder): {first_line(error)}"
        ) from error


def open_base(name: str) -> Base:
    local = Path(name).is_dir()
    if local and (Path(name) / "adapter_config.json").exists():
        raise LeakgaugeError(f"{name!r} is an adapter; merge it into its base model and give that folder")
    with _loading(name):
        config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
        tokenizer = transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=False)
    if type(config) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
        raise LeakgaugeError(f"{name!r} is not a causal language model")
    if tokenizer.eos_token_id is None or not tokenizer("a", add_special_tokens=False).input_ids:
        raise LeakgaugeError(f"{name!r} needs a tokenizer with a vocabulary and an end-of-text token")
    if local:
        return Base(str(Path(name).resolve()), store.digest_folder(Path(name)), config, tokenizer)
    # The hub's cache keeps each file in a folder named after its commit.
    commit = Path(str(cached_file(name, "config.json"))).parent.name
    return Base(name, commit, config, tokenizer)


def load_model(name: str, device: torch.device, revision: str | None = None) -> Model:
    """The model in float32, whatever its checkpoint holds, and without dropout."""
    with _loading(name):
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


def _check_causal(model: Model, name: str) -> None:
    """Encoders such as BERT load as causal models, yet they see the token that they predict."""
    ids = torch.tensor([[1, 2, 3], [1, 2, 4]], device=model.device)
    with torch.no_grad():
        first, second = model(input_ids=ids, use_cache=False).logits[:, :2].log_softmax(-1)
    if not torch.allclose(first, second, atol=1e-2):
        raise LeakgaugeError(f"{name!r} is not a causal language model, or its weights are not finite")


def load_tuned(base: Base, folder: Path, device: torch.device) -> Model:
    """A model that we trained, read back as its users would read it."""
    if not (folder / "adapter_config.json").exists():
        return load_model(str(folder), device)
    from peft import PeftModel

    adapted: Model = PeftModel.from_pretrained(load_model(base.name, device, base.revision), str(folder))
    return adapted.merge_and_unload().eval()


def choose_device(choice: str) -> torch.device:
    if choice == "cuda" and not torch.cuda.is_available():
        raise LeakgaugeError("--device cuda was asked for, but PyTorch finds no GPU")
    return torch.device("cuda" if choice != "cpu" and torch.cuda.is_available() else "cpu")


def has_bf16(device: torch.device) -> bool:
    """Whether bf16 products run in hardware. Emulated, they are slower than float32."""
    if device.type == "cuda":
        return bool(torch.cuda.is_bf16_supported(including_emulation=False))
    return bool(torch.cpu._is_avx512_bf16_supported())
