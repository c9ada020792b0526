"""Every question that a command puts to the private records, with its charge."""

from collections.abc import Callable
from pathlib import Path

from leakgauge import storage
from leakgauge.auditing.gates import Readings
from leakgauge.auditing.sample import Sample
from leakgauge.methods.checks import Control
from leakgauge.methods.design import Design, TrainingPlan, budget_of
from leakgauge.methods.scoring import Tuned, passes_of
from leakgauge.methods.setup import Setup
from leakgauge.methods.tuning import read_trained, save_tuned
from leakgauge.models.stats import Passes
from leakgauge.options import Gated, Spending, flag
from leakgauge.privacy import queries
from leakgauge.privacy.census import Census
from leakgauge.privacy.plan import CountPlan, Event
from leakgauge.session.folder import Key, Plain, RunFolder
from leakgauge.session.private import Charge, Query
from leakgauge.session.records import Records
from leakgauge.training.recipe import Trained

_TRAINING: tuple[str, ...] = (
    "steps",
    "batch_size",
    "learning_rate",
    "clip_norm",
    "records_per_user",
    "method",
    "precision",
)
_TRAINING += ("epochs", "time")


def census(options: Spending) -> Query[CountPlan, Census] | None:
    """None if the counts are declared public."""
    if (plan := budget_of(options).count) is None:
        return None
    # With room for the whole run, so that a run which cannot finish spends nothing.
    inputs = {"--epsilon": plan.epsilon, "--delta": options.delta, "--time": plan.lengths or None}
    charge = Charge(
        "census",
        inputs,
        plan,
        (plan.epsilon, plan.delta),
        (options.top_epsilon, options.delta),
        lambda paid: [paid.spend.event],
    )
    return valued(
        "census",
        charge,
        Census,
        lambda records, paid: queries.noised_census(records.sizes, paid, records.lengths),
    )


def models_charge[P: TrainingPlan](options: Spending, plan: P, more: Key | None = None) -> Charge[P]:
    """For every planned model, statistic and gauge. `more` names what else they depend on."""
    inputs: dict[str, Plain] = {
        flag(name): getattr(options, name) for name in (*_TRAINING, "delta", "public_count")
    }
    inputs |= {"--epsilon": options.epsilon, "--tune or --lora-r": options.rank, "--seed": options.seed}
    inputs["--target-modules"] = options.target_modules or None
    if isinstance(options, Gated) and isinstance(plan, Design):
        ladder = sorted(options.ladder or ())
        inputs |= {
            "--ladder": ladder,
            "--holdout": options.holdout,
            "--epsilon": None if ladder else options.epsilon,
        }
        inputs["--max-advantage"] = options.max_advantage if plan.reason else None
    guarantee, count = plan.guarantee, plan.guarantee.count
    cost = (
        guarantee.epsilon - (count.epsilon if count else 0),
        guarantee.delta - (count.delta if count else 0),
    )
    return Charge("models", {**inputs, **(more or {})}, plan, cost, events=_events)


def _events(plan: TrainingPlan) -> list[Event]:
    return [spend.event for spend in plan.guarantee.spends if spend.name != "count"]


def model[P: TrainingPlan](
    folder: RunFolder, setup: Setup, charge: Charge[P], rung: int
) -> Query[P, Trained]:
    def draw(records: Records, plan: P, stage: Path) -> None:
        name = f"epsilon {plan.guarantee.rungs[rung].proved.epsilon:g}"
        if setup.tuner:
            setup.tuner(stage, records.training, plan.recipes[rung])
        else:
            save_tuned(folder, stage, setup, records.training, plan.recipes[rung], name)

    start = setup.base.identity if setup.base.head else None
    return Query(f"model {rung}", charge, draw, read_trained, {"start": start})


def gauges(
    folder: RunFolder, setup: Setup, charge: Charge[Design], rung: int, trained: Trained, control: Control
) -> Query[Design, Readings]:
    def read(records: Records, design: Design) -> Readings:
        sample, passes = records.sample, _gauged_passes(folder, setup, trained, records)
        gains = sample.by_unit(passes.base.loss - passes.target.loss)[~sample.member]
        return Readings(
            _model_advantage(passes, sample, control, design), queries.noised_gain([gains], design.gauges)
        )

    return valued(f"gauges {rung}", charge, Readings, read, {"model": trained.digest})


def advantage(
    folder: RunFolder, setup: Setup, charge: Charge[Design], rung: int, trained: Trained, control: Control
) -> Query[Design, float]:
    """The privacy gauge alone, for a model whose text is what is judged."""

    def read(records: Records, design: Design) -> float:
        return _model_advantage(
            _gauged_passes(folder, setup, trained, records), records.sample, control, design
        )

    return valued(f"advantage {rung}", charge, float, read, {"model": trained.digest})


def _gauged_passes(folder: RunFolder, setup: Setup, trained: Trained, records: Records) -> Passes:
    return passes_of(folder, setup, Tuned.of(trained), records.sample.examples, "the model", for_gauges=True)


def _model_advantage(passes: Passes, sample: Sample, control: Control, design: Design) -> float:
    attacks = [sample.sides(scores) for scores in control.gate_scores(passes, sample).values()]
    return queries.noised_advantage(attacks, design.gauges)


def valued[P, T](
    name: str, charge: Charge[P], kind: type[T], answer: Callable[[Records, P], T], key: Key | None = None
) -> Query[P, T]:
    """A query whose answer is one JSON value."""

    def draw(records: Records, plan: P, stage: Path) -> None:
        storage.write_json(stage / "value.json", answer(records, plan))

    return Query(name, charge, draw, lambda stage: storage.read_json(stage / "value.json", kind), key or {})
