"""The run folder: stages that are stored under a key, written whole and checked when they are reused."""

import hashlib
import json
import os
import shutil
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock, Timeout

from leakgauge import storage
from leakgauge.errors import LeakgaugeError

# What a result depends on, by name and in plain values. Never the dump of a class, which grows new fields.
type Plain = str | float | Sequence[Plain] | Mapping[str, Plain] | None
type Key = Mapping[str, Plain]
type Build = Callable[[Path], object]
_KEY_VERSION = 2
_MARKER, _SEAL = "leakgauge.json", "digests.json"


@dataclass(frozen=True)
class RunFolder:
    root: Path

    @property
    def private(self) -> Path:
        return self.root / "private"

    @property
    def release(self) -> Path:
        return self.root / "release"

    def path(self, name: str, key: Key) -> Path:
        # An input without a value is left out, so that a new option changes no key until it is used.
        given = {part: value for part, value in key.items() if value is not None}
        digest = hashlib.sha256(json.dumps([_KEY_VERSION, given], sort_keys=True).encode()).hexdigest()
        return self.private / "stages" / f"{name}-{digest[:20]}"

    def stage(self, name: str, key: Key, build: Build) -> Path:
        """The folder that `build` fills for this key; built only if it is not there yet."""
        stage = self.path(name, key)

        def build_and_seal(partial: Path) -> None:
            build(partial)
            storage.write_json(partial / _SEAL, dict(sorted(storage.digests(partial).items())))

        checked(stage) if stage.exists() else self.once(stage, build_and_seal)
        self.checkpoint(stage).unlink(missing_ok=True)
        return stage

    def value[T](self, name: str, key: Key, kind: type[T], compute: Callable[[], T]) -> T:
        """A stage that holds one JSON value."""
        stage = self.stage(name, key, lambda partial: storage.write_json(partial / "value.json", compute()))
        return storage.read_json(stage / "value.json", kind)

    def once(self, folder: Path, build: Build) -> Path:
        if not folder.exists():
            folder.parent.mkdir(exist_ok=True)
            storage.rename(self._build(folder.name, build), folder)
        return folder

    def checkpoint(self, stage: Path) -> Path:
        return self.private / "checkpoints" / f"{stage.name}.safetensors"

    def publish(self, build: Build) -> None:
        """Make `release/` what `build` writes. An identical release is left, with any signature."""
        partial = self._build("release", build)
        _mark(self.root)  # only now, so that the version which began an older folder can still finish it
        present = {
            name: own for name, own in storage.digests(self.release).items() if not name.endswith(".sig")
        }
        if present == storage.digests(partial):
            shutil.rmtree(partial)
        else:
            self.withdraw()
            storage.rename(partial, self.release)

    def withdraw(self) -> None:
        """Shelve an earlier release with its report, so that neither is mistaken for this command's."""
        if earlier := [path for path in (*self.private.glob("report.*"), self.release) if path.exists()]:
            taken = (int(path.name) for path in self.private.glob("earlier/*") if path.name.isdecimal())
            shelf = self.private / "earlier" / str(max(taken, default=0) + 1)
            shelf.mkdir(parents=True)
            for path in earlier:
                storage.rename(path, shelf / path.name)

    def _build(self, name: str, build: Build) -> Path:
        partial = self.private / "partial" / name
        shutil.rmtree(partial, ignore_errors=True)
        partial.mkdir(parents=True)
        with storage.writing(partial):
            build(partial)
        return partial


def seal_digest(stage: Path) -> str:
    """Stands for all that the stage holds."""
    return storage.digest_file(stage / _SEAL)


def checked(stage: Path) -> Path:
    present, sealed = storage.digests(stage), dict[str, str]()
    if present.pop(_SEAL, None):
        sealed = storage.read_json(stage / _SEAL, dict[str, str])
    if changed := {name for name, _ in present.items() ^ sealed.items()} or (not sealed and {_SEAL}):
        raise storage.Damaged(
            f"{stage / min(changed)} is damaged. Restore it from a backup, or delete the folder {stage.name} "
            "to have it made again; if that would spend privacy, the command asks first"
        )
    return stage


def _mark(root: Path) -> None:
    marker = json.dumps({"format_version": storage.FORMAT_VERSION}) + "\n"
    storage.write_whole(root / _MARKER, lambda partial: partial.write_text(marker), f".{os.getpid()}.partial")


def is_run_folder(root: Path) -> bool:
    return (root / _MARKER).is_file()


@contextmanager
def open_run(root: Path) -> Iterator[RunFolder]:
    """Create or reopen a run folder, and hold its lock."""
    # A command that was killed, or that started at the same moment, may have begun the marker.
    entries = [root] if root.is_file() else [path for path in root.glob("*") if not storage.is_clutter(path)]
    if any(not path.match(f"{_MARKER}.*.partial") for path in entries) and not is_run_folder(root):
        raise LeakgaugeError(f"{root} holds files that leakgauge did not write; choose another --out")
    if not is_run_folder(root):
        root.mkdir(parents=True, exist_ok=True)
        _mark(root)
    storage.read_versioned(root / _MARKER, dict[str, int])
    folder = RunFolder(root.resolve())
    folder.private.mkdir(mode=0o700, exist_ok=True)
    folder.private.chmod(0o700)
    try:
        lock = FileLock(folder.private / "lock").acquire(blocking=False)
    except Timeout:
        raise LeakgaugeError(f"another leakgauge command is using {root}") from None
    with lock:
        yield folder
