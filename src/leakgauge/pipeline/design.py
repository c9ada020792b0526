"""From the options and the noised census to every setting of a run. It never sees the data."""

import math
from dataclasses import replace
from functools import partial

from leakgauge.auditing import gates
from leakgauge.errors import UsageError
from leakgauge.privacy import accounting
from leakgauge.privacy.budget import LADDER_RATIOS, Budget, Guarantee, label_plan, open_budget, round_up
from leakgauge.privacy.census import LEAST_UNITS, Census
from leakgauge.privacy.plan import Event, GaugePlan, Plan
from leakgauge.reporting.results import Design
from leakgauge.settings import Settings
from leakgauge.training import defaults, methods
from leakgauge.training.methods import Calibrate, Comparison, Sampling
from leakgauge.training.recipe import Ordinary, Recipe

_AUDITED_MEMBERS = 4000  # more would cost scoring time and barely narrow the bounds
_GAUGE_SHARE = 0.15  # adds about 1% to the total, since independent noises add in squares


def budget_of(settings: Settings) -> Budget:
    budget = open_budget(settings.top_epsilon, settings.delta, settings.public_count, bool(settings.user))
    labels = label_plan(budget.epsilon, budget.delta, bool(settings.labels)) if settings.label else None
    return replace(budget, labels=labels)


def split_rates(settings: Settings, units: int) -> tuple[float, float]:
    """The share held out, and the share of the rest that is attacked.

    Neither depends on the gates' limits, so that a new limit reuses the trained models.
    """
    holdout = settings.holdout or (0.25 if units < 2500 else min(0.4, 2000 / units))
    return holdout, min(1.0, _AUDITED_MEMBERS / (units * (1 - holdout)))


def _sampling(settings: Settings, census: Census, calibrate: Calibrate) -> tuple[Sampling, Comparison | None]:
    # The default compute is what the records that ELS would keep call for.
    records = round(census.records(settings.records_per_user or census.median))
    compute = defaults.schedule(census.units, records, settings.batch_size, settings.steps)
    if not settings.user:
        return methods.sampling(census, None, 1, *compute), None
    comparison = methods.compare(census, *compute, calibrate, settings.records_per_user)
    return comparison.pick(settings.method).sampling, comparison


def design_training(settings: Settings, census: Census) -> Guarantee:
    """One model that spends the whole budget."""
    budget = budget_of(settings)
    sampling, _ = _sampling(settings, census, partial(budget.calibrate, budget.rest[0]))
    return budget.charge(budget.fit([1], partial(sampling.plan, settings.clip_norm), None), None)


def design_run(settings: Settings, census: Census) -> Design:
    budget, count, ladder = budget_of(settings), census.units, sorted(settings.ladder or (), reverse=True)
    holdout, audit_rate = split_rates(settings, count)
    training = replace(census, units=max(round(count * (1 - holdout)), LEAST_UNITS))

    rungs = len(ladder or LADDER_RATIOS)
    floors = [_floor(count, share, budget) for share in ((1 - holdout) * audit_rate, holdout)]
    gauges = GaugePlan(budget.gauge_noise(rungs, _GAUGE_SHARE), rungs, floors[0], floors[1])
    resolution, reason = gates.advantage_resolution(gauges), None
    measurable = bool(ladder) or resolution <= settings.max_advantage

    def calibrate(rate: float, steps: int, group_size: int) -> float:
        """For the first rung, which decides the method for all."""
        if not measurable:
            noise = accounting.calibrate_advantage(settings.max_advantage, rate, steps, group_size)
            if accounting.epsilon([Event(rate, noise, steps, group_size)], budget.rest[1]) <= budget.rest[0]:
                return noise
        return budget.calibrate(ladder[0] if ladder else budget.rest[0], rate, steps, group_size)

    sampling, comparison = _sampling(settings, training, calibrate)
    plan = partial(sampling.plan, settings.clip_norm)
    if ladder:
        plans = [plan(sampling.noise(partial(budget.calibrate, epsilon))) for epsilon in ladder]
    elif measurable:
        plans = budget.fit(LADDER_RATIOS, plan, gauges)
    else:
        # One small rung leaves budget over. Few held-out units need some of it to show any gain.
        noise = min(max(floors[1] / 25, budget.gauge_noise(1, 0.5)), budget.gauge_noise(1, _GAUGE_SHARE))
        gauges = replace(gauges, noise_multiplier=noise, rungs=1)
        plans = [plan(max(sampling.noise(calibrate), budget.fit([1], plan, gauges)[0].noise_multiplier))]
        reason = (
            f"About {round(count * holdout):,} held-out {settings.unit}s can show no advantage below "
            f"{resolution:.2f} at this budget, and the limit is {settings.max_advantage:g}. So one model is "
            "trained, at the largest epsilon that proves the limit."
        )
    guarantee = budget.charge(plans, gauges)
    if "epsilon" in settings.model_fields_set and ladder and guarantee.epsilon > settings.epsilon:
        raise UsageError(
            f"this ladder costs epsilon {round_up(guarantee.epsilon):g} in all, "
            f"more than --epsilon {settings.epsilon:g}"
        )
    return Design(
        guarantee,
        gauges,
        holdout,
        audit_rate,
        # All that ELS trains on. ULS seldom draws any one record of a prolific user, so these are enough.
        audit_cap=max(sampling.cap, census.median if sampling.method == "uls" else 1),
        comparison=comparison,
        batch_size=sampling.records,
        recipes=tuple(recipe_of(settings, rung.plan) for rung in guarantee.rungs),
        baseline=None
        if settings.no_baseline
        else _ordinary(settings, round(sampling.records), sampling.steps),
        advantage_resolution=resolution,
        gain_resolution=gates.gain_margin(gauges),
        reason=reason,
    )


def _floor(count: int, share: float, budget: Budget) -> int:
    """A size that the share's coins reach in all but about 1 run in 4,000."""
    count_noise = budget.count.noise_multiplier if budget.count else 0
    deviation = math.sqrt(count * share * (1 - share) + (share * count_noise) ** 2)
    return max(1, math.floor(count * share - 3.5 * deviation))


def recipe_of(settings: Settings, plan: Plan | Ordinary) -> Recipe:
    return Recipe(plan, settings.learning_rate, settings.rank, settings.seed)


def ordinary_recipe(settings: Settings, records: int) -> Recipe:
    records = max(records, LEAST_UNITS)
    batch_size, steps = defaults.schedule(records, records, settings.batch_size, settings.steps)
    return _ordinary(settings, min(batch_size, records), steps)


def _ordinary(settings: Settings, batch_size: int, steps: int) -> Recipe:
    """As many record visits as private training gets, in the small batches that suit ordinary training."""
    size = (
        batch_size if settings.batch_size or settings.steps else min(batch_size, defaults.ORDINARY_BATCH_SIZE)
    )
    return recipe_of(settings, Ordinary(size, math.ceil(steps * batch_size / size), settings.seed))
