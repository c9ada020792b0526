"""The ledger's file, in the user's state directory."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from leakgauge import storage

FORMAT_VERSION = 2
Part = Literal["count", "models"]


@dataclass(frozen=True)
class Entry:
    ticket: str  # the charge's id, which the run folder keeps too, so that a repeat is not charged again
    part: Part
    epsilon: float
    delta: float
    unit: str
    dataset: tuple[str, ...]  # keyed digests and names
    folder: str
    time: str
    used: dict[str, str]  # the serial of each noised result that was drawn on this charge
    renyi: tuple[float, float] | None = None  # the order of the data set's filter, and the divergence at it


@dataclass(frozen=True)
class Limit:
    """A stored budget. A later one changes the epsilon, but never the filter's order and delta."""

    epsilon: float
    delta: float
    order: float
    unit: str
    dataset: tuple[str, ...]
    time: str


@dataclass(frozen=True)
class _File:
    format_version: int
    entries: tuple[Entry, ...]
    key_check: str | None = None  # a digest of the key
    budgets: tuple[Limit, ...] = ()


def home() -> Path:
    state = Path(os.environ.get("XDG_STATE_HOME", ""))  # the standard says to ignore a relative path
    return (state if state.is_absolute() else Path.home() / ".local" / "state") / "leakgauge"


def entries() -> list[Entry]:
    return list(read_file().entries) if (home() / "ledger.json").exists() else []


def budgets() -> tuple[Limit, ...]:
    return read_file().budgets if (home() / "ledger.json").exists() else ()


def read_file() -> _File:
    return storage.read_versioned(home() / "ledger.json", _File, FORMAT_VERSION)


def write(stored: list[Entry], limits: tuple[Limit, ...] = ()) -> None:
    storage.write_json(
        home() / "ledger.json",
        _File(FORMAT_VERSION, tuple(stored), storage.digest_file(home() / "key"), limits or budgets()),
    )
