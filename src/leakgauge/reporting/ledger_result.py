"""The result of `ledger`."""

from collections.abc import Sequence
from dataclasses import dataclass

from leakgauge.reporting.results import Result, table
from leakgauge.reporting.wording import bound, ledger_line
from leakgauge.session.ledger_file import Entry
from leakgauge.session.totals import Spent


@dataclass(frozen=True)
class LedgerRun:
    time: str
    folder: str
    epsilon: float
    delta: float


@dataclass(frozen=True)
class DataSet:
    names: tuple[str, ...]  # that --dataset gave it
    total: Spent
    remaining: float | None  # of its budget
    runs: tuple[LedgerRun, ...]


def data_set(entries: Sequence[Entry], total: Spent) -> DataSet:
    """A run's count and the rest of it are two entries."""
    runs, counted = [], dict[str, Entry]()
    for entry in entries:
        count = counted.pop(entry.folder, None)
        if entry.part == "count":
            counted[entry.folder] = entry
        parts = [each for each in (count, entry if entry.part == "models" else None) if each]
        runs += [_run(parts)] if parts else []
    runs += [_run([entry]) for entry in counted.values()]
    names = {
        key.removeprefix("name:") for entry in entries for key in entry.dataset if key.startswith("name:")
    }
    remaining = max(total.budget - total.epsilon, 0) if total.budget else None
    return DataSet(tuple(sorted(names)), total, remaining, tuple(sorted(runs, key=lambda run: run.time)))


def _run(parts: Sequence[Entry]) -> LedgerRun:
    return LedgerRun(
        parts[0].time, parts[0].folder, sum(p.epsilon for p in parts), sum(p.delta for p in parts)
    )


@dataclass(frozen=True, repr=False)
class LedgerResult(Result):
    data_sets: tuple[DataSet, ...]

    def lines(self) -> list[str]:
        lines = []
        for number, each in enumerate(self.data_sets, 1):
            rows = [(run.time, bound(run.epsilon), f"{run.delta:g}", run.folder) for run in each.runs]
            lines += [
                f"Data set {number}: {', '.join(each.names) or 'no name (--dataset gives one)'}",
                table(rows, ("When", "Epsilon", "Delta", "Run folder")),
                ledger_line(each.total),
                "No budget is stored; a run's --budget stores one."
                if each.remaining is None
                else f"Epsilon {each.remaining:.3g} of the budget remains.",
                "",
            ]
        return lines[:-1] or ["The ledger is empty: this account has made no private run."]
