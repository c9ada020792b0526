"""Charges on a data set, from whichever folder. Each is checked against the total, under one lock."""

import hmac
import secrets
from collections.abc import Sequence
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from pathlib import Path

from filelock import BaseFileLock, FileLock

from leakgauge import storage
from leakgauge.errors import LeakgaugeError
from leakgauge.privacy import renyi
from leakgauge.privacy.plan import Event
from leakgauge.session.ledger_file import Entry, Limit, Part, budgets, entries, home, read_file, write
from leakgauge.session.totals import Spent, joined, refusal, refusal_at, total_of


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
            home().mkdir(mode=0o700, parents=True, exist_ok=True)
        except OSError as error:
            raise LeakgaugeError(f"cannot keep the ledger ({error}); set XDG_STATE_HOME") from error
        return FileLock(home() / "lock", is_singleton=True)

    def spent(self) -> Spent:
        stored = entries()
        return total_of(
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
            write(stored)

    def is_used_up(self, charge_id: str, result: str) -> bool:
        """A charge pays for one draw of each result. A copied or pruned folder that redraws pays again."""
        return all(result in entry.used for entry in entries() if entry.ticket == charge_id)

    def charge_again(self, charge_id: str) -> None:
        with self.lock():
            stored = entries()
            if not (first := next((entry for entry in stored if entry.ticket == charge_id), None)):
                raise LeakgaugeError(f"{home()} lost this run's charge; run the command again")
            if problem := refusal_at(
                self.spent(), first.epsilon, first.delta, first.renyi and first.renyi[1]
            ):
                raise LeakgaugeError(problem)
            write([*stored, replace(first, time=_now(), used={})])

    def record(self, charge_id: str, result: str, serial: str) -> None:
        """`serial` tells one draw of a result from another, even if they come out the same."""
        with self.lock():
            if serial in draws(charge_id, result):
                return
            if self.is_used_up(charge_id, result):  # a copy of the folder drew it at the same time
                self.charge_again(charge_id)
            stored = entries()
            next(e for e in stored if e.ticket == charge_id and result not in e.used).used[result] = serial
            write(stored)

    def other_budget(self) -> str | None:
        """A run for another unit would void a stored budget, so it is refused for this reason."""
        keys = joined(entries(), self._keys()) if budgets() else set()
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
            if each.unit == self.unit and joined(entries(), keys) & set(each.dataset)
        ]
        if self.budget and not (known and known[-1].epsilon == self.budget):
            order = renyi.order_for(self.budget, delta)
            write(
                entries(),
                (*budgets(), Limit(self.budget, delta, order, self.unit, tuple(sorted(keys)), _now())),
            )

    def _keys(self) -> set[str]:
        """The key lies beside the ledger, so that the ledger alone cannot confirm a guess at the data."""
        path = home() / "key"
        if not (path.exists() and path.stat().st_size):
            if (home() / "ledger.json").exists():
                raise LeakgaugeError(f"{path} is missing, and the ledger needs it to know its data sets")
            storage.write_text(path, secrets.token_hex(32))
        elif (home() / "ledger.json").exists() and read_file().key_check not in (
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


def draws(charge_id: str, result: str) -> set[str]:
    return {entry.used[result] for entry in entries() if entry.ticket == charge_id and result in entry.used}


def _now() -> str:
    return datetime.now(UTC).isoformat(timespec="seconds")
