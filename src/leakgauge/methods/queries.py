"""Every question that a command puts to the private records, with its charge."""

from collections.abc import Callable
from pathlib import Path

from leakgauge import storage
from leakgauge.auditing.gates import Readings
from leakgauge.methods.checks import Control
from leakgauge.methods.design import Design, TrainingPlan, budget_of
from leakgauge.methods.scoring import Tuned, passes_of
from leakgauge.methods.setup import Setup
from leakgauge.methods.tuning import read_trained, save_tuned
from leakgauge.options import Gated, Spending, Synthesis, flag
from leakgauge.privacy import queries
from leakgauge.privacy.census import Census
from leakgauge.privacy.plan import CountPlan, LabelPlan
from leakgauge.session.folder import Key, Plain, RunFolder
from leakgauge.session.private import Charge, Query
from leakgauge.session.records import Records
from leakgauge.training.recipe import Trained

_TRAINING = ("steps", "batch_size", "learning_rate", "clip_norm", "records_per_user", "method", "precision")


def census(options: Spending) -> Query[CountPlan, Census] | None:
    """None if the counts are declared public."""
    if (plan := budget_of(options).count) is None:
        return None
    # With room for the whole run, so that a run which cannot finish spends nothing.
    inputs = {"--epsilon": plan.epsilon, "--delta": options.delta}
    charge = Charge("census", inputs, plan, (plan.epsilon, plan.delta), (options.top_epsilon, options.delta))
    return _valued("census", charge, Census, lambda records, paid: queries.noised_census(records.sizes, paid))


def labels(options: Synthesis) -> Query[LabelPlan, dict[str, float]] | None:
    """The labels that may be released, with their noised counts."""
    if (plan := (budget := budget_of(options)).labels) is None:
        return None
    inputs: Key = {"--epsilon": plan.epsilon, "--delta": options.delta, "--labels": options.labels}
    charge = Charge(
        "labels",
        inputs,
        plan,
        (plan.epsilon, plan.delta),
        (budget.rest[0] + plan.epsilon, budget.rest[1] + plan.delta),
    )
    return _valued(
        "labels",
        charge,
        dict[str, float],
        lambda records, paid: queries.noised_labels(records.votes, options.labels, paid),
    )


def models_charge[P: TrainingPlan](options: Spending, plan: P) -> Charge[P]:
    """For every planned model and gauge."""
    inputs: dict[str, Plain] = {
        flag(name): getattr(options, name) for name in (*_TRAINING, "delta", "public_count")
    }
    inputs |= {"--epsilon": options.epsilon, "--tune or --lora-r": options.rank, "--seed": options.seed}
    if isinstance(options, Gated) and isinstance(plan, Design):
        ladder = sorted(options.ladder or ())
        inputs |= {
            "--ladder": ladder,
            "--holdout": options.holdout,
            "--epsilon": None if ladder else options.epsilon,
        }
        inputs["--max-advantage"] = options.max_advantage if plan.reason else None
    if isinstance(options, Synthesis):  # another seed asks for more text, which is free
        inputs |= {"--seed": None, "--labels": options.labels}
    guarantee = plan.guarantee
    added = [part for part in (guarantee.count, guarantee.labels) if part]
    cost = guarantee.epsilon - sum(p.epsilon for p in added), guarantee.delta - sum(p.delta for p in added)
    return Charge("models", inputs, plan, cost)


def model[P: TrainingPlan](
    folder: RunFolder, setup: Setup, charge: Charge[P], rung: int
) -> Query[P, Trained]:
    def draw(records: Records, plan: P, stage: Path) -> None:
        name = f"epsilon {plan.guarantee.rungs[rung].proved.epsilon:g}"
        save_tuned(folder, stage, setup, records.training, plan.recipes[rung], name)

    return Query(f"model {rung}", charge, draw, read_trained)


def gauges(
    folder: RunFolder, setup: Setup, charge: Charge[Design], rung: int, trained: Trained, control: Control
) -> Query[Design, Readings]:
    def read(records: Records, design: Design) -> Readings:
        sample = records.sample
        passes = passes_of(folder, setup, Tuned.of(trained), sample.examples, "the model", for_gauges=True)
        gains = sample.by_unit(passes.base.loss - passes.target.loss)[~sample.member]
        attacks = [sample.sides(scores) for scores in control.gate_scores(passes, sample).values()]
        return Readings(
            queries.noised_advantage(attacks, design.gauges), queries.noised_gain(gains, design.gauges)
        )

    return _valued(f"gauges {rung}", charge, Readings, read, {"model": trained.digest})


def _valued[P, T](
    name: str, charge: Charge[P], kind: type[T], answer: Callable[[Records, P], T], key: Key | None = None
) -> Query[P, T]:
    """A query whose answer is one JSON value."""

    def draw(records: Records, plan: P, stage: Path) -> None:
        storage.write_json(stage / "value.json", answer(records, plan))

    return Query(name, charge, draw, lambda stage: storage.read_json(stage / "value.json", kind), key or {})
