"""Whole people, from the raw file: the neighbour test, the census, the choice of method and the audit."""

import json
from functools import partial
from pathlib import Path

import faults
import numpy as np
import pytest
import tiny
import torch
from hypothesis import given
from hypothesis import strategies as st

import leakgauge
from leakgauge import storage
from leakgauge.methods import tuning
from leakgauge.privacy import accounting, census, queries
from leakgauge.privacy.census import Census
from leakgauge.privacy.plan import CountPlan
from leakgauge.privacy.randomness import SecretStream
from leakgauge.session import records as session_records
from leakgauge.training import sampling
from leakgauge.training.optimizer import NoiseScaledDescent

LONG = "Again and again and again. " * 60


def clipped_sum(rows, name, monkeypatch, **options):
    """One step of `train` on a file, with no noise and everyone drawn. Each user draws the same records."""
    seen = []

    def step(optimizer):
        seen.append(torch.cat([p.grad.flatten() for p in optimizer.param_groups[0]["params"]]))

    monkeypatch.setattr(NoiseScaledDescent, "step", step)
    monkeypatch.setattr(
        SecretStream, "normals", lambda _, count, *__: torch.zeros(count, dtype=torch.float64)
    )
    monkeypatch.setattr(SecretStream, "words", lambda _, count: np.arange(count, dtype=np.uint64))
    Path(f"{name}.jsonl").write_text("\n".join(map(json.dumps, rows)))
    result = leakgauge.train(f"{name}.jsonl", out=name, steps=1, batch_size=9999, max_length=24, **options)
    plan = result.guarantee.rungs[0].plan
    assert plan.sampling_rate == 1
    return seen[0] * plan.divisor / plan.clip_norm / plan.event.group_size


def neighbour_shift(method, tune, model_folder, monkeypatch):
    """How far one user with 60 very long records moves the sum, over what the accountant assumes."""
    options = {"model": model_folder, "tune": tune, "clip_norm": 0.001, "learning_rate": 1}
    rows, added = (
        tiny.people([1, 2, 9, 4, 1, 6]),
        [{"patient": "007", "text": f"{LONG * 2}{i}"} for i in range(60)],
    )
    if method:
        options |= {"user": "patient", "method": method, "records_per_user": 4}
    else:
        options, added = options | {"record_level": True}, added[:1]
    larger = [*added[:2], *rows[:10], *added[2:], *rows[10:]]
    before, after = (clipped_sum(r, name, monkeypatch, **options) for r, name in ((rows, "a"), (larger, "b")))
    return float((after - before).norm())


@pytest.mark.parametrize("tune", ["lora", "full"])
@pytest.mark.parametrize("method", ["els", "uls", None])
def test_one_unit_in_the_file_moves_the_sum_by_at_most_what_is_priced(
    method, tune, model_folder, monkeypatch
):
    assert 0.95 < neighbour_shift(method, tune, model_folder, monkeypatch) <= 1


def treat_chunks_as_records(monkeypatch):
    real = tuning.Gradients
    monkeypatch.setattr(
        tuning,
        "Gradients",
        lambda model, units, *rest: real(model, [[c] for u in units for r in u for c in r.chunks], *rest),
    )


def price_els_as_one_record(monkeypatch):
    monkeypatch.setattr("leakgauge.privacy.plan.group_size", lambda *_: 1)


def let_one_shuffle_serve_all_users(monkeypatch):
    real = session_records._by_user

    def by_user(*given):
        units = real(*given)
        generator = np.random.default_rng(len(units))
        return [[unit[i] for i in generator.permutation(len(unit))] for unit in units]

    monkeypatch.setattr(session_records, "_by_user", by_user)


@pytest.mark.parametrize(
    ("plant", "method"),
    [
        (faults.clip_each_record, "uls"),
        (faults.ignore_the_cap, "els"),
        (price_els_as_one_record, "els"),
        (treat_chunks_as_records, None),
        (let_one_shuffle_serve_all_users, "uls"),
    ],
)
def test_the_neighbour_test_catches_a_planted_fault(plant, method, model_folder, monkeypatch):
    plant(monkeypatch)
    assert neighbour_shift(method, "lora", model_folder, monkeypatch) > 1


SIZES = st.lists(st.integers(1, 400), min_size=10, max_size=60)


@given(SIZES, st.integers(1, 10**6))
def test_one_user_moves_the_histogram_by_one(sizes, added):
    assert np.abs(census.histogram([*sizes, added]) - census.histogram(sizes)).sum() == 1


