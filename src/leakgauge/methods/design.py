"""From the options and the noised census to every setting of a run. It never sees the data."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial

from leakgauge.auditing import gates
from leakgauge.auditing.statistics import sampling_deviation
from leakgauge.errors import UsageError
from leakgauge.options import Gated, Run, Spending, Tuning
from leakgauge.privacy import accounting
from leakgauge.privacy.budget import LADDER_RATIOS, Budget, open_budget
from leakgauge.privacy.census import LEAST_UNITS, Census
from leakgauge.privacy.guarantee import Guarantee, lone_key, proved_advantage, round_up
from leakgauge.privacy.plan import Event, GaugePlan, Plan
from leakgauge.training import defaults
from leakgauge.training.recipe import Ordinary, Recipe
from leakgauge.training.sampling import Calibrate, Comparison, Sampling, compare, sampling_for

_AUDITED_MEMBERS = 4000  # more would cost scoring time and barely narrow the bounds
_LEAST_MEASURED = 2500  # with fewer units, no share of them can show the default limit
_DEVIATION = 0.0175  # of a measured advantage; a model with no leak then gets a bound near 0.08
_GAUGE_SHARE = 0.15  # adds about 1% to the total, since independent noises add in squares
_CLASSIFIER_GAUGE_SHARE = 0.25  # its class means leak a little, which leaves less room below the limit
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
    budget = open_budget(
        options.top_epsilon, options.delta, options.public_count, bool(options.user), bool(options.time)
    )
    if isinstance(options, Gated) and options.ladder:  # as far as it can be told without the census
        check_ladder(options, budget.epsilon + (budget.count.epsilon if budget.count else 0), "at least ")
    elif isinstance(options, Gated) and proved_signal(options, budget) < 0.005:
        raise UsageError(
            f"the noised counts alone would allow about --max-advantage {options.max_advantage:g}; "
            "raise it, lower --epsilon, or give a --ladder and let the attacks measure the advantage"
        )
    return budget


def check_ladder(options: Gated, total: float, bound: str = "") -> None:
    if options.ladder and options.given("epsilon") and total > options.epsilon:
        raise UsageError(
            f"this ladder costs epsilon {bound}{round_up(total):g} in all, "
            f"more than --epsilon {options.epsilon:g}"
        )


def split_rates(options: Gated, units: int) -> tuple[float, float]:
    """The share held out, and the share of the rest that is attacked.

    Neither depends on the gates' limits, so that a new limit reuses the trained models.
    """
    if options.classifies:
        return ample_rates(options, units)
    holdout = options.holdout or _needed_holdout(units)
    return holdout, min(1.0, _AUDITED_MEMBERS / (units * (1 - holdout)))


def ample_rates(options: Gated, units: int) -> tuple[float, float]:
    """Attacks on statistics and on classifiers are cheap, so more units can narrow their bounds."""
    most = 0.25 if units < _LEAST_MEASURED else max(1 / 3, 1000 / units)
    holdout = options.holdout or min(max(1500 / units, 0.2), most, 3000 / units)
    return holdout, min(1, 2 * _AUDITED_MEMBERS / (units * (1 - holdout)))


def _needed_holdout(units: int) -> float:
    """The least share with which the attacks can show the default limit, with room for a slight leak."""
    if units < _LEAST_MEASURED:
        return 0.25
    shares = (percent / 100 for percent in range(10, 33))
    enough = (
        s
        for s in shares
        if sampling_deviation(round(s * units), min(round(units * (1 - s)), _AUDITED_MEMBERS)) <= _DEVIATION
    )
    return min(next(enough, max(1 / 3, 1000 / units)), 2000 / units)


def sampled_records(options: Spending, census: Census) -> int:
    """The default compute is what the records that ELS would keep call for."""
    return round(census.records(options.records_per_user or census.median))


def _sampling(options: Spending, census: Census, calibrate: Calibrate) -> tuple[Sampling, Comparison | None]:
    records = sampled_records(options, census)
    compute = defaults.schedule(census.units, records, options.batch_size, options.steps, options.epochs)
    if not options.user:
        return sampling_for(census, None, 1, *compute), None
    comparison = compare(census, *compute, calibrate, options.records_per_user)
    return comparison.pick(options.method).sampling, comparison


def design_training(options: Spending, census: Census) -> TrainingPlan:
    """One model that spends the whole budget."""
    budget = budget_of(options)
    sampling, _ = _sampling(options, census, partial(budget.calibrate, budget.rest[0]))
    plans = budget.fit([1], partial(sampling.plan, options.clip_norm), None)
    return TrainingPlan(budget.charge(plans, None, options.unit), (recipe_of(options, plans[0]),))


def design_run(
    options: Gated,
    census: Census,
    one_model: bool = False,
    statistics: Callable[[float], Mapping[str, float]] | None = None,
) -> Design:
    """`statistics` gives, for a signal-to-noise ratio, each of a classifier's and its share of the rest."""
    budget, rates = budget_of(options), split_rates(options, census.units)
    rungs = len(options.ladder or LADDER_RATIOS[: 1 if one_model else None])
    share = _CLASSIFIER_GAUGE_SHARE if statistics else _GAUGE_SHARE
    gauges = GaugePlan(budget.gauge_noise(rungs, share), rungs, *floors(census.units, *rates, budget))
    resolution, signal = gates.advantage_resolution(gauges), 1 / accounting.gaussian_noise(*budget.rest)
    if needs_proof(options, resolution):
        gauges, signal = (
            _gauges_under_proof(gauges, options, budget),
            min(signal, proved_signal(options, budget)),
        )
    if statistics and isinstance(options, Run):
        gauges = replace(gauges, gain_clip=1)  # in right answers
        spare = signal**2 - gauges.spend.event.steps / gauges.spend.event.noise_multiplier**2
        squared = {name: share * spare for name, share in statistics(signal).items()}
        budget = budget.with_statistics(
            squared, {"accuracy": gauges.rungs}, ["labels"] * (not options.labels)
        )
    return with_models(options, census, budget, gauges, rates, resolution)


