"""The run folder: stages stored under a hash of their inputs, written whole or not at all."""

import errno
import hashlib
import json
import os
import re
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout
from pydantic import TypeAdapter
from pydantic_core import to_jsonable_python

from leakgauge.errors import LeakgaugeError

FORMAT_VERSION = 1
_MARKER = "leakgauge.json"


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
    return {p.relative_to(folder).as_posix(): digest_file(p) for p in folder.glob(pattern) if p.is_file()}


@contextmanager
def _writing(partial: Path) -> Iterator[None]:
    """What a failure leaves half-written is removed, which on a full disk frees the room to go on."""
    try:
        yield
        for path in [partial] if partial.is_file() else filter(Path.is_file, partial.rglob("*")):
            with path.open("r+b") as file:
                os.fsync(file.fileno())  # or a power cut could leave the name without its content
    except BaseException as error:
        shutil.rmtree(partial) if partial.is_dir() else partial.unlink(missing_ok=True)
        # safetensors and tokenizers have their own error types, with the system's code in the message.
        found = re.search(r"\(os error (\d+)\)", "" if isinstance(error, LeakgaugeError) else str(error))
        code = int(found[1]) if found else getattr(error, "errno", None)
        if code in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise LeakgaugeError(
                f"cannot write in {partial.parent} ({os.strerror(code)}); make room and run it again"
            ) from error
        raise


def write_whole(path: Path, write: Callable[[Path], object], mark: str = ".partial") -> None:
    partial = path.with_name(path.name + mark)
    with _writing(partial):
        write(partial)
    partial.replace(path)


def write_text(path: Path, text: str) -> None:
    write_whole(path, lambda partial: partial.write_text(text, encoding="utf-8"))


def write_json(path: Path, value: Any) -> None:
    write_text(path, json.dumps(to_jsonable_python(value), indent=2, allow_nan=False) + "\n")


def read_json[T](path: Path, kind: type[T]) -> T:
    try:
        return TypeAdapter(kind).validate_json(path.read_bytes())
    except ValueError as error:
        raise Damaged(f"{path} is damaged") from error


def read_versioned[T](path: Path, kind: type[T], version: int = FORMAT_VERSION) -> T:
    if read_json(path, dict[str, object]).get("format_version") != version:
        raise LeakgaugeError(f"{path} was written by a newer leakgauge; upgrade to open it")
    return read_json(path, kind)


@dataclass(frozen=True)
class RunFolder:
    root: Path

    @property
    def private(self) -> Path:
        return self.root / "private"

    @property
    def release(self) -> Path:
        return self.root / "release"

    def stage(self, name: str, inputs: Any, build: Callable[[Path], object]) -> Path:
        """The folder that `build` fills for these inputs; built only if it is not there yet."""
        return self.once(self.private / "stages" / f"{name}-{digest(FORMAT_VERSION, inputs)[:20]}", build)

    def once(self, folder: Path, build: Callable[[Path], object]) -> Path:
        if not folder.exists():
            folder.parent.mkdir(exist_ok=True)
            self._build(folder.name, build).rename(folder)
        return folder

    def value[T](self, name: str, inputs: Any, kind: type[T], compute: Callable[[], T]) -> T:
        """A stage that holds one JSON value."""
        folder = self.stage(name, inputs, lambda partial: write_json(partial / "value.json", compute()))
        return read_json(folder / "value.json", kind)

    def publish(self, build: Callable[[Path], object]) -> None:
        """Make `release/` what `build` writes. An identical release is left as it is."""
        partial = self._build("release", build)
        if self.release.exists() and digests(self.release) == digests(partial):
            shutil.rmtree(partial)
        else:
            self.withdraw()
            partial.rename(self.release)

    def withdraw(self) -> None:
        """Shelve an earlier release with its report, so that neither is mistaken for this command's."""
        earlier = [path for path in (*self.private.glob("report.*"), self.release) if path.exists()]
        if earlier:
            taken = (int(path.name) for path in self.private.glob("earlier/*") if path.name.isdecimal())
            shelf = self.private / "earlier" / str(max(taken, default=0) + 1)
            shelf.mkdir(parents=True)
            for path in earlier:
                path.rename(shelf / path.name)

    def _build(self, name: str, build: Callable[[Path], object]) -> Path:
        partial = self.private / "partial" / name
        shutil.rmtree(partial, ignore_errors=True)
        partial.mkdir(parents=True)
        with _writing(partial):
            build(partial)
        return partial


def is_run_folder(root: Path) -> bool:
    return (root / _MARKER).is_file()


@contextmanager
def open_run(root: Path) -> Iterator[RunFolder]:
    """Create or reopen a run folder, and hold its lock."""
    # A command that was killed, or that started at the same moment, may have begun the marker.
    entries = [root] if root.is_file() else root.glob("*")
    if any(not path.match(f"{_MARKER}.*.partial") for path in entries) and not is_run_folder(root):
        raise LeakgaugeError(f"{root} holds files that leakgauge did not write; choose another --out")
    if not is_run_folder(root):
        root.mkdir(parents=True, exist_ok=True)
        marker = json.dumps({"format_version": FORMAT_VERSION}) + "\n"
        write_whole(root / _MARKER, lambda partial: partial.write_text(marker), f".{os.getpid()}.partial")
    read_versioned(root / _MARKER, dict[str, int])
    folder = RunFolder(root.resolve())
    folder.private.mkdir(mode=0o700, exist_ok=True)
    folder.private.chmod(0o700)
    try:
        lock = FileLock(folder.private / "lock").acquire(blocking=False)
    except Timeout:
        raise LeakgaugeError(f"another leakgauge command is using {root}") from None
    with lock:
        yield folder
