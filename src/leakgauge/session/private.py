"""The one door to the private records."""

import secrets
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, Literal

from safetensors.numpy import load_file, save_file

from leakgauge import storage
from leakgauge.errors import LeakgaugeError
from leakgauge.privacy import queries
from leakgauge.privacy.census import Census, exact_census
from leakgauge.privacy.noised import Declared, Noised, Public, Receipt
from leakgauge.privacy.plan import Event
from leakgauge.session.folder import Key, RunFolder, checked, seal_digest
from leakgauge.session.ledger import Ledger
from leakgauge.session.records import Records

ChargeName = Literal["census", "models"]
_OLD_FOLDER = (
    "leakgauge 0.4.0 used it with other records, options or weights, or for synthetic text, which is now "
    "made in another way (`report` and `verify` still open what it made)"
)


@dataclass(frozen=True)
class Charge[P]:
    """A plan and its price. `inputs` names what would make it a new one, in words for the user."""

    name: ChargeName
    inputs: Key
    plan: P
    cost: tuple[float, float]
    room: tuple[float, float] = (0, 0)  # all that the command has yet to spend, which the budget must allow
    events: Callable[[P], Sequence[Event]] | None = None  # of the plan, for the ledger's filter


@dataclass(frozen=True)
class Query[P, T]:
    """`draw` runs the plan that was paid for, and stores only noised values in the given folder."""

    name: str
    charge: Charge[P]
    draw: Callable[[Records, P, Path], object]
    read: Callable[[Path], T]
    key: Key = field(default_factory=dict)  # earlier answers that it depends on


@dataclass(frozen=True)
class Payment:
    id: str
    name: ChargeName
    inputs: dict[str, Any]
    cost: tuple[float, float]
    time: str


class PrivateSession:
    """`inputs` names the records and their encoding. Stored answers are reused for the same ones alone."""

    def __init__(
        self, folder: RunFolder, records: Records, inputs: Key, ledger: Ledger, spend_again: bool
    ) -> None:
        self.folder, self.ledger = folder, ledger
        self._records, self._inputs, self._spend_again = records, inputs, spend_again
        self._split: str | None = None
        self._exposed = False

    def spend[P, T](self, query: Query[P, T]) -> Noised[T]:
        """Charges, runs and stores the query, or returns its stored answer."""
        plan, charge_id = self.pay(query.charge).value, self.payment(query.charge).id

        def build(stage: Path) -> None:
            with self.ledger.lock():
                if self.ledger.is_used_up(charge_id, query.name):
                    self._ask(f"its result '{query.name}' was drawn before, and is not in this folder")
                    self.ledger.charge_again(charge_id)
            query.draw(self._records, plan, stage)
            (stage / "serial").write_text(secrets.token_hex(32))

        stage = self.folder.stage(*self.address(query), build)
        self.ledger.record(charge_id, query.name, (stage / "serial").read_text())
        return Noised(query.read(stage), Receipt(charge_id))

    def pay[P](self, charge: Charge[P]) -> Declared[P]:
        """The plan as it was first paid for, since a later default or rounding must not make it a new one."""
        if self._exposed:
            raise RuntimeError("exact figures were read, so nothing more may be spent or decided")
        with self.ledger.lock():
            if not self.has_paid(charge):
                events = charge.events(charge.plan) if charge.events and charge.cost >= charge.room else None
                self.ledger.check(*max(charge.cost, charge.room), events)
                self._ask(self._why_new(charge))
            payment = self.payment(charge)
            part: Literal["count", "models"] = "models" if charge.name == "models" else "count"
            plan = storage.read_json(self._payment_stage(charge) / "plan.json", type(charge.plan))
            events = charge.events(plan) if charge.events else None
            self.ledger.charge(payment.id, part, payment.cost, self.folder.root, charge.room, events)
        return Declared(plan)

    def hold_out(self, share: float, audit_rate: float, audit_cap: int) -> None:
        """Splits the units by secret coins. Later queries see the two sides."""

        def build(stage: Path) -> None:
            split = queries.draw_split(len(self._records.units), share, audit_rate)
            if min(split.held_out.sum(), split.audited.sum()) < 2:
                raise LeakgaugeError(
                    "there is too little data to set some aside for the tests and train on the rest"
                )
            save_file(vars(split), stage / "split.safetensors")

        stage = self.folder.stage("split", self.split_key(share, audit_rate), build)
        split, self._split = queries.Split(**load_file(stage / "split.safetensors")), seal_digest(stage)
        self._records = replace(self._records, split=split, audit_cap=audit_cap)

    def number_labels(self, labels: Public[Sequence[str]]) -> None:
        """Later queries see a classifier's records with these labels' numbers."""
        self._records = self._records.numbered(labels.value)

    def public_census(self) -> Declared[Census]:
        """For counts that the operator has declared public."""
        return Declared(exact_census(self._records.sizes))

    def confidential(self) -> Records:
        """The other door, for the confidential report. It closes the first."""
        self._exposed = True
        return self._records

    # Where things are stored. A folder of an earlier format is migrated through these.

    def split_key(self, share: float, audit_rate: float) -> Key:
        return {**self._inputs, "holdout": share, "audit rate": audit_rate}

    def address(self, query: Query[Any, Any]) -> tuple[str, Key]:
        split = self._split if query.charge.name == "models" else None
        key = {**query.key, "charge": self.payment(query.charge).id, "name": query.name, "split": split}
        return query.name.split()[0], key

    def has_paid(self, charge: Charge[Any]) -> bool:
        return self._payment_stage(charge).exists()

    def payment(self, charge: Charge[Any], charge_id: str | None = None) -> Payment:
        def build(stage: Path) -> None:
            now, own = datetime.now(UTC).isoformat(), charge_id or secrets.token_hex()
            storage.write_json(stage / "payment.json", Payment(own, charge.name, inputs, charge.cost, now))
            storage.write_json(stage / "plan.json", charge.plan)

        inputs = {**self._inputs, **charge.inputs}
        return _read(self.folder.stage(f"payment-{charge.name}", inputs, build))

    def _payment_stage(self, charge: Charge[Any]) -> Path:
        return self.folder.path(f"payment-{charge.name}", {**self._inputs, **charge.inputs})

    def _why_new(self, charge: Charge[Any]) -> str | None:
        """None in a folder that has spent nothing, but for this command's earlier parts."""
        earlier = payments(self.folder)
        if not (
            alike := [p for p in earlier if p.name == charge.name]
            or [p for p in earlier if p.name == "models"]
        ):
            # Format 1 kept tickets in place of payments.
            names = "ticket", charge.name.removesuffix("s")
            used = any(any(self.folder.private.glob(f"stages/{name}*")) for name in names)
            return _OLD_FOLDER if used else None
        last, inputs = max(alike, key=lambda payment: payment.time), {**self._inputs, **charge.inputs}
        changed = [
            name for name in inputs if storage.digest(inputs[name]) != storage.digest(last.inputs.get(name))
        ]
        return f"these have changed since its last run: {', '.join(changed) or 'the command or its version'}"

    def _ask(self, reason: str | None) -> None:
        if reason and not self._spend_again:
            raise LeakgaugeError(
                f"this command would spend more privacy in {self.folder.root.name!r}, because {reason}. "
                "Nothing was spent. Undo that to reuse what is paid for, or add --spend-again to pay again"
            )


def payments(folder: RunFolder) -> list[Payment]:
    return [_read(checked(stage)) for stage in folder.private.glob("stages/payment-*")]


def _read(stage: Path) -> Payment:
    return storage.read_json(stage / "payment.json", Payment)