def needs_proof(options: Gated, resolution: float) -> bool:
    return not options.ladder and resolution > options.max_advantage


def with_models(
    options: Gated,
    census: Census,
    budget: Budget,
    gauges: GaugePlan,
    rates: tuple[float, float],
    resolution: float,
) -> Design:
    """A model for each of the gauges' rungs, with what the other readings leave of the budget."""
    training = replace(census, units=max(round(census.units * (1 - rates[0])), LEAST_UNITS))
    ladder, proved = sorted(options.ladder or (), reverse=True), needs_proof(options, resolution)

    def calibrate(rate: float, steps: int, group_size: int) -> float:
        """For the first rung, which decides the method for all."""
        if proved:
            beside = tuple(budget.events([], gauges))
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
    elif proved:
        plans = [plan(max(sampling.noise(calibrate), budget.fit([1], plan, gauges)[0].noise_multiplier))]
    else:
        plans = budget.fit(LADDER_RATIOS[: gauges.rungs], plan, gauges)
    return replace(
        priced(options, census, budget, gauges, rates, resolution, plans),
        # All that ELS trains on. ULS seldom draws any one record of a prolific user, so these are enough.
        audit_cap=max(sampling.cap, census.median if sampling.method == "uls" else 1),
        comparison=comparison,
        batch_size=sampling.records,
        baseline=None if options.no_baseline else _ordinary(options, round(sampling.records), sampling.steps),
    )