@given(SIZES, st.integers(1, 256))
def test_a_public_census_is_exact_and_a_binned_one_is_within_a_bin(sizes, cap):
    exact, binned = census.exact_census(sizes), census.from_histogram(len(sizes), census.histogram(sizes), 0)
    assert exact.median == min(sorted(sizes)[(len(sizes) - 1) // 2], 256)
    assert exact.records(cap) == pytest.approx(np.minimum(sizes, cap).sum())
    assert np.searchsorted(census.BINS, exact.median) == np.searchsorted(census.BINS, binned.median)


@given(st.integers(10, 10**6), st.lists(st.floats(-1e5, 1e5), min_size=13, max_size=13))
def test_any_noised_histogram_gives_a_distribution(units, noised):
    found = census.from_histogram(units, noised, 47)
    assert min(found.shares) >= 0
    assert sum(found.shares) == pytest.approx(1)


@pytest.mark.parametrize("sizes", [[1] * 1001 + [2, 3] * 100, [10] * 900 + [20] * 200, [1] * 5000])
def test_noise_in_empty_bins_adds_no_records_and_a_plan_says_what_is_likely(sizes):
    plan = CountPlan(0.3, 1e-9, 47, readings=2)
    totals = np.array([queries.noised_census(sizes, plan).records(256) for _ in range(400)])
    assert np.median(totals) == pytest.approx(sum(sizes), rel=0.15)
    assert np.quantile(totals, 0.9) < 1.3 * sum(sizes)
    low, high = census.likely_records(sizes, 47, users=True)
    assert 0.75 < ((low <= totals) & (totals <= high)).mean() < 0.99


def test_each_reading_of_the_census_has_the_planned_noise(monkeypatch):
    readings = []
    monkeypatch.setattr(queries, "from_histogram", lambda units, noised, _: readings.append([units, *noised]))
    for _ in range(600):
        queries.noised_census([2] * 500, CountPlan(0.1, 1e-9, 30, readings=2))
    assert np.mean(readings, axis=0) == pytest.approx([500, 0, 500, *[0] * 11], abs=9)
    assert np.std(readings, axis=0) == pytest.approx(30, rel=0.22)


def compare(users, size, batch_size, steps, epsilon, cap=None):
    everyone_alike = Census(users, (0.0,) * (size - 1) + (1.0,))
    return sampling.compare(
        everyone_alike, batch_size, steps, partial(accounting.calibrate, epsilon, 1e-6), cap
    )


def test_the_noise_of_each_method_matches_the_reference():
    found = {
        (c.sampling.method, c.sampling.cap): 1000 * c.noise_multiplier / c.sampling.divisor
        for c in compare(10_000, 8, 256, 1000, 4).sweep
    }
    expected = {("els", 8): 4.87, ("uls", 1): 4.81, ("uls", 2): 6.66, ("uls", 4): 10.75, ("uls", 8): 18.7}
    assert {key: found[key] for key in expected} == pytest.approx(expected, rel=0.005)


def test_uls_draws_more_of_each_user_only_when_the_noise_is_large():
    assert compare(10_000, 8, 256, 1000, 4).pick("auto").sampling.cap == 1
    strict = compare(1000, 8, 1000, 100, 1).pick("auto").sampling
    assert (strict.method, strict.cap, strict.divisor) == ("uls", 8, 125)


def test_auto_takes_els_where_it_is_quieter_and_a_named_method_is_kept():
    comparison = compare(10_000, 8, 256, 1000, 4, cap=8)
    assert [comparison.pick(name).sampling.method for name in ("auto", "els", "uls")] == ["els", "els", "uls"]


def test_plan_shows_both_methods_and_a_plot(model_folder):
    result = leakgauge.plan(tiny.people([2, 3, 3, 30] * 10), user="Patient", model=model_folder)
    assert (result.data.records, result.data.users, result.guarantee.unit) == (380, 40, "user")
    assert result.methods["els"].candidate.sampling.cap == 3
    assert [cost.records_dropped for cost in result.methods.values()] == [270, 0]
    assert all(words in str(result) for words in ("270 (71%)", "ULS (chosen)", "against the cap", "\n32  "))


@pytest.mark.parametrize("method", ["els", "uls"])
def test_a_run_splits_gauges_and_attacks_users(method, model_folder, shared_control, monkeypatch):
    rows, seen = tiny.people([2, 3, 3, 12] * 100), {}
    for row in rows:
        row["text"] = f"{row['patient']} {row['text']}"

    def spy(real, first, *rest):
        if not {"training control", "training on canaries", "training baseline"} & {
            str(given) for given in rest
        }:
            seen[real.__name__] = first
        return real(first, *rest)

    for owner, name in ((tuning, "fit"), (queries, "noised_gain"), (queries, "noised_advantage")):
        monkeypatch.setattr(owner, name, partial(spy, getattr(owner, name)))
    options = {"model": model_folder, "tune": "full", "steps": 12, "batch_size": 200, "learning_rate": 0.02}
    options |= {
        "max_length": 12,
        "max_chunks": 2,
        "ladder": [30],
        "max_advantage": 1,
        "holdout": 0.5,
        "probes": 2,
    }
    result = leakgauge.run(rows, user="patient", method=method, public_count=True, out="run", **options)

    assert (result.verdict, result.guarantee.unit, result.trained + result.held_out) == ("pass", "user", 400)
    assert len(seen["fit"].sizes) == result.trained
    assert set(seen["fit"].sizes) == {2, 3, 12}
    assert len(seen["noised_gain"][0]) == result.held_out
    assert {tuple(map(len, sides)) for sides in seen["noised_advantage"]} == {
        (result.trained, result.held_out)
    }
    statement = json.loads((result.release / "guarantee.json").read_text())["guarantee"]
    assert (statement["unit"], statement["rungs"][0]["plan"]["method"]) == ("user", method)
    page = result.report.read_text()
    assert all(words in page for words in ("How people are protected", "training users", "Running total"))
    assert "P0003" not in result.report.with_suffix(".json").read_text()
    assert storage.read_json(result.report.with_suffix(".json"), type(result)) == result
