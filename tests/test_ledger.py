import json
import shutil
import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest
import tiny

import leakgauge
from leakgauge import LeakgaugeError
from leakgauge.data.clinical import clinical_records
from leakgauge.data.shapes import load_records
from leakgauge.methods import tuning
from leakgauge.privacy import queries
from leakgauge.session.ledger import Ledger
from leakgauge.session.ledger_file import entries

TEXTS = clinical_records(60, 0)


@pytest.fixture
def train(model_folder):
    def call(out, data=TEXTS, **options):
        defaults = {"model": model_folder, "epsilon": 2, "steps": 1, "max_length": 8, "max_chunks": 1}
        return leakgauge.train(data, out=out, **defaults | options)

    return call


def total(data=TEXTS):
    return Ledger(load_records(data).digest, None, "record", None, len(data)).spent()


def test_runs_add_up_across_folders_formats_and_row_orders(train):
    first = train("a")
    pd.DataFrame({"Text": TEXTS[::-1]}).to_csv("notes.csv", sep=";")
    second = train("b", "notes.csv", epsilon=1, max_length=6)
    assert first.ledger.epsilon == pytest.approx(first.guarantee.epsilon)
    assert second.ledger.epsilon == pytest.approx(first.guarantee.epsilon + second.guarantee.epsilon)
    assert (second.ledger.runs, second.ledger.delta) == (2, pytest.approx(2e-7))
    assert "Running total for this data set: epsilon 3" in str(second)
    assert train("c", clinical_records(60, 1)).ledger.runs == 1


def test_a_repeat_is_free_even_when_moved_or_at_the_budget(train):
    first = train("a", budget=2)
    Path("a").rename("moved")
    assert train("moved", budget=2).ledger == first.ledger


def test_a_run_past_the_budget_is_refused_and_spends_nothing(train):
    before = train("a").ledger
    for out in ("b", "a"):
        with pytest.raises(LeakgaugeError, match=r"--budget 3 would be passed.* 1 run"):
            train(out, epsilon=1.5, budget=3)
    assert total() == before
    assert not Path("b").exists()
    assert train("b", epsilon=1, budget=3).ledger.epsilon <= 3


def test_a_ladder_is_held_to_the_budget_by_its_total(model_folder):
    with pytest.raises(LeakgaugeError, match="would be passed"):
        leakgauge.run(TEXTS, model=model_folder, ladder=(2, 1.9), budget=2.1, public_count=True)
    assert total().epsilon == 0


