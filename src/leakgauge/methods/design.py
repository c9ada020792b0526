"""From the options and the noised census to every setting of a run. It never sees the data."""

import math
from dataclasses import dataclass, replace
from functools import partial

from leakgauge.auditing import gates
from leakgauge.errors import UsageError
from leakgauge.options import Gated, Spending, Synthesis, Tuning
from leakgauge.privacy import accounting
from leakgauge.privacy.budget import LADDER_RATIOS, Budget, label_plan, open_budget
from leakgauge.privacy.census import LEAST_UNITS, Census
from leakgauge.privacy.guarantee import Guarantee, proved_advantage, round_up
from leakgauge.privacy.plan import Event, GaugePlan, Plan
from leakgauge.training import defaults
from leakgauge.training.recipe import Ordinary, Recipe
from leakgauge.training.sampling import Calibrate, Comparison, Sampling, compare, sampling_for

_AUDITED_MEMBERS = 4000  # more would cost scoring time and barely narrow the bounds
_GAUGE_SHARE = 0.15  # adds about 1% to the total, since independent noises add in squares
_PROOF_SHARE = 0.5  # of the signal that a proof allows; the model keeps 85% of it


@dataclass(frozen=True)
class TrainingPlan:
    guarantee: Guarantee
    recipes: tuple[Recipe, ...]  # one for each rung


@dataclass(frozen=True)
class Design(TrainingPlan):
    gauges: GaugePlan
    holdout: float
    audit_rate: float
    audit_cap: int  # the records of each unit that are scored
    comparison: Comparison | None  # of the methods for users
    batch_size: float  # records a step
    baseline: Recipe | None
    advantage_resolution: float
    gain_resolution: float
    reason: str | None  # why there is no ladder


def budget_of(options: Spending) -> Budget:
    budget = open_budget(options.top_epsilon, options.delta, options.public_count, bool(options.user))
    if isinstance(options, Synthesis) and options.label:
        budget = replace(budget, labels=label_plan(budget.epsilon, budget.delta, bool(options.labels)))
    if isinstance(options, Gated) and options.ladder:  # as far as it can be told without the census
        _check_ladder(options, budget.epsilon + sum(part.epsilon for part in budget.fixed), "at least ")
    elif isinstance(options, Gated) and _spare_signal(options, budget) < 0.005:
        raise UsageError(
            f"the noised counts alone would allow about --max-advantage {options.max_advantage:g}; "
            "raise it, lower --epsilon, or give a --ladder and let the attacks measure the advantage"
        )
    return budget


def _check_ladder(options: Gated, total: float, bound: str = "") -> None:
    if options.ladder and options.given("epsilon") and total > options.epsilon:
        raise UsageError(
            f"this ladder costs epsilon {bound}{round_up(total):g} in all, "
            f"more than --epsilon {options.epsilon:g}"
        )


def split_rates(options: Gated, units: int) -> tuple[float, float]:
    """The share held out, and the share of the rest that is attacked.

    Neither depends on the gates' limits, so that a new limit reuses the trained models.
    """
    holdout = options.holdout or (0.25 if units < 2500 else min(0.4, 2000 / units))
    return holdout, min(1.0, _AUDITED_MEMBERS / (units * (1 - holdout)))


def _sampling(options: Spending, census: Census, calibrate: Calibrate) -> tuple[Sampling, Comparison | None]:
    # The default compute is what the records that ELS would keep call for.
    records = round(census.records(options.records_per_user or census.median))
    compute = defaults.schedule(census.units, records, options.batch_size, options.steps)
    if not options.user:
        return sampling_for(census, None, 1, *compute), None
    comparison = compare(census, *compute, calibrate, options.records_per_user)
    return comparison.pick(options.method).sampling, comparison


def design_training(options: Spending, census: Census) -> TrainingPlan:
    """One model that spends the whole budget."""
    budget = budget_of(options)
    sampling, _ = _sampling(options, census, partial(budget.calibrate, budget.rest[0]))
    plans = budget.fit([1], partial(sampling.plan, options.clip_norm), None)
    return TrainingPlan(budget.charge(plans, None), (recipe_of(options, plans[0]),))


