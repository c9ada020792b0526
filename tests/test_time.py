"""--epochs and --time."""

import numpy as np
import pytest
import tiny

import leakgauge
from leakgauge import LeakgaugeError, UsageError
from leakgauge.methods import cost
from leakgauge.methods.cost import Speed
from leakgauge.options import Gated, Spending
from leakgauge.privacy import queries
from leakgauge.privacy.budget import open_budget
from leakgauge.privacy.census import Census
from leakgauge.session import ledger

SPEED = Speed(0.002, 0.005, 0.3)


@pytest.mark.parametrize(
    ("typed", "seconds"), [("90s", 90), ("30m", 1800), ("1H 30M", 5400), ("0.5h", 1800), (45, 45)]
)
def test_a_time_is_read_with_its_unit(typed, seconds):
    assert Spending(time=typed).time == seconds


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"time": "30"}, "with its unit"),
        ({"time": "1h", "steps": 3}, "--steps"),
        ({"time": "1h", "public_count": True}, "noised count"),
    ],
)
def test_a_time_that_cannot_be_kept_is_refused(options, cause):
    with pytest.raises(UsageError, match=cause):
        leakgauge.train(["a"], **options)


@pytest.mark.parametrize("kind", [Spending, Gated])
@pytest.mark.parametrize("minutes", [20, 90, 600])
def test_the_epochs_fill_the_time(kind, minutes):
    census = Census(9000, tokens=20)
    timed = cost.within_time(kind(time=minutes * 60), census, SPEED, False)
    assert cost.cost_of(timed, census, SPEED).total == pytest.approx(minutes * 60, rel=0.1)
    with pytest.raises(LeakgaugeError, match="too short"):
        cost.within_time(Gated(time=60), census, SPEED, False)


def test_a_unit_moves_the_lengths_histogram_by_one(monkeypatch):
    plan, seen = open_budget(8, 1e-7, False, False, True).count, []
    monkeypatch.setattr(queries, "_noised", lambda value, _: seen.append(value) or value)
    assert queries.noised_census([1] * 5000, plan, [18] * 5000).tokens == pytest.approx(18, abs=3)
    queries.noised_census([1] * 5001, plan, [18] * 5000 + [10**6])
    assert np.square(np.diff(np.reshape(seen, (2, -1)), axis=0)).sum() == plan.readings == 2


def test_the_steps_are_stored_before_the_charge_and_never_follow_the_clock(model_folder, monkeypatch):
    options = {"model": model_folder, "max_length": 8, "max_chunks": 1, "time": "1s"}
    first = leakgauge.train(tiny.RECORDS[:600], **options)
    charges, speeds = ledger.entries(), Speed(1e-4, 1e-3, 1e-2)
    monkeypatch.setattr(cost, "measured_speed", lambda *_: speeds)
    assert (leakgauge.train(tiny.RECORDS[:600], **options).guarantee, ledger.entries()) == (
        first.guarantee,
        charges,
    )
    with pytest.raises(LeakgaugeError, match=r"changed since its last run: --time\."):
        leakgauge.train(tiny.RECORDS[:600], **options | {"time": "2s"})


def test_a_plan_follows_the_epochs_and_shows_what_more_would_buy(model_folder):
    result = leakgauge.plan(tiny.RECORDS, model=model_folder, epochs=3)
    plan, (own, twice, more) = result.guarantee.rungs[0].plan, result.longer
    assert (plan.sampling_rate * plan.steps, own.epochs, twice.epochs) == pytest.approx((3, 3, 6), rel=0.1)
    assert own.signal < twice.signal < more.signal and own.seconds < twice.seconds
    assert "Signal over noise" in str(result)
