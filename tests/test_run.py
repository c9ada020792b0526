"""The commands, end to end on a tiny model."""

import html
import json
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
import tiny
import torch
import transformers
from peft import AutoPeftModelForCausalLM
from tiny import QUICK, RECORDS, SECRET

import leakgauge
from leakgauge import LeakgaugeError, storage
from leakgauge.auditing import extraction
from leakgauge.data.clinical import clinical_records
from leakgauge.data.shapes import load_records
from leakgauge.methods import scoring, setup, tuning
from leakgauge.privacy import queries
from leakgauge.privacy.randomness import SecretStream
from leakgauge.session.folder import open_run
from leakgauge.training.loop import Fitted
from leakgauge.training.recipe import Ordinary


@pytest.fixture
def copied(finished):
    options, _ = finished
    shutil.copytree(options["out"], "copy")
    return options | {"out": "copy", "spend_again": True}


def test_the_loop_stops_at_the_first_pass_and_charges_every_rung(finished):
    _, result = finished
    assert (result.verdict, result.chosen) == ("pass", 0)
    assert [trial.epsilon for trial in result.trials] == [None, 8]
    assert [rung.proved.epsilon for rung in result.guarantee.rungs] == [8, 2]
    assert result.guarantee.epsilon > 8.15
    assert result.trials[1].perplexity.high < result.base.perplexity.low
    assert result.trained + result.held_out == 1200
    assert "PASS" in str(result)


def test_the_release_is_the_audited_model_and_loads_in_plain_transformers(finished, model_folder):
    options, result = finished
    model = transformers.AutoModelForCausalLM.from_pretrained(result.release / "model")
    tokenizer = transformers.AutoTokenizer.from_pretrained(result.release / "model")
    assert model.get_input_embeddings().weight is model.get_output_embeddings().weight
    (split,) = options["out"].glob("private/stages/split-*/split.*")
    held_out = np.flatnonzero(scoring.load_file(split)["held_out"])
    data = load_records(RECORDS)
    texts = [text for _, text in sorted(zip(data.row_digests, data.records, strict=True))]
    ids = torch.tensor([tokenizer("<eos>" + texts[i]).input_ids[:16] for i in held_out])
    with torch.no_grad():
        perplexity = float(model(ids, labels=ids).loss.exp())
    assert perplexity == pytest.approx(result.trials[1].perplexity.value, rel=1e-3)


def test_private_things_stay_private(finished):
    options, result = finished
    assert (options["out"] / "private").stat().st_mode & 0o777 == 0o700
    assert len(list(options["out"].glob("private/**/model.safetensors"))) == 1  # none for the baseline
    for path in result.release.rglob("*.*"):
        assert SECRET.encode() not in path.read_bytes()
        assert b"<b>note" not in path.read_bytes()


def test_the_report_stands_alone_escapes_names_and_can_be_rebuilt(finished, copied):
    _, result = finished
    page = result.report.read_text()
    assert page.index("<h1>Pass") < page.index("acceptable zone") < page.index("proved ceiling")
    assert "&lt;b&gt;note" in page
    assert not any(mark in page for mark in ("<b>", "<script", 'href="http', "<img"))
    assert "src=" not in page.replace(html.escape(tiny.MARKUP), "")  # the purpose, shown as text
    assert f"&lt;b&gt;{SECRET}" in re.sub("<[^>]*>", "", page)  # the most exposed records
    assert SECRET not in result.report.with_suffix(".json").read_text() + str(result)
    assert storage.read_json(result.report.with_suffix(".json"), type(result)) == result
    Path("copy/private/report.html").unlink()
    assert leakgauge.report("copy").report.read_text() == page


def test_a_repeat_or_a_new_limit_trains_scores_and_draws_nothing(finished, copied, monkeypatch):
    for owner, name in (
        (tuning, "fit"),
        (scoring, "score_pair"),
        (extraction, "probe"),
        (SecretStream, "words"),
    ):
        monkeypatch.setattr(owner, name, None)
    assert leakgauge.run(RECORDS, **copied).trials == finished[1].trials
    assert not Path("copy/private/earlier").exists()
    assert not finished[1].evidence.specification.changes
    looser = leakgauge.run(RECORDS, **copied | {"max_advantage": 0.6})
    assert looser.verdict == "pass"
    assert "changed after training began (max_advantage)" in str(looser)
    assert "max_advantage was 0.5, and is 0.6" in (looser.release / "report.html").read_text()
    assert "changed after training" in (looser.release / "README.md").read_text()


