"""Dividing epsilon among the count, the gauges and the models, and adding it up again."""

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Literal

from scipy import special

from leakgauge.privacy import accounting
from leakgauge.privacy.guarantee import Guarantee, Rung, composed_delta, proved_advantage, round_up
from leakgauge.privacy.plan import MAX_NOISE, MIN_NOISE, CountPlan, Event, GaugePlan, LabelPlan, Plan, Spend

LADDER_RATIOS = (1, 1 / 4, 1 / 16)
KEY_DELTA = 0.05  # of delta, for each threshold


@dataclass(frozen=True)
class Budget:
    epsilon: float
    delta: float
    count: CountPlan | None
    # Readings whose noise is set already. They compose with the models and the gauges.
    labels: LabelPlan | None = None
    statistics: tuple[Spend, ...] = ()

    @property
    def beside(self) -> tuple[Spend, ...]:
        return (self.labels.spend, *self.statistics) if self.labels else self.statistics

    @property
    def rest(self) -> tuple[float, float]:
        """What the count, and the thresholds' delta, leave for the parts that compose."""
        counted = (self.count.epsilon, self.count.delta) if self.count else (0, 0)
        return self.epsilon - counted[0], composed_delta(self.beside, self.delta - counted[1])

    def events(self, plans: Sequence[Plan], gauges: GaugePlan | None) -> list[Event]:
        return [*(part.spend.event for part in (*plans, gauges) if part), *(s.event for s in self.beside)]

    def with_statistics(
        self, squared_signals: Mapping[str, float], readings: Mapping[str, int], selecting: Collection[str]
    ) -> "Budget":
        """A statistic is read once unless `readings` names it. One that selects keys has a threshold."""
        spends = {}
        for name, squared_signal in squared_signals.items():
            count = readings.get(name, 1)
            noise = min(max(math.sqrt(count / squared_signal), MIN_NOISE), MAX_NOISE)
            threshold = (
                key_threshold(noise, count, self.delta * KEY_DELTA * 0.99) if name in selecting else None
            )
            spends[name] = Spend(name, Event(1.0, noise, count), None, threshold)
        if not (votes := spends.pop("labels", None)):
            return replace(self, statistics=tuple(spends.values()))
        alone = accounting.gaussian_epsilon(votes.event, self.delta)
        labels = LabelPlan(alone, self.delta, votes.event.noise_multiplier, votes.threshold, composed=True)
        return replace(self, labels=labels, statistics=tuple(spends.values()))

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
            total = accounting.epsilon(self.events(plans, gauges), delta)
            attempts += 1
            if total <= target and (total >= 0.995 * target or attempts >= 4):
                return plans
            top = min(target, top * 0.998 * target / total)

    def charge(
        self, plans: Sequence[Plan], gauges: GaugePlan | None, unit: Literal["record", "user"]
    ) -> Guarantee:
        delta = self.rest[1]
        total = accounting.epsilon(self.events(plans, gauges), delta) + (
            self.count.epsilon if self.count else 0
        )
        bounds = [accounting.proved_bounds([plan.event], delta) for plan in plans]
        rungs = tuple(
            Rung(p, replace(b, epsilon=round_up(b.epsilon))) for p, b in zip(plans, bounds, strict=True)
        )
        guarantee = Guarantee(
            total, self.delta, rungs, gauges, self.count, unit, labels=self.labels, with_copies=True
        )
        spends = (*guarantee.spends, *self.statistics)
        guarantee = replace(guarantee, spends=spends, advantage=proved_advantage(spends))
        return guarantee if self.count else replace(guarantee, adjacency="zero out one unit")


def open_budget(
    epsilon: float, delta: float, public_count: bool, users: bool, lengths: bool = False
) -> Budget:
    if public_count:
        return Budget(epsilon, delta, None)
    readings = 1 + users + lengths
    share, delta_share = min(0.15 * readings, epsilon / 20), delta / 100
    noise = accounting.gaussian_noise(share, delta_share) * math.sqrt(readings)
    return Budget(epsilon, delta, CountPlan(share, delta_share, noise, readings, lengths))


def key_threshold(noise: float, keys: int, delta: float) -> float:
    """`delta` is the chance that any of the keys which one unit alone has passes it."""
    return 1 - noise * float(special.ndtri(delta / keys))