def test_a_run_is_charged_before_it_trains_and_once_if_interrupted(train, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(tuning, "fit", interrupt)
        train("a")
    charged = total()
    assert charged.epsilon == pytest.approx(2, abs=0.01)
    assert train("a").ledger == charged


@pytest.mark.parametrize(("pattern", "extra"), [("model-*", 1.9), ("census-*", 0.1)])
def test_a_result_that_is_drawn_again_is_charged_again(train, pattern, extra):
    before = train("a").ledger.epsilon
    shutil.rmtree(next(Path("a/private/stages").glob(pattern)))
    with pytest.raises(LeakgaugeError, match=r"was drawn before.*--spend-again"):
        train("a")
    assert total().epsilon == before
    assert train("a", spend_again=True).ledger.epsilon >= before + extra - 0.01


@pytest.fixture
def no_count_noise(monkeypatch):
    """Every draw of a count then gives the same answer, as rounding and thresholds often make it."""
    monkeypatch.setattr(queries, "_noised", lambda value, _: value)


def test_a_count_that_is_drawn_again_is_charged_even_if_it_comes_out_the_same(train, no_count_noise):
    before = train("a").ledger.epsilon
    shutil.rmtree(next(Path("a/private/stages").glob("census-*")))
    for _ in range(2):
        assert train("a", spend_again=True).ledger.epsilon == pytest.approx(before + 0.1)


def test_each_fruitless_selection_of_labels_is_charged(model_folder):
    rows = [{"text": f"note {index}", "label": str(index)} for index in range(400)]
    options = {"model": model_folder, "label": "label", "public_count": True, "max_advantage": 0.9}
    assert "400 of the 400 labels" in str(leakgauge.plan(rows, **options))
    options |= {"encoder": "none", "out": "a"}
    totals = []
    for _ in range(3):
        with pytest.raises(LeakgaugeError, match="no label is common enough"):
            leakgauge.synthesize(rows, spend_again=True, **options)
        totals.append(sum(entry.epsilon for entry in entries()))
        shutil.rmtree(next(Path("a/private/stages").glob("labels-*")))
    assert totals[0] > 0
    assert totals == pytest.approx([totals[0] * draws for draws in (1, 2, 3)])


def test_a_redrawn_model_that_the_budget_cannot_pay_for_is_never_released(train):
    released = (train("a").model / "adapter_model.safetensors").read_bytes()
    shutil.rmtree(next(Path("a/private/stages").glob("model-*")))
    for _ in range(2):
        with pytest.raises(LeakgaugeError, match="would be passed"):
            train("a", budget=3, spend_again=True)
    assert Path("a/release/model/adapter_model.safetensors").read_bytes() == released


def test_a_name_joins_versions_and_brings_their_earlier_runs(train):
    train("a")
    train("b", dataset="Ward 3")
    assert train("c", clinical_records(60, 1), dataset="ward 3").ledger.runs == 3
    assert total().runs == 3


def test_runs_for_another_unit_are_never_counted_as_protecting_this_one(train):
    rows = tiny.people([3] * 20)
    train("a", rows, record_level=True)
    with pytest.raises(LeakgaugeError, match="protected another unit"):
        train("b", rows, user="patient", budget=100)
    result = train("b", rows, user="patient")
    assert (result.ledger.runs, result.ledger.other_runs) == (1, 1)
    assert "no total covers them" in str(result)


def test_reports_and_plans_show_the_present_total(train, model_folder, shared_control):
    result = leakgauge.run(TEXTS, model=model_folder, out="a", steps=1, ladder=[1], no_baseline=True)
    assert "over 1 run(s)" in result.report.read_text()
    train("b")
    assert "over 2 run(s)" in leakgauge.report("a").report.read_text()
    planned = leakgauge.plan(TEXTS, model=model_folder, budget=9)
    assert planned.ledger.runs == total().runs == 2
    assert "would be refused" in str(planned)


def test_plans_and_ordinary_training_leave_no_trace(train, model_folder, state):
    leakgauge.plan(TEXTS, model=model_folder)
    assert train("a", no_privacy=True, epsilon=None).ledger is None
    assert not state.exists()


def test_the_ledger_is_private_and_confirms_no_guess(train, state):
    train("a")
    assert state.stat().st_mode & 0o777 == 0o700
    assert load_records(TEXTS).digest not in (state / "ledger.json").read_text()


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("ledger.json", "{", "damaged"),
        ("ledger.json", json.dumps({"format_version": 3}), "newer"),
        ("key", None, "key is missing"),
        ("key", "", "key is missing"),
    ],
)
def test_a_ledger_that_cannot_be_read_stops_the_run_and_is_kept(train, state, name, content, cause):
    train("a")
    (state / name).unlink() if content is None else (state / name).write_text(content)
    before = (state / "ledger.json").read_text()
    with pytest.raises(LeakgaugeError, match=cause):
        train("b")
    assert (state / "ledger.json").read_text() == before


RACER = """
import pathlib, sys, time
from leakgauge.session import ledger
write = ledger.write
ledger.write = lambda *given: (time.sleep(0.3), write(*given))  # time for all to check, but for the lock
print(flush=True)
sys.stdin.read()
ledger.Ledger("data", None, "record", 5).charge(sys.argv[1], "models", (2, 1e-7), pathlib.Path())
"""


def test_runs_at_once_cannot_all_slip_under_the_budget():
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    racers = [subprocess.Popen([sys.executable, "-c", RACER, str(n)], **pipes) for n in range(4)]
    for racer in racers:
        racer.stdout.readline()
    for racer in racers:
        racer.stdin.close()
    assert sorted(b"would be passed" in racer.stderr.read() for racer in racers) == [False, False, True, True]
    assert sorted(racer.wait() for racer in racers) == [0, 0, 1, 1]
    assert Ledger("data", None, "record", None).spent().epsilon == 4


@pytest.mark.parametrize(
    ("out", "edited"),
    [("a", [text.upper() for text in TEXTS]), ("b", [*TEXTS[3:], "A corrected note"]), ("b", TEXTS[::2])],
)
def test_the_budget_holds_after_an_edit(train, out, edited):
    train("a", budget=3)
    with pytest.raises(LeakgaugeError, match="--budget 3 would be passed"):
        train(out, edited, budget=3, spend_again=True)
    assert train(out, edited, spend_again=True, budget=9).ledger.runs == 2


def test_another_key_is_refused(train, state):
    train("a")
    (state / "key").write_text("0" * 64)
    with pytest.raises(LeakgaugeError, match="not the key"):
        train("b")


def test_a_delta_that_promises_nothing_is_refused_alone_and_under_a_budget_in_total(train):
    with pytest.raises(LeakgaugeError, match=r"delta 0\.01 promises nothing to 100 records"):
        train("a", clinical_records(100, 3), delta=0.01)
    assert "promise nothing" not in str(train("a", delta=0.01, budget=99))
    with pytest.raises(LeakgaugeError, match=r"delta 0\.02 for all runs"):
        train("b", delta=0.01, budget=99)
    train("c", clinical_records(60, 8), delta=0.01)
    assert "together promise nothing" in str(train("d", clinical_records(60, 8), delta=0.01))