def test_changed_data_reuses_nothing_but_the_positive_control(copied):
    before = set(Path("copy/private/stages").iterdir())
    leakgauge.run([{"<b>note</b>": "Another record."}, *RECORDS[1:]], **copied)
    added = set(Path("copy/private/stages").iterdir()) - before
    fresh, first = (
        [p for p in paths if not p.name.startswith(("control", "canaries", "rehearsal"))]
        for paths in (added, before)
    )
    assert len(fresh) == len(first)


def test_a_sweep_trains_every_rung(copied):
    result = leakgauge.run(RECORDS, **copied, sweep=True, no_baseline=True)
    assert [trial.epsilon for trial in result.trials] == [8, 2]
    assert result.verdict == "pass"


def test_no_rung_takes_its_batch_shapes_from_memory_that_private_records_have_used(copied, monkeypatch):
    """As on a GPU, whose free memory depends on the shapes that it has computed on."""
    used, budgets, real = [], [], tuning.Gradients

    def gradients(trainable, units, check, budget, private):
        used.append(1_000_000)
        budgets.append(budget)
        return real(trainable, units, check, budget, private)

    monkeypatch.setattr(tuning, "Gradients", gradients)
    monkeypatch.setattr(setup, "room_on", lambda *_: 8_000_000 - sum(used))
    leakgauge.run(RECORDS[:100], **copied | {"steps": 1}, sweep=True, no_baseline=True)
    assert 16 < budgets[0] == budgets[1] < 512


def test_an_idle_model_fails_and_the_earlier_release_is_withdrawn(copied):
    result = leakgauge.run(
        RECORDS, **copied | {"learning_rate": 1e-9, "steps": 1, "min_gain": 0.2}, no_baseline=True
    )
    assert (result.verdict, result.release, len(result.trials)) == ("fail", None, 2)
    assert "the usefulness check failed" in str(result)
    assert "--learning-rate" in str(result)
    assert not Path("copy/release").exists()
    assert Path("copy/private/earlier/1/release/model").exists()


def test_an_unaudited_release_does_not_inherit_an_earlier_verdict(copied):
    leakgauge.train(clinical_records(20, 0), model=copied["model"], out="copy", spend_again=True)
    assert Path("copy/release/model/adapter_config.json").exists()
    assert Path("copy/private/earlier/1/report.html").exists()
    with pytest.raises(LeakgaugeError, match="not the folder of a finished run"):
        leakgauge.report("copy")


def test_a_diverged_baseline_decides_nothing_but_a_diverged_model_is_refused(copied, monkeypatch):
    def diverge(gradients, *_):
        next(iter(gradients.trainable.spans)).data.fill_(torch.nan)
        return Fitted(1.0, ())

    monkeypatch.setattr(tuning, "fit", diverge)
    shutil.rmtree(next(Path("copy/private/stages").glob("baseline-*")))
    result = leakgauge.run(RECORDS, **copied)
    assert result.verdict == "pass"
    assert result.baseline.perplexity.value > 1e40
    with pytest.raises(LeakgaugeError, match="diverged"):
        leakgauge.train(clinical_records(20, 0), model=copied["model"], tune="full", out="other")


def test_a_trainer_that_leaks_is_caught_and_blocked(model_folder, monkeypatch):
    real = tuning.fit
    plain = Ordinary(batch_size=50, steps=500, seed=0)

    def fit(gradients, plan, rate, label, *rest):
        return real(gradients, *((plain, 0.01) if "epsilon" in label else (plan, rate)), label, *rest)

    monkeypatch.setattr(tuning, "fit", fit)
    generator = np.random.default_rng(0)
    secrets = ["".join(generator.choice(list("QXZJKVWY0123456789"), 8)) for _ in range(500)]
    options = QUICK | {"model": model_folder, "no_baseline": True, "public_count": True}
    result = leakgauge.run(secrets, **options | {"ladder": (8, 1), "batch_size": 2, "steps": 2})
    assert (result.verdict, result.release) == ("fail", None)
    assert result.trials[0].gates.contradicts_proof
    assert "better than the proof allows" in str(result)


@pytest.mark.parametrize(
    ("options", "cut"),
    [({"tune": "lora"}, 1), ({"tune": "lora"}, 10), ({}, 10), ({"user": "patient", "method": "els"}, 10)],
)
def test_a_trainer_with_a_tenth_of_the_noise_is_caught_by_canaries(options, cut, model_folder, monkeypatch):
    real = SecretStream.normals
    monkeypatch.setattr(SecretStream, "normals", lambda *args: real(*args) / cut)
    readings = iter([0, 0.4])  # both gates pass
    monkeypatch.setattr(queries, "_noised", lambda *_: next(readings))
    options = (
        QUICK | options | {"ladder": [4], "max_advantage": 0.9, "public_count": True, "no_baseline": True}
    )
    result = leakgauge.run(
        tiny.people([2] * 200), model=model_folder, record_level="user" not in options, **options
    )
    assert (result.verdict, bool(result.release)) == (("pass", True) if cut == 1 else ("fail", False))
    assert result.checks.canaries.refuted == (cut > 1)
    assert ("better than the proof allows" in str(result)) == (cut > 1)