def priced(
    options: Gated,
    census: Census,
    budget: Budget,
    gauges: GaugePlan,
    rates: tuple[float, float],
    resolution: float,
    plans: Sequence[Plan] = (),
) -> Design:
    guarantee, held_out = budget.charge(plans, gauges, options.unit), round(census.units * rates[0])
    check_ladder(options, guarantee.epsilon)
    return Design(
        guarantee,
        tuple(recipe_of(options, plan) for plan in plans),
        gauges,
        *rates,
        audit_cap=1,
        comparison=None,
        batch_size=0,
        baseline=None,
        advantage_resolution=resolution,
        gain_resolution=gates.gain_margin(gauges),
        reason=_proof_reason(options, guarantee, held_out, resolution)
        if needs_proof(options, resolution)
        else None,
    )


def _proof_reason(options: Gated, guarantee: Guarantee, held_out: int, resolution: float) -> str:
    reason = (
        f"The data is small: attacks on about {held_out:,} held-out {options.unit}s can show no advantage "
        f"below {resolution:.2f}, and the limit is {options.max_advantage:g}. So the noise is set high "
        "enough that a proof meets the limit."
    )
    if guarantee.epsilon > 0.95 * options.epsilon:
        return reason
    enough = math.ceil(20 * 1.2 * resolution) / 20
    remedy = f", or a --max-advantage of about {enough:g}" * (enough < 1)
    return (
        f"{reason} That leaves part of the budget unused: the run spends epsilon "
        f"{round_up(guarantee.epsilon):g} "
        f"of {options.epsilon:g}, since more would pass the limit. Using it all "
        f"takes more {options.unit}s{remedy}."
    )


def _after_count(options: Gated, budget: Budget) -> float:
    """The advantage that the limit leaves, with a little to spare for rounding."""
    counted = proved_advantage([budget.count.spend]) if budget.count else 0
    return 1 - (1 - options.max_advantage * 0.9995) / (1 - counted) - sum(map(lone_key, budget.beside))


def proved_signal(options: Gated, budget: Budget) -> float:
    """The signal-to-noise ratio that a proof of the limit leaves for all that composes."""
    return accounting.signal_of(max(_after_count(options, budget), 0))


def _gauges_under_proof(gauges: GaugePlan, options: Gated, budget: Budget) -> GaugePlan:
    """The gain needs a sharp reading, all the more from few units. The advantage only has to show a fault."""
    wanted = min(
        max(gauges.held_out_floor / 25, budget.gauge_noise(1, 0.5)), budget.gauge_noise(1, _GAUGE_SHARE)
    )
    noise = max(wanted, 1 / (_PROOF_SHARE * proved_signal(options, budget)))
    return replace(gauges, noise_multiplier=noise, rungs=1, advantage_factor=3)


def floors(count: int, holdout: float, audit_rate: float, budget: Budget) -> tuple[int, int]:
    """Numbers of attacked members and of held-out units that the coins reach in all but 1 run in 4,000."""

    def floor(share: float) -> int:
        count_noise = budget.count.noise_multiplier if budget.count else 0
        deviation = math.sqrt(count * share * (1 - share) + (share * count_noise) ** 2)
        return max(1, math.floor(count * share - 3.5 * deviation))

    return floor((1 - holdout) * audit_rate), floor(holdout)


def recipe_of(options: Tuning, plan: Plan | Ordinary) -> Recipe:
    return Recipe(plan, options.learning_rate, options.rank, options.seed)


def ordinary_recipe(options: Tuning, records: int) -> Recipe:
    records = max(records, LEAST_UNITS)
    batch_size, steps = defaults.schedule(records, records, options.batch_size, options.steps, options.epochs)
    return _ordinary(options, min(batch_size, records), steps)


def _ordinary(options: Tuning, batch_size: int, steps: int) -> Recipe:
    """As many record visits as private training gets, in the small batches that suit ordinary training."""
    size = (
        batch_size if options.batch_size or options.steps else min(batch_size, defaults.ORDINARY_BATCH_SIZE)
    )
    return recipe_of(options, Ordinary(size, math.ceil(steps * batch_size / size), options.seed))
