"""From the options and the noised count to every setting of a run. It never sees the data."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from leakgauge.auditing import gates
from leakgauge.errors import UsageError
from leakgauge.privacy import accounting
from leakgauge.privacy.budget import LADDER_RATIOS, Budget, Guarantee, open_budget, round_up
from leakgauge.privacy.plan import GaugePlan, Plan
from leakgauge.reporting.results import Design
from leakgauge.settings import Settings
from leakgauge.training import defaults
from leakgauge.training.recipe import Ordinary, Recipe

_LEAST_COUNT = 10  # noise can push a small count below zero
_AUDITED_MEMBERS = 4000  # more would cost scoring time and barely narrow the bounds
_GAUGE_SHARE = 0.15  # adds about 1% to the total, since independent noises add in squares


@dataclass(frozen=True)
class _Schedule:
    records: int
    batch_size: int
    steps: int

    @property
    def sampling_rate(self) -> float:
        return self.batch_size / self.records

    def plans(self, settings: Settings, noises: Sequence[float]) -> list[Plan]:
        clip_norm = settings.clip_norm or defaults.CLIP_NORM
        return [Plan(self.sampling_rate, noise, self.steps, clip_norm, self.batch_size) for noise in noises]


def _schedule(settings: Settings, count: float) -> _Schedule:
    records = max(round(count), _LEAST_COUNT)
    return _Schedule(records, *defaults.schedule(records, settings.batch_size, settings.steps))


def budget_of(settings: Settings) -> Budget:
    epsilon = max(settings.ladder) if settings.ladder else settings.epsilon
    return open_budget(epsilon, settings.delta, settings.public_count)


def design_training(settings: Settings, count: int) -> Guarantee:
    """One model that spends the whole budget."""
    budget, schedule = budget_of(settings), _schedule(settings, count)
    noises = budget.fit([1], schedule.sampling_rate, schedule.steps, None)
    return budget.charge(schedule.plans(settings, noises), None)


def design_run(settings: Settings, count: int) -> Design:
    budget, count = budget_of(settings), max(count, _LEAST_COUNT)
    # The split does not depend on the gates' limits, so that a new limit reuses the trained models.
    holdout = settings.holdout or (0.25 if count < 2500 else min(0.4, 2000 / count))
    audit_rate = min(1.0, _AUDITED_MEMBERS / (count * (1 - holdout)))
    schedule = _schedule(settings, count * (1 - holdout))
    q, steps = schedule.sampling_rate, schedule.steps

    rungs = len(settings.ladder or LADDER_RATIOS)
    floors = [_floor(count, share, budget) for share in ((1 - holdout) * audit_rate, holdout)]
    gauges = GaugePlan(budget.gauge_noise(rungs, _GAUGE_SHARE), rungs, floors[0], floors[1])
    resolution, reason = gates.advantage_resolution(gauges), None
    if settings.ladder:
        noises = [budget.calibrate(epsilon, q, steps) for epsilon in sorted(settings.ladder, reverse=True)]
    elif resolution <= settings.max_advantage:
        noises = budget.fit(LADDER_RATIOS, q, steps, gauges)
    else:
        # One small rung leaves budget over. Few held-out records need some of it to show any gain.
        noise = min(max(floors[1] / 25, budget.gauge_noise(1, 0.5)), budget.gauge_noise(1, _GAUGE_SHARE))
        gauges = replace(gauges, noise_multiplier=noise, rungs=1)
        proved = accounting.calibrate_advantage(settings.max_advantage, q, steps)
        noises = [max(proved, *budget.fit([1], q, steps, gauges))]
        reason = (
            f"About {round(count * holdout):,} held-out records can show no advantage below {resolution:.2f} "
            f"at this budget, and the limit is {settings.max_advantage:g}. So one model is trained, at the "
            "largest epsilon that proves the limit."
        )
    guarantee = budget.charge(schedule.plans(settings, noises), gauges)
    if "epsilon" in settings.model_fields_set and settings.ladder and guarantee.epsilon > settings.epsilon:
        raise UsageError(
            f"this ladder costs epsilon {round_up(guarantee.epsilon):g} in all, "
            f"more than --epsilon {settings.epsilon:g}"
        )
    baseline = None if settings.no_baseline else ordinary_recipe(settings, schedule.records)
    recipes = tuple(recipe_of(settings, rung.plan) for rung in guarantee.rungs)
    margin = gates.gain_margin(gauges)
    return Design(guarantee, gauges, holdout, audit_rate, recipes, baseline, resolution, margin, reason)


def _floor(count: int, share: float, budget: Budget) -> int:
    """A size that the share's coins reach in all but about 1 run in 4,000."""
    count_noise = budget.count.noise_multiplier if budget.count else 0
    deviation = math.sqrt(count * share * (1 - share) + (share * count_noise) ** 2)
    return max(1, math.floor(count * share - 3.5 * deviation))


def recipe_of(settings: Settings, plan: Plan | Ordinary) -> Recipe:
    return Recipe(plan, settings.learning_rate, settings.rank, settings.seed)


def ordinary_recipe(settings: Settings, count: int) -> Recipe:
    """As many record visits as private training gets, in the small batches that suit ordinary training."""
    private = _schedule(settings, count)
    size = private.batch_size
    if not (settings.batch_size or settings.steps):
        size = min(size, defaults.ORDINARY_BATCH_SIZE)
    plan = Ordinary(size, math.ceil(private.steps * private.batch_size / size), settings.seed)
    return recipe_of(settings, plan)