def test_the_controls_ran_and_no_canary_reached_the_release(finished):
    _, result = finished
    assert result.checks.positive_control.detected
    assert result.checks.canaries.epsilon.at_least < result.checks.canaries.claim.epsilon == 8
    assert {"combined", "transferred", "wbc"} < set(result.trials[1].attacks)
    assert result.checks.extraction["recitation"].members.tried > 0.9 * result.audited_members  # less copies
    assert transformers.AutoConfig.from_pretrained(result.release / "model").vocab_size == tiny.VOCABULARY
    assert len(transformers.AutoTokenizer.from_pretrained(result.release / "model")) == tiny.VOCABULARY


def test_train_gives_an_adapter_for_plain_peft_and_a_seed_does_not_fix_its_noise(model_folder):
    chats = [
        {"messages": [{"role": "user", "content": "Who?"}, {"role": "assistant", "content": text}]}
        for text in clinical_records(40, 0)
    ]
    a, b = (
        leakgauge.train(chats, model=model_folder, steps=2, seed=1, public_count=True, out=out)
        for out in "ab"
    )
    assert a.guarantee == b.guarantee
    assert 7.9 < a.guarantee.epsilon <= 8
    assert len({(result.model / "adapter_model.safetensors").read_bytes() for result in (a, b)}) == 2
    model = AutoPeftModelForCausalLM.from_pretrained(a.model)
    assert all(parameter.any() for name, parameter in model.named_parameters() if "lora_B" in name)
    assert transformers.AutoTokenizer.from_pretrained(a.model).chat_template


def test_an_ordinary_fine_tune_is_never_released(model_folder):
    result = leakgauge.train(clinical_records(20, 0), model=model_folder, no_privacy=True, out="a")
    assert result.guarantee is None
    assert result.model.is_relative_to(Path("a/private").resolve())
    assert not Path("a/release").exists()


def test_plan_writes_nothing_and_says_what_was_cut(model_folder):
    result = leakgauge.plan(clinical_records(50, 0), model=model_folder, max_length=8, max_chunks=1)
    assert (result.data.records, result.data.records_cut) == (50, 50)
    assert "cut 50 of 50 records" in str(result)
    assert 0 < result.least_seconds <= result.most_seconds
    assert not list(Path().iterdir())


def test_the_demo_sets_its_figures_beside_the_papers(model_folder, monkeypatch):
    monkeypatch.setattr(queries, "_noised", lambda value, _: value)  # a rare high reading ends the ladder
    result = leakgauge.demo(model=model_folder, records=60, steps=2, probes=2)
    assert [trial.epsilon for trial in result.trials] == [None, 8, 2, 0.5]
    assert [row.name for row in result.paper] == ["epsilon 8", "epsilon 2", "epsilon 0.5", "base model"]
    ratio = result.trials[0].general_perplexity.value / result.trials[1].general_perplexity.value
    assert result.paper[0].general_utility_gain == pytest.approx(ratio - 1)
    assert "71.5%" in str(result)
    assert "71.5%" in result.report.read_text()


def test_a_folder_that_is_busy_foreign_or_newer_is_refused_untouched():
    with open_run(Path("a")), pytest.raises(LeakgaugeError, match="another"), open_run(Path("a")):
        pass
    Path("a/leakgauge.json").write_text(json.dumps({"format_version": 99}))
    with pytest.raises(LeakgaugeError, match="newer"), open_run(Path("a")):
        pass
    with pytest.raises(LeakgaugeError, match="did not write"), open_run(Path()):
        pass
    assert list(Path().iterdir()) == [Path("a")]


def test_an_interrupted_stage_is_built_again():
    def crash(stage):
        (stage / "half").touch()
        raise KeyboardInterrupt

    with open_run(Path("a")) as folder:
        with pytest.raises(KeyboardInterrupt):
            folder.stage("s", {}, crash)
        built = folder.stage("s", {}, lambda stage: (stage / "whole").touch())
    assert {path.name for path in built.iterdir()} == {"whole", "digests.json"}


def test_the_quick_demo_releases_a_classifier(encoder_folder):
    result = leakgauge.demo(
        quick=True, model=encoder_folder, records=600, max_advantage=0.9, canary_count=100
    )
    assert (result.evidence.specification.policy.product, len(result.classes)) == ("classifier", 5)
    assert "Generated clinical records" in result.report.read_text()
