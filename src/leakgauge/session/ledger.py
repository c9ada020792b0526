"""What all runs on a data set have spent, in whichever folder. It lives in the user's state directory.

Epsilons and deltas add. Once a budget is stored, later runs may total less by a Rényi filter.
"""

import hmac
import math
import os
import secrets
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from pathlib import Path
from typing import Literal

from filelock import BaseFileLock, FileLock

from leakgauge import storage
from leakgauge.errors import LeakgaugeError
from leakgauge.privacy import renyi
from leakgauge.privacy.plan import Event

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


@dataclass(frozen=True)
class Filter:
    order: float
    delta: float
    divergence: float  # of the charges that it covers
    outside: float  # the epsilon of the others
    added: float  # the sum of all epsilons


@dataclass(frozen=True)
class Spent:
    """A data set's running total for one unit of privacy."""

    epsilon: float
    delta: float
    runs: int
    other_runs: int  # they protected another unit, so they promise nothing for this one
    unit: str
    budget: float | None
    units: int = 1  # in the data set
    filter: Filter | None = None

    def after(self, epsilon: float, divergence: float | None = None) -> float:
        """The total with a further charge."""
        if not (own := self.filter):
            return self.epsilon + epsilon
        outside, inside = (own.outside + epsilon, 0.0) if divergence is None else (own.outside, divergence)
        return min(
            own.added + epsilon, outside + renyi.epsilon_of(own.divergence + inside, own.order, own.delta)
        )

    def voids(self, delta: float) -> bool:
        """At such a delta, publishing one unit outright would keep the guarantee."""
        return delta * self.units >= 1


