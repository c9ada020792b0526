"""A pretrained model before its weights are loaded: its name, its tokenizer and what identifies it."""

import json
import logging
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache, cached_property, partial
from pathlib import Path
from typing import Any

import transformers
from transformers.utils.hub import cached_file
from transformers.utils.peft_utils import find_adapter_config_file

from leakgauge import storage
from leakgauge.errors import LeakgaugeError, first_line
from leakgauge.models.tasks import CLASSIFY, GENERATE, Task, saved_task
from leakgauge.models.types import Tokenizer

# In the order in which transformers looks for them.
_WEIGHTS = [
    f"{name}{index}" for name in ("model.safetensors", "pytorch_model.bin") for index in ("", ".index.json")
]


@dataclass(frozen=True)
class Base:
    name: str  # as it was typed, since a folder's whole path is not for release
    revision: str  # the hub's commit, or a digest of the folder
    config: Any
    tokenizer: Tokenizer
    vocabulary: int  # the tokens that it must be able to read
    task: Task = GENERATE
    labels: tuple[str, ...] = ("0", "1")  # of a new classifier
    head: Path | None = None  # the weights from which a new classifier's head starts
    pooled: bool = True  # a new classifier reads the mean of its tokens
    narrow: bool = False  # its blocks' matrices stay in their stored type, which changes no result
    quantize: str | None = None

    def fitted(self, length: int) -> int:
        """At most the model's context."""
        length = min(length, self.tokenizer.model_max_length) if self.task is CLASSIFY else length
        return min(length, getattr(self.config.get_text_config(), "max_position_embeddings", None) or length)

    @property
    def commit(self) -> str | None:
        return None if Path(self.name).is_dir() else self.revision

    @cached_property
    def identity(self) -> str:
        """The same wherever the model lies, and whatever lies beside it. It downloads the weights."""
        changes: list[object] = [self.quantize] * bool(self.quantize) + [self.labels, self.pooled] * (
            self.task is CLASSIFY
        )
        changes += [storage.digest_file(self.head)] if self.head else []
        return storage.digest(self._opened, self.tokenizer.get_vocab(), *changes)

    def check_unchanged(self) -> None:
        if self._opened != self._files():
            raise LeakgaugeError(
                f"the base model {self.name!r} changed while the command ran; put it back and run it again"
            )

    @cached_property
    def _opened(self) -> list[str]:
        return self._files()

    def _files(self) -> list[str]:
        find = partial(
            cached_file, self.name, revision=self.commit, _raise_exceptions_for_missing_entries=False
        )
        with loading(self.name):
            if not (weights := next(filter(None, map(find, _WEIGHTS)), None)):
                raise FileNotFoundError("it has no weights")
            index = json.loads(Path(weights).read_bytes())["weight_map"] if weights.endswith(".json") else {}
            paths = [find("config.json"), weights, *map(find, sorted(set(index.values())))]
            return [_digest(Path(str(path))) for path in paths]


def _digest(path: Path) -> str:
    status = path.stat()
    return _cached_digest(path.resolve(), status.st_size, status.st_ctime_ns)


@cache
def _cached_digest(path: Path, *_status: int) -> str:
    return storage.digest_file(path)


@contextmanager
def loading(name: str) -> Iterator[None]:
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    logging.getLogger("bitsandbytes").setLevel(logging.ERROR)
    try:
        yield
    except Exception as error:  # the hub client, safetensors and transformers share no error type
        raise LeakgaugeError(
            f"cannot load the model {name!r} (give a Hugging Face name or a folder): {first_line(error)}"
        ) from error


def revision_of(name: str, file: str, revision: str | None = None) -> str:
    if Path(name).is_dir():
        files = (path for path in Path(name).iterdir() if path.is_file() and not storage.is_clutter(path))
        return storage.digest({path.name: _digest(path) for path in files})
    # The hub's cache keeps each file in a folder named after its commit.
    return Path(str(cached_file(name, file, revision=revision))).parent.name


def open_base(name: str, revision: str | None = None, task: Task | None = GENERATE) -> Base:
    """Without a `task`, it is the one that the model was saved for."""
    if (Path(name) / "adapter_config.json").exists():
        raise LeakgaugeError(f"{name!r} is an adapter; merge it into its base model and give that folder")
    with loading(name):
        config = transformers.AutoConfig.from_pretrained(name, revision=revision, trust_remote_code=False)
        tokenizer = transformers.AutoTokenizer.from_pretrained(
            name, revision=revision, trust_remote_code=False
        )
    task = task or saved_task(config)
    if type(config) not in getattr(transformers, task.auto_class)._model_mapping:
        raise LeakgaugeError(f"{name!r} is not a {task.noun}")
    if (task is GENERATE and tokenizer.eos_token_id is None) or not tokenizer(
        "a", add_special_tokens=False
    ).input_ids:
        raise LeakgaugeError(f"{name!r} needs a tokenizer with a vocabulary and an end-of-text token")
    return Base(
        name,
        revision_of(name, "config.json", revision),
        config,
        tokenizer,
        config.get_text_config().vocab_size,
        task,
    )


def adapter_config(name: str) -> dict[str, Any] | None:
    """None for a whole model."""
    with loading(name):
        path = find_adapter_config_file(name)
        return None if path is None else dict(json.loads(Path(path).read_bytes()))


def open_adapter(name: str, base: Base) -> Base:
    """With the adapter's own tokenizer, if it has one."""
    with loading(name):
        own = cached_file(name, "tokenizer_config.json", _raise_exceptions_for_missing_entries=False)
        tokenizer = (
            transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=False)
            if own
            else base.tokenizer
        )
    return Base(
        name,
        revision_of(name, "adapter_config.json"),
        base.config,
        tokenizer,
        max(base.vocabulary, len(tokenizer)),
        base.task,
    )