def design_run(options: Gated, census: Census) -> Design:
    budget, count, ladder = budget_of(options), census.units, sorted(options.ladder or (), reverse=True)
    holdout, audit_rate = split_rates(options, count)
    training = replace(census, units=max(round(count * (1 - holdout)), LEAST_UNITS))

    rungs = len(ladder or LADDER_RATIOS)
    floors = [_floor(count, share, budget) for share in ((1 - holdout) * audit_rate, holdout)]
    gauges = GaugePlan(budget.gauge_noise(rungs, _GAUGE_SHARE), rungs, floors[0], floors[1])
    resolution, reason = gates.advantage_resolution(gauges), None
    measurable = bool(ladder) or resolution <= options.max_advantage
    if not measurable:
        gauges = _gauges_under_proof(gauges, options, budget)

    def calibrate(rate: float, steps: int, group_size: int) -> float:
        """For the first rung, which decides the method for all."""
        if not measurable:
            beside = tuple(part.spend.event for part in (budget.labels, gauges) if part)
            noise = accounting.calibrate_advantage(
                _after_count(options, budget), rate, steps, group_size, beside
            )
            if accounting.epsilon([Event(rate, noise, steps, group_size)], budget.rest[1]) <= budget.rest[0]:
                return noise
        return budget.calibrate(ladder[0] if ladder else budget.rest[0], rate, steps, group_size)

    sampling, comparison = _sampling(options, training, calibrate)
    plan = partial(sampling.plan, options.clip_norm)
    if ladder:
        plans = [plan(sampling.noise(partial(budget.calibrate, epsilon))) for epsilon in ladder]
    elif measurable:
        plans = budget.fit(LADDER_RATIOS, plan, gauges)
    else:
        plans = [plan(max(sampling.noise(calibrate), budget.fit([1], plan, gauges)[0].noise_multiplier))]
        reason = (
            f"About {round(count * holdout):,} held-out {options.unit}s can show no advantage below "
            f"{resolution:.2f} at this budget, and the limit is {options.max_advantage:g}. So one model is "
            "trained, at the largest epsilon that proves the limit."
        )
    guarantee = budget.charge(plans, gauges)
    _check_ladder(options, guarantee.epsilon)
    return Design(
        guarantee,
        tuple(recipe_of(options, plan) for plan in plans),
        gauges,
        holdout,
        audit_rate,
        # All that ELS trains on. ULS seldom draws any one record of a prolific user, so these are enough.
        audit_cap=max(sampling.cap, census.median if sampling.method == "uls" else 1),
        comparison=comparison,
        batch_size=sampling.records,
        baseline=None if options.no_baseline else _ordinary(options, round(sampling.records), sampling.steps),
        advantage_resolution=resolution,
        gain_resolution=gates.gain_margin(gauges),
        reason=reason,
    )


def _after_count(options: Gated, budget: Budget) -> float:
    """The advantage that the limit leaves, with a little to spare for rounding."""
    counted = proved_advantage([budget.count.spend]) if budget.count else 0
    return 1 - (1 - options.max_advantage * 0.9995) / (1 - counted)


def _spare_signal(options: Gated, budget: Budget) -> float:
    """The signal-to-noise ratio that a proof of the limit leaves for the model and its gauges."""
    signal = accounting.signal_of(max(_after_count(options, budget), 0))
    return math.sqrt(max(signal**2 - (budget.labels.noise_multiplier**-2 if budget.labels else 0), 0))


def _gauges_under_proof(gauges: GaugePlan, options: Gated, budget: Budget) -> GaugePlan:
    """The gain needs a sharp reading, all the more from few units. The advantage only has to show a fault."""
    wanted = min(
        max(gauges.held_out_floor / 25, budget.gauge_noise(1, 0.5)), budget.gauge_noise(1, _GAUGE_SHARE)
    )
    noise = max(wanted, 1 / (_PROOF_SHARE * _spare_signal(options, budget)))
    return replace(gauges, noise_multiplier=noise, rungs=1, advantage_factor=3)


def _floor(count: int, share: float, budget: Budget) -> int:
    """A size that the share's coins reach in all but about 1 run in 4,000."""
    count_noise = budget.count.noise_multiplier if budget.count else 0
    deviation = math.sqrt(count * share * (1 - share) + (share * count_noise) ** 2)
    return max(1, math.floor(count * share - 3.5 * deviation))


def recipe_of(options: Tuning, plan: Plan | Ordinary) -> Recipe:
    return Recipe(plan, options.learning_rate, options.rank, options.seed)


def ordinary_recipe(options: Tuning, records: int) -> Recipe:
    records = max(records, LEAST_UNITS)
    batch_size, steps = defaults.schedule(records, records, options.batch_size, options.steps)
    return _ordinary(options, min(batch_size, records), steps)


def _ordinary(options: Tuning, batch_size: int, steps: int) -> Recipe:
    """As many record visits as private training gets, in the small batches that suit ordinary training."""
    size = (
        batch_size if options.batch_size or options.steps else min(batch_size, defaults.ORDINARY_BATCH_SIZE)
    )
    return recipe_of(options, Ordinary(size, math.ceil(steps * batch_size / size), options.seed))
