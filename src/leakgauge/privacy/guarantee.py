"""A guarantee is a list of spends. Any such list can be priced, whatever mechanisms it came from."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from decimal import ROUND_CEILING, Context, Decimal
from functools import cache
from typing import Literal

from scipy import special

from leakgauge.privacy import accounting
from leakgauge.privacy.accounting import ProvedBounds
from leakgauge.privacy.plan import CountPlan, Event, GaugePlan, LabelPlan, Plan, Spend


@dataclass(frozen=True)
class Rung:
    plan: Plan
    proved: ProvedBounds  # for this model alone


@dataclass(frozen=True)
class Guarantee:
    """The price of a whole run: all that is planned, reached or not."""

    epsilon: float
    delta: float
    rungs: tuple[Rung, ...]
    gauges: GaugePlan | None
    count: CountPlan | None  # None if the operator declared the count public
    unit: Literal["record", "user"] = "record"
    # With public counts a unit's text can be taken away, but not its place in them. It then adds nothing to
    # any sum, just as if it were removed, so the price is the same.
    adjacency: Literal["add or remove one unit", "zero out one unit"] = "add or remove one unit"
    labels: LabelPlan | None = None
    spends: tuple[Spend, ...] = ()  # what is priced; the four parts above give details of some
    advantage: float | None = None  # proved for the whole release; format 1 judged each model's alone
    with_copies: bool = False  # a record's exact copies belong to its unit

    def __post_init__(self) -> None:
        if not self.spends:  # format 1 stored only the parts
            object.__setattr__(self, "spends", self.detailed)

    @property
    def detailed(self) -> tuple[Spend, ...]:
        parts = (self.count, self.labels, *(rung.plan for rung in self.rungs), self.gauges)
        return tuple(part.spend for part in parts if part)

    @property
    def statistics(self) -> tuple[Spend, ...]:
        """The spends that have no details beside their entry."""
        return tuple(spend for spend in self.spends if spend not in self.detailed)


def price(spends: Sequence[Spend], delta: float) -> float:
    """The total epsilon, from the noise and the sampling alone."""
    added = sum(
        accounting.gaussian_epsilon(spend.event, spend.own_delta - lone_key(spend))
        for spend in spends
        if spend.own_delta is not None
    )
    composed = [spend.event for spend in spends if spend.own_delta is None]
    return added + (accounting.epsilon(composed, composed_delta(spends, delta)) if composed else 0)


def epsilon_after(rung: Rung, steps: int) -> float:
    """Of one model alone, at the end of the sixteenth of its training that holds this step."""
    part = math.ceil(rung.plan.steps / 16)
    return _epsilon(
        replace(rung.plan.event, steps=min(part * math.ceil(max(steps, 1) / part), rung.plan.steps)),
        rung.proved.delta,
    )


@cache
def _epsilon(event: Event, delta: float) -> float:
    return round_up(accounting.epsilon([event], delta))


def proved_advantage(spends: Sequence[Spend]) -> float:
    """Of any attack on all their answers. The count chooses the others' noise, so it stands apart."""
    parts = ([spend.event for spend in spends if (spend.name == "count") == first] for first in (True, False))
    unseen = math.prod(1 - accounting.advantage(events) for events in parts if events)
    return min(1 - unseen + sum(map(lone_key, spends)), 1.0)


def composed_delta(spends: Sequence[Spend], delta: float) -> float:
    """What is left for the spends that compose."""
    return delta - math.fsum(lone_key(s) if s.own_delta is None else s.own_delta for s in spends)


def lone_key(spend: Spend) -> float:
    """The chance that a key which one unit alone has passes the threshold."""
    if spend.threshold is None:
        return 0
    return spend.event.steps * float(special.ndtr((1 - spend.threshold) / spend.event.noise_multiplier))


def round_up(bound: float) -> float:
    """To three digits. An upper bound stays one only if it is rounded up."""
    return float(Context(prec=3, rounding=ROUND_CEILING).plus(Decimal(repr(float(bound)))))
