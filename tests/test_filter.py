"""The ledger's stored budget, its Rényi filter, and `leakgauge ledger`."""

import json
import math
from pathlib import Path

import pytest
import tiny
from hypothesis import given
from hypothesis import strategies as st

import leakgauge
from leakgauge import LeakgaugeError, cli
from leakgauge.methods import design, queries
from leakgauge.options import Gated
from leakgauge.privacy import accounting, renyi
from leakgauge.privacy.census import Census
from leakgauge.privacy.plan import Event
from leakgauge.session.ledger import Ledger
from leakgauge.session.ledger_file import budgets

EVENT = Event(0.02, 0.8, 100)
COST = accounting.epsilon([EVENT], 1e-7), 1e-7


def charge(number, budget=None, event=EVENT, cost=COST):
    Ledger("data", None, "record", budget).charge(str(number), "models", cost, Path(), events=[event])
    return Ledger("data", None, "record", None).spent()


@given(st.floats(0.005, 1), st.floats(0.6, 8), st.integers(1, 200), st.floats(1, 60))
def test_the_filters_epsilon_is_never_below_the_tight_one(rate, noise, steps, budget):
    order, event = renyi.order_for(budget, 1e-7), Event(rate, noise, steps)
    total = renyi.epsilon_of(renyi.divergence([event], order) or math.inf, order, 1e-7)
    assert total >= accounting.epsilon([event], 1e-7) * 0.995


def test_ten_default_runs_total_far_less_than_their_sum():
    plan = design.design_run(options := Gated(), Census(10_000))
    parts = queries.census(options).charge, queries.models_charge(options, plan)
    for number in range(10):
        for part, name in zip(parts, ("count", "models"), strict=True):
            ledger = Ledger("data", None, "record", 30 if number == 0 else None)
            ledger.charge(f"{number} {name}", name, part.cost, Path(), part.room, part.events(part.plan))
    tight = accounting.epsilon([spend.event for spend in plan.guarantee.spends] * 10, 1e-7)
    assert tight < ledger.spent().epsilon < 26
    assert (ledger.spent().runs, len(budgets())) == (10, 1)


def test_runs_from_before_the_budget_and_those_without_a_curve_are_added_outside():
    assert [charge(number).epsilon for number in range(2)] == pytest.approx([COST[0], 2 * COST[0]])
    filtered = [charge(number, 100) for number in range(2, 12)][-1]
    order = budgets()[0].order
    inside = renyi.epsilon_of(10 * renyi.divergence([EVENT], order), order, 1e-7)
    assert (filtered.epsilon, filtered.delta) == pytest.approx((2 * COST[0] + inside, 13e-7))
    assert charge("els", None, Event(0.02, 2, 100, 4), (3, 1e-7)).epsilon == pytest.approx(
        filtered.epsilon + 3
    )


def test_a_stored_budget_holds_later_runs_and_a_new_one_keeps_the_order():
    assert charge(0, COST[0]).epsilon == COST[0]  # the sum, where that is less
    order = charge(0).filter.order
    with pytest.raises(LeakgaugeError, match="larger --budget"):
        charge(1)
    assert (charge(1, 50).budget, charge(1).filter.order) == (50, order)


def test_the_ledger_lists_runs_totals_and_what_remains(model_folder, capsys):
    assert "empty" in str(leakgauge.ledger())
    options = {"model": model_folder, "steps": 1, "max_length": 8, "epsilon": 2}
    leakgauge.train(tiny.RECORDS[:30], out="a", dataset="Ward", budget=9, **options)
    last = leakgauge.train(tiny.RECORDS[:30], out="b", **options)
    leakgauge.train(tiny.RECORDS[30:60], out="c", **options)
    capsys.readouterr()
    assert cli.main(["ledger", "--json"]) == 0
    named, other = json.loads(capsys.readouterr().out)["data_sets"]
    assert (named["names"], [Path(run["folder"]).name for run in named["runs"]]) == (["ward"], ["a", "b"])
    assert (named["remaining"], other["remaining"]) == (pytest.approx(9 - last.ledger.epsilon), None)
    assert other["runs"][0]["epsilon"] == other["total"]["epsilon"] == pytest.approx(2, abs=0.02)
    assert "of the budget remains" in str(leakgauge.ledger())


def test_a_run_for_another_unit_cannot_void_a_stored_budget():
    Ledger("data", None, "user", 9).charge("0", "models", COST, Path())
    with pytest.raises(LeakgaugeError, match="stored budget for one user"):
        charge(1)
