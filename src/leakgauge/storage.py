"""Files that are written whole or not at all, and their digests."""

import errno
import hashlib
import json
import os
import re
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter
from pydantic_core import to_jsonable_python

from leakgauge.errors import LeakgaugeError

FORMAT_VERSION = 2
_CLUTTER = re.compile(r"\.DS_Store|\._.*|\.directory|\.gitattributes|\.gitignore|Thumbs\.db|desktop\.ini")


class Damaged(LeakgaugeError):
    """A stored file is not what leakgauge wrote."""


def digest(*inputs: Any) -> str:
    return hashlib.sha256(json.dumps(to_jsonable_python(inputs), sort_keys=True).encode()).hexdigest()


def digest_file(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def digest_folder(folder: Path) -> str:
    return digest(digests(folder, "*"))


def digests(folder: Path, pattern: str = "**/*") -> dict[str, str]:
    files = (path for path in folder.glob(pattern) if path.is_file() and not is_clutter(path))
    return {path.relative_to(folder).as_posix(): digest_file(path) for path in files}


def is_clutter(path: Path) -> bool:
    """What a file browser or git leaves in a folder, and no program that loads a model reads."""
    return bool(_CLUTTER.fullmatch(path.name))


@contextmanager
def writing(partial: Path) -> Iterator[None]:
    """What a failure leaves half-written is removed, which on a full disk frees the room to go on."""
    try:
        yield
        for path in (partial, *partial.rglob("*")):
            _sync(path)  # or a power cut could leave the name without its content
    except BaseException as error:
        shutil.rmtree(partial) if partial.is_dir() else partial.unlink(missing_ok=True)
        # safetensors and tokenizers have their own error types, with the system's code in the message.
        match = re.search(r"\(os error (\d+)\)", "" if isinstance(error, LeakgaugeError) else str(error))
        code = int(match[1]) if match else getattr(error, "errno", None)
        if code in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise LeakgaugeError(
                f"cannot write in {partial.parent} ({os.strerror(code)}); make room and run it again"
            ) from error
        raise


def rename(source: Path, target: Path) -> None:
    """The new name survives a power cut. A lost one could undo a charge whose result is kept."""
    source.replace(target)
    _sync(target.parent)


def _sync(path: Path) -> None:
    if os.name == "posix" or path.is_file():  # Windows cannot open a folder
        descriptor = os.open(path, os.O_RDWR if path.is_file() else os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def write_whole(path: Path, write: Callable[[Path], object], mark: str = ".partial") -> None:
    partial = path.with_name(path.name + mark)
    with writing(partial):
        write(partial)
    rename(partial, path)


def write_text(path: Path, text: str) -> None:
    write_whole(path, lambda partial: partial.write_text(text, encoding="utf-8"))


def write_json(path: Path, value: Any) -> None:
    write_text(path, json.dumps(to_jsonable_python(value), indent=2, allow_nan=False) + "\n")


def read_json[T](path: Path, kind: type[T]) -> T:
    try:
        return TypeAdapter(kind).validate_json(path.read_bytes())
    except ValueError as error:
        raise Damaged(f"{path} is damaged") from error


def read_versioned[T](path: Path, kind: type[T], newest: int = FORMAT_VERSION) -> T:
    if read_json(path, dict[str, object]).get("format_version") not in range(1, newest + 1):
        raise LeakgaugeError(f"{path} was written by a newer leakgauge; upgrade to open it")
    return read_json(path, kind)
