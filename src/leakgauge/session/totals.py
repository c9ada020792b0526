"""A data set's total. Epsilons and deltas add; under a stored budget, a Rényi filter may total less."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from leakgauge.privacy import renyi
from leakgauge.privacy.plan import Event
from leakgauge.session.ledger_file import Entry, budgets, entries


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


def refusal(spent: Spent, epsilon: float, delta: float, events: Sequence[Event] | None = None) -> str | None:
    """Why this much more is not allowed, if it is not."""
    if not (own := spent.filter):
        return refusal_at(spent, epsilon, delta, None)
    cost = (
        renyi.divergence(events, own.order)
        if events
        else renyi.gaussian_divergence(epsilon, delta, own.order)
    )
    return refusal_at(spent, epsilon, delta, cost)


def refusal_at(spent: Spent, epsilon: float, delta: float, divergence: float | None) -> str | None:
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


def spent_now(charge_id: str, earlier: Spent) -> Spent:
    """The present total of a finished run's data set, if this ledger knows the run."""
    stored = entries()
    keys = {key for entry in stored if entry.ticket == charge_id for key in entry.dataset}
    return total_of(stored, keys, replace(earlier, budget=None)) if keys else earlier


def data_sets() -> Iterator[tuple[list[Entry], Spent]]:
    """Each one's entries and total, for each unit that was protected."""
    left = stored = entries()
    while left:
        keys, unit = joined(stored, set(left[0].dataset)), left[0].unit
        own = [
            entry for entry in left if entry.unit == unit and (entry is left[0] or keys & set(entry.dataset))
        ]
        yield own, total_of(stored, keys, Spent(0, 0, 0, 0, unit, None))
        left = [entry for entry in left if entry not in own]


def joined(stored: list[Entry], keys: set[str]) -> set[str]:
    """A name joins the versions of a file, and a digest joins the names that one file was given."""
    while (joined := keys.union(*(e.dataset for e in stored if keys.intersection(e.dataset)))) != keys:
        keys = joined
    return keys


def total_of(stored: list[Entry], keys: set[str], view: Spent) -> Spent:
    keys = joined(stored, keys)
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
