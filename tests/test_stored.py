"""Run folders, releases and a ledger that 0.4.0 wrote, elsewhere and with older libraries."""

import json
import shutil
import tarfile
from pathlib import Path

import pytest

import leakgauge
from leakgauge import LeakgaugeError, storage
from leakgauge.options import Gated
from leakgauge.privacy.census import Census
from leakgauge.session import ledger
from leakgauge.workflow import migration


@pytest.fixture
def repeat(monkeypatch):
    with tarfile.open(Path(__file__).with_name("stored") / "0.4.0.tar.xz") as archive:
        archive.extractall(filter="data")
    monkeypatch.setenv("XDG_STATE_HOME", str(Path("state").resolve()))

    def call(out, **changed):
        command, options = json.loads(Path("commands.json").read_text())[out]
        return getattr(leakgauge, command)("notes.csv", out=out, **options | changed)

    return call


def charges():
    return [(entry.ticket, entry.epsilon) for entry in ledger.entries()]


@pytest.mark.parametrize("out", ["proved", "users", "trained"])
def test_a_finished_folder_opens_verifies_and_repeats_with_no_new_charge(repeat, out):
    before, verified = charges(), leakgauge.verify(out)
    weights = storage.digests(Path(out, "release"), "**/*.safetensors")
    assert verified.verdict == "pass"
    if out != "trained":
        assert "<h1>Pass" in leakgauge.report(out).report.read_text()
    for _ in range(2):
        result = repeat(out)
        assert (result.guarantee, getattr(result, "verdict", "pass")) == (verified.guarantee, "pass")
    assert charges() == before
    assert storage.digests(Path(out, "release"), "**/*.safetensors") == weights
    assert leakgauge.verify(out).problems == ()
    assert leakgauge.verify(Path(out, "private/earlier/1/release"), verified.fingerprint).verdict == "pass"


def test_old_synthetic_text_opens_and_verifies_and_its_command_says_why_it_would_spend(repeat):
    before, files = charges(), storage.digests(Path("text/release"))
    assert "<h1>Pass" in leakgauge.report("text").report.read_text()
    with pytest.raises(LeakgaugeError, match=r"now made in another way.*--spend-again"):
        repeat("text")
    assert (leakgauge.verify("text").verdict, charges(), storage.digests(Path("text/release"))) == (
        "pass",
        before,
        files,
    )


@pytest.mark.parametrize(
    ("units", "expected"), [(1200, (0.25, 211, 9)), (4000, (0.4, 259, 12)), (20_000, (0.1, 474, 38))]
)
def test_an_old_folder_is_matched_by_the_defaults_of_its_day(units, expected):
    old = migration._with_old_defaults(Gated(), Census(units))
    assert (old.holdout, old.batch_size, old.steps) == expected


def test_an_interrupted_training_uses_its_charge(repeat):
    before = charges()
    assert repeat("interrupted").ledger.runs == 2  # with the other run on users
    assert charges() == before


def test_what_was_free_in_an_old_folder_stays_free(repeat):
    before = charges()
    assert repeat("users", max_advantage=0.8).verdict == "pass"
    assert charges() == before


@pytest.mark.parametrize("changed", [{"steps": 11}, {"learning_rate": 0.01}, {"max_length": 7}, {"seed": 1}])
def test_another_command_in_an_old_folder_stops_before_it_spends(repeat, changed):
    before = charges()
    with pytest.raises(LeakgaugeError, match="--spend-again"):
        repeat("trained", **changed)
    assert charges() == before
    assert json.loads(Path("trained/leakgauge.json").read_text()) == {"format_version": 1}


def test_an_interrupted_migration_goes_on(repeat, monkeypatch):
    before, real = charges(), migration._adopt

    def adopt(session, query, old):
        if query.name == "gauges 0":
            raise KeyboardInterrupt
        return real(session, query, old)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(migration, "_adopt", adopt)
        repeat("proved")
    assert (repeat("proved").verdict, charges()) == ("pass", before)


def test_other_weights_in_the_old_base_models_place_reuse_nothing(repeat):
    Path("base/model.safetensors").write_bytes(Path("proved/release/model/model.safetensors").read_bytes())
    with pytest.raises(LeakgaugeError, match="--spend-again"):
        repeat("trained")


def test_an_old_model_that_is_damaged_is_not_released(repeat):
    (path,) = Path("trained/private/stages").glob("model-*/model/*.safetensors")
    path.write_bytes(path.read_bytes()[:-9])
    with pytest.raises(LeakgaugeError, match="is damaged"):
        repeat("trained", spend_again=True)


def test_an_old_folder_repeats_beside_an_empty_ledger(repeat):
    shutil.rmtree("state")
    weights = storage.digests(Path("trained/release"), "**/*.safetensors")
    assert repeat("trained").ledger.runs == 1
    assert storage.digests(Path("trained/release"), "**/*.safetensors") == weights
