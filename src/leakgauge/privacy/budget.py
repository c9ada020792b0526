"""Dividing epsilon among the count, the gauges and the models, and adding it up again."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Literal

from scipy import special

from leakgauge.privacy import accounting
from leakgauge.privacy.guarantee import Guarantee, Rung, proved_advantage, round_up
from leakgauge.privacy.plan import MAX_NOISE, CountPlan, Event, GaugePlan, LabelPlan, Plan

LADDER_RATIOS = (1, 1 / 4, 1 / 16)


@dataclass(frozen=True)
class Budget:
    epsilon: float
    delta: float
    count: CountPlan | None
    labels: LabelPlan | None = None

    @property
    def fixed(self) -> list[CountPlan | LabelPlan]:
        return [part for part in (self.count, self.labels) if part]

    @property
    def rest(self) -> tuple[float, float]:
        """What the counts leave for the models and the gauges."""
        return self.epsilon - sum(p.epsilon for p in self.fixed), self.delta - sum(
            p.delta for p in self.fixed
        )

    def gauge_noise(self, rungs: int, share: float) -> float:
        """The noise at which all gauges together have this share of the budget's signal-to-noise ratio."""
        return accounting.gaussian_noise(*self.rest) * math.sqrt(2 * rungs) / share

    def calibrate(self, epsilon: float, sampling_rate: float, steps: int, group_size: int) -> float:
        return accounting.calibrate(epsilon, self.rest[1], sampling_rate, steps, group_size)

    def fit(
        self, ratios: Sequence[float], plan: Callable[[float], Plan], gauges: GaugePlan | None
    ) -> list[Plan]:
        """Rungs whose epsilons keep these ratios and, with the gauges, fit. `plan` takes their noise."""
        target, delta = self.rest
        top, attempts, event = target, 0, plan(MAX_NOISE).event
        while True:
            plans = [
                plan(self.calibrate(top * r, event.sampling_rate, event.steps, event.group_size))
                for r in ratios
            ]
            total = accounting.epsilon(_events(plans, gauges), delta)
            attempts += 1
            if total <= target and (total >= 0.995 * target or attempts >= 4):
                return plans
            top = min(target, top * 0.998 * target / total)

    def charge(self, plans: Sequence[Plan], gauges: GaugePlan | None) -> Guarantee:
        delta = self.rest[1]
        total = accounting.epsilon(_events(plans, gauges), delta)
        bounds = [accounting.proved_bounds([plan.event], delta) for plan in plans]
        rungs = tuple(
            Rung(p, replace(b, epsilon=round_up(b.epsilon))) for p, b in zip(plans, bounds, strict=True)
        )
        total += sum(part.epsilon for part in self.fixed)
        unit: Literal["record", "user"] = "user" if plans[0].method else "record"
        guarantee = Guarantee(
            total, self.delta, rungs, gauges, self.count, unit, labels=self.labels, with_copies=True
        )
        guarantee = replace(guarantee, advantage=proved_advantage(guarantee.spends))
        return guarantee if self.count else replace(guarantee, adjacency="zero out one unit")


def open_budget(epsilon: float, delta: float, public_count: bool, users: bool) -> Budget:
    if public_count:
        return Budget(epsilon, delta, None)
    readings = 2 if users else 1
    share, delta_share = min(0.15 * readings, epsilon / 20), delta / 100
    noise = accounting.gaussian_noise(share, delta_share) * math.sqrt(readings)
    return Budget(epsilon, delta, CountPlan(share, delta_share, noise, readings))


def label_plan(epsilon: float, delta: float, declared: bool) -> LabelPlan:
    """Half of its delta is the chance that a label which one unit alone has passes the threshold."""
    share, half = min(0.5, epsilon / 10), delta / 20
    noise = accounting.gaussian_noise(share, half)
    return LabelPlan(share, 2 * half, noise, None if declared else 1 - noise * float(special.ndtri(half)))


def _events(plans: Sequence[Plan], gauges: GaugePlan | None) -> list[Event]:
    return [part.spend.event for part in (*plans, gauges) if part]