@dataclass(frozen=True)
class Ledger:
    """One data set's view of the ledger."""

    digest: str  # of the records, without a key; it is never stored
    name: str | None
    unit: str
    budget: float | None
    units: int = 1
    sketch: tuple[str, ...] = ()  # digests of a few records, chosen so that an edited file keeps most of them
    earlier: frozenset[str] = frozenset()  # the ids of the run folder's charges, whatever its records were

    def lock(self) -> BaseFileLock:
        """Reentrant. While it is held, no other run can charge."""
        try:
            _home().mkdir(mode=0o700, parents=True, exist_ok=True)
        except OSError as error:
            raise LeakgaugeError(f"cannot keep the ledger ({error}); set XDG_STATE_HOME") from error
        return FileLock(_home() / "lock", is_singleton=True)

    def spent(self) -> Spent:
        stored = entries()
        return _total(
            stored,
            self._keys() if stored or budgets() else set(),
            Spent(0, 0, 0, 0, self.unit, self.budget, self.units),
        )

    def check(self, epsilon: float, delta: float, events: Sequence[Event] | None = None) -> None:
        """Without `events`, for a run that has no plan yet."""
        if problem := self.other_budget() or refusal(self.spent(), epsilon, delta, events):
            raise LeakgaugeError(problem)

    def charge(
        self,
        charge_id: str,
        part: Part,
        cost: tuple[float, float],
        folder: Path,
        room: tuple[float, float] = (0, 0),
        events: Sequence[Event] | None = None,
    ) -> None:
        """Once for an id, and only if the budget has space for its cost or `room`, if that is more."""
        with self.lock():
            stored, keys = entries(), self._keys()
            if new := all(entry.ticket != charge_id for entry in stored):
                self.check(*max(cost, room), events if cost >= room else None)
            self._store_budget(keys, max(cost, room)[1])
            if new:
                own = self.spent().filter
                divergence = renyi.divergence(events, own.order) if own and events else None
                covered = (own.order, divergence) if own and divergence is not None else None
                stored.append(Entry(charge_id, part, *cost, self.unit, (), str(folder), _now(), {}, covered))
            for index, entry in enumerate(stored):
                if entry.ticket == charge_id:  # a repeat may bring a name, which covers the earlier charge
                    stored[index] = replace(entry, dataset=tuple(sorted(keys.union(entry.dataset))))
            _write(stored)

    def is_used_up(self, charge_id: str, result: str) -> bool:
        """A charge pays for one draw of each result. A copied or pruned folder that redraws pays again."""
        return all(result in entry.used for entry in entries() if entry.ticket == charge_id)

    def charge_again(self, charge_id: str) -> None:
        with self.lock():
            stored = entries()
            if not (first := next((entry for entry in stored if entry.ticket == charge_id), None)):
                raise LeakgaugeError(f"{_home()} lost this run's charge; run the command again")
            if problem := _refusal(self.spent(), first.epsilon, first.delta, first.renyi and first.renyi[1]):
                raise LeakgaugeError(problem)
            _write([*stored, replace(first, time=_now(), used={})])

    def record(self, charge_id: str, result: str, serial: str) -> None:
        """`serial` tells one draw of a result from another, even if they come out the same."""
        with self.lock():
            if serial in draws(charge_id, result):
                return
            if self.is_used_up(charge_id, result):  # a copy of the folder drew it at the same time
                self.charge_again(charge_id)
            stored = entries()
            next(e for e in stored if e.ticket == charge_id and result not in e.used).used[result] = serial
            _write(stored)

    def other_budget(self) -> str | None:
        """A run for another unit would void a stored budget, so it is refused for this reason."""
        keys = _joined(entries(), self._keys()) if budgets() else set()
        for other in (each for each in budgets() if each.unit != self.unit and keys & set(each.dataset)):
            return (
                f"this data set has a stored budget for one {other.unit}, which a run for one {self.unit} "
                "would void; protect the same unit as before"
            )
        return None

    def _store_budget(self, keys: set[str], delta: float) -> None:
        known = [
            each
            for each in budgets()
            if each.unit == self.unit and _joined(entries(), keys) & set(each.dataset)
        ]
        if self.budget and not (known and known[-1].epsilon == self.budget):
            order = renyi.order_for(self.budget, delta)
            _write(
                entries(),
                (*budgets(), Limit(self.budget, delta, order, self.unit, tuple(sorted(keys)), _now())),
            )

    def _keys(self) -> set[str]:
        """The key lies beside the ledger, so that the ledger alone cannot confirm a guess at the data."""
        path = _home() / "key"
        if not (path.exists() and path.stat().st_size):
            if (_home() / "ledger.json").exists():
                raise LeakgaugeError(f"{path} is missing, and the ledger needs it to know its data sets")
            storage.write_text(path, secrets.token_hex(32))
        elif (_home() / "ledger.json").exists() and _file().key_check not in (
            None,
            storage.digest_file(path),
        ):
            raise LeakgaugeError(f"{path} is not the key that the ledger was written with; put that one back")
        digests = {self.digest: "digest"} | dict.fromkeys(self.sketch, "record")
        keys = {
            f"{kind}:{hmac.new(path.read_bytes(), own.encode(), 'sha256').hexdigest()}"
            for own, kind in digests.items()
        }
        keys |= {key for entry in entries() if entry.ticket in self.earlier for key in entry.dataset}
        return keys | ({f"name:{self.name.strip().casefold()}"} if self.name else set())


def refusal(spent: Spent, epsilon: float, delta: float, events: Sequence[Event] | None = None) -> str | None:
    """Why this much more is not allowed, if it is not."""
    if not (own := spent.filter):
        return _refusal(spent, epsilon, delta, None)
    cost = (
        renyi.divergence(events, own.order)
        if events
        else renyi.gaussian_divergence(epsilon, delta, own.order)
    )
    return _refusal(spent, epsilon, delta, cost)


def _refusal(spent: Spent, epsilon: float, delta: float, divergence: float | None) -> str | None:
    if spent.voids(total := delta + (spent.delta if spent.budget else 0)):
        return (
            f"delta {total:g}{' for all runs on this data set' * (total > delta)} promises nothing to "
            f"{spent.units:,} {spent.unit.split()[0]}s; give a --delta well below {1 / spent.units:.1g}"
        )
    if spent.budget is None:
        return None
    if spent.other_runs:
        return (
            f"--budget cannot be kept: {spent.other_runs} earlier run(s) on this data set protected another "
            f"unit, and promise nothing for one {spent.unit}"
        )
    if spent.after(epsilon, divergence) <= spent.budget * (1 + 1e-12):
        return None
    return (
        f"--budget {spent.budget:g} would be passed: this data set has spent epsilon {spent.epsilon:.4g} in "
        f"{spent.runs} run(s), and this run may spend {epsilon:.4g}; lower --epsilon, "
        "or give a larger --budget"
    )


