"""Folders, archives and compressed files to the files that they hold."""

import bz2
import gzip
import io
import lzma
import tarfile
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path, PurePath
from typing import Any

from leakgauge.errors import LeakgaugeError, first_line

MAX_UNPACKED = 2 << 30
Files = dict[PurePath, Callable[[], bytes]]  # each is read only if it is wanted


def _zstandard(file: io.BytesIO) -> Any:
    import pyarrow

    return pyarrow.CompressedInputStream(pyarrow.BufferReader(file.getvalue()), "zstd")


_CODECS: dict[str, tuple[str, Callable[[io.BytesIO], Any]]] = {
    ".gz": ("gzip", gzip.open),
    ".tgz": ("gzip", gzip.open),
    ".bz2": ("bzip2", bz2.open),
    ".xz": ("xz", lzma.open),
    ".zst": ("Zstandard", _zstandard),
}


def inner_name(path: PurePath) -> PurePath:
    """Without the suffix of its compression."""
    suffix = path.suffix.lower()
    return path.with_suffix(".tar" * (suffix == ".tgz")) if suffix in _CODECS else path


def suffix_of(path: PurePath) -> str:
    return inner_name(path).suffix.lower()


def unpacked(path: PurePath, content: bytes) -> bytes:
    if path.suffix.lower() not in _CODECS:
        return content
    kind, decompress = _CODECS[path.suffix.lower()]
    with _unpacking(kind):
        size = 0
        for block in iter(partial(decompress(io.BytesIO(content)).read, 1 << 24), b""):  # which keeps nothing
            _check_size(size := size + len(block))
        return bytes(decompress(io.BytesIO(content)).read())


def folder_files(root: Path) -> Files:
    def walk(folder: Path) -> Iterator[Path]:
        for path in sorted(folder.iterdir()):
            # A run folder is left out, or a run would read its own output.
            if not (_is_hidden(PurePath(path.name)) or (path / "leakgauge.json").is_file()):
                yield from walk(path) if path.is_dir() else [path]

    return {path.relative_to(root): path.read_bytes for path in walk(root)}


def archive_files(suffix: str, content: bytes) -> Files:
    """Nothing is written to the disk, so no name in an archive can reach outside it."""
    with _unpacking(suffix[1:]):
        if suffix == ".zip":
            with zipfile.ZipFile(io.BytesIO(content)) as archive:
                _check_size(sum(entry.file_size for entry in archive.infolist()))
                files = {e.filename: archive.read(e) for e in archive.infolist() if not e.is_dir()}
        else:
            with tarfile.open(fileobj=io.BytesIO(content), mode="r:") as tar:
                _check_size(sum(entry.size for entry in tar))
                files = {e.name: file.read() for e in tar if e.isfile() and (file := tar.extractfile(e))}
    shown = {path: files[name] for name in sorted(files) if not _is_hidden(path := PurePath(name))}
    wrapped = len({path.parts[0] for path in shown}) == 1 and all(path.parent.name for path in shown)
    return {PurePath(*path.parts[wrapped:]): partial(bytes, own) for path, own in shown.items()}


def _is_hidden(path: PurePath) -> bool:
    return any(part.startswith(".") or part in ("__MACOSX", "_SUCCESS") for part in path.parts)


def _check_size(size: int) -> None:
    if size > MAX_UNPACKED:
        raise LeakgaugeError(f"it unpacks to more than the limit of {MAX_UNPACKED >> 30} GiB")


@contextmanager
def _unpacking(kind: str) -> Iterator[None]:
    damage = OSError, EOFError, zlib.error, lzma.LZMAError, zipfile.BadZipFile, tarfile.TarError
    try:
        yield
    except (*damage, RuntimeError) as error:  # the last is for a zip file with a password
        raise LeakgaugeError(f"not a whole {kind} file that can be opened: {first_line(error)}") from error