def draws(charge_id: str, result: str) -> set[str]:
    return {entry.used[result] for entry in entries() if entry.ticket == charge_id and result in entry.used}


def spent_now(charge_id: str, earlier: Spent) -> Spent:
    """The present total of a finished run's data set, if this ledger knows the run."""
    stored = entries()
    keys = {key for entry in stored if entry.ticket == charge_id for key in entry.dataset}
    return _total(stored, keys, replace(earlier, budget=None)) if keys else earlier


def data_sets() -> Iterator[tuple[list[Entry], Spent]]:
    """Each one's entries and total, for each unit that was protected."""
    left = stored = entries()
    while left:
        keys, unit = _joined(stored, set(left[0].dataset)), left[0].unit
        own = [
            entry for entry in left if entry.unit == unit and (entry is left[0] or keys & set(entry.dataset))
        ]
        yield own, _total(stored, keys, Spent(0, 0, 0, 0, unit, None))
        left = [entry for entry in left if entry not in own]


def _joined(stored: list[Entry], keys: set[str]) -> set[str]:
    """A name joins the versions of a file, and a digest joins the names that one file was given."""
    while (joined := keys.union(*(e.dataset for e in stored if keys.intersection(e.dataset)))) != keys:
        keys = joined
    return keys


def _total(stored: list[Entry], keys: set[str], view: Spent) -> Spent:
    keys = _joined(stored, keys)
    related = [entry for entry in stored if keys.intersection(entry.dataset)]
    own = [entry for entry in related if entry.unit == view.unit]
    runs, all_runs = (sum(entry.part == "models" for entry in group) for group in (own, related))
    others = max(all_runs - runs, int(len(own) < len(related)))  # a run may have stopped after its count
    epsilon, delta = math.fsum(each.epsilon for each in own), math.fsum(each.delta for each in own)
    total = replace(view, epsilon=epsilon, delta=delta, runs=runs, other_runs=others)
    if not (limits := [each for each in budgets() if each.unit == view.unit and keys & set(each.dataset)]):
        return total
    order, own_delta = limits[0].order, limits[0].delta
    covered = [(each.epsilon, each.renyi[1]) for each in own if each.renyi and each.renyi[0] == order]
    inside, divergence = (math.fsum(pair[side] for pair in covered) for side in (0, 1))
    total = replace(
        total,
        budget=view.budget or limits[-1].epsilon,
        filter=Filter(order, own_delta, divergence, epsilon - inside, epsilon),
    )
    # Either bound may be the one that holds, so the deltas of both are paid. That covers thresholds too.
    return (
        replace(total, epsilon=least, delta=delta + own_delta)
        if (least := total.after(0)) < epsilon
        else total
    )


def _home() -> Path:
    state = Path(os.environ.get("XDG_STATE_HOME", ""))  # the standard says to ignore a relative path
    return (state if state.is_absolute() else Path.home() / ".local" / "state") / "leakgauge"


def entries() -> list[Entry]:
    return list(_file().entries) if (_home() / "ledger.json").exists() else []


def budgets() -> tuple[Limit, ...]:
    return _file().budgets if (_home() / "ledger.json").exists() else ()


def _file() -> _File:
    return storage.read_versioned(_home() / "ledger.json", _File, FORMAT_VERSION)


def _write(stored: list[Entry], limits: tuple[Limit, ...] = ()) -> None:
    storage.write_json(
        _home() / "ledger.json",
        _File(FORMAT_VERSION, tuple(stored), storage.digest_file(_home() / "key"), limits or budgets()),
    )


def _now() -> str:
    return datetime.now(UTC).isoformat(timespec="seconds")
