"""Text that noised statistics steer, with no tuned model."""

import json
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import tiny

import leakgauge
from leakgauge.data.shapes import load_records
from leakgauge.methods import tuning
from leakgauge.methods.synthesis import judge, statistics
from leakgauge.privacy import queries
from leakgauge.release.evidence import Evidence
from leakgauge.session import ledger

LABELS = np.arange(2400) % 4 == 0
ROWS = [{"text": text, "y": "ab"[int(label)]} for text, label in zip(tiny.about(LABELS), LABELS, strict=True)]


@pytest.fixture
def options(model_folder, monkeypatch):
    monkeypatch.setattr(tuning, "fit", None)
    return {"model": model_folder, "encoder": "none", "count": 200, "max_length": 32, "max_advantage": 0.3}


def test_the_text_carries_the_labels_and_the_lengths_and_its_release_verifies(options, monkeypatch):
    read, real = [], statistics.read_statistics
    monkeypatch.setattr(
        statistics, "read_statistics", lambda units, *rest: read.append(len(units)) or real(units, *rest)
    )
    result = leakgauge.synthesize(ROWS, label="y", **options | {"encoder": options["model"]})
    assert (result.verdict, result.trials, result.guarantee.rungs, read[-1]) == (
        "pass",
        (),
        (),
        result.run.trained,
    )
    noised, exact = result.run.evidence.evaluation.text.accuracies, result.utility.accuracy
    assert exact.synthetic.value > 0.9
    assert (noised.released, noised.commonest_label) == pytest.approx((exact.synthetic.value, 0.75), abs=0.15)
    assert Counter(row["y"] for row in load_records(result.synthetic).rows)["b"] == pytest.approx(50, abs=20)
    assert result.utility.synthetic.words[1] == pytest.approx(8, abs=2)
    assert leakgauge.verify(result.release).problems == ()
    assert [entry.epsilon for entry in ledger.entries()] == pytest.approx([0.15, 7.83], abs=0.03)
    assert leakgauge.report(result.report.parents[1]).report.read_text().count("Tokens by label") == 1


def test_text_with_shuffled_labels_does_not_pass(options):
    shuffled = np.random.default_rng(0).permutation([row["y"] for row in ROWS])
    result = leakgauge.synthesize(
        [row | {"y": y} for row, y in zip(ROWS, shuffled.tolist(), strict=True)], label="y", **options
    )
    (gate,) = result.run.evidence.evaluation.gates
    assert (gate.privacy, gate.utility, result.release) == ("pass", "fail", None)


def test_text_that_is_no_better_than_one_could_have_without_the_data_does_not_pass(options, monkeypatch):
    known = [judge.Labelled(row["text"], row["y"]) for row in ROWS]
    monkeypatch.setattr(judge, "text_without_data", lambda *_: known)
    assert leakgauge.synthesize(ROWS, label="y", **options).run.evidence.evaluation.gates[0].utility == "fail"


def test_text_without_labels_passes_by_its_loss_and_only_while_it_is_steered(options, monkeypatch):
    monkeypatch.setattr("leakgauge.methods.synthesis.queries._MOST_RECORDS", 1000)  # as with a large file
    rows = [{"text": row["text"], "who": index // 2} for index, row in enumerate(ROWS)]
    result = leakgauge.synthesize(rows, user="who", **options)
    assert (result.verdict, result.guarantee.unit) == ("pass", "user")
    monkeypatch.setattr(
        queries, "noised_sum", lambda rows, noise: queries.blurred(np.zeros(rows.shape[1]), noise)
    )
    assert (
        leakgauge.synthesize(rows, user="who", out="blind", **options)
        .run.evidence.evaluation.gates[0]
        .utility
        == "fail"
    )


def test_without_the_noise_the_gate_the_text_audit_and_the_echo_all_find_the_leak(options, monkeypatch):
    """Each record has its own label and its own words, so that nothing but the noise protects it."""
    generator, tokenizer = np.random.default_rng(0), tiny.tokenizer()
    words = sorted(
        piece[1:]
        for piece in tokenizer.get_vocab()
        if piece[0] == "Ġ" and piece[1:].isascii() and piece[1:].isalpha()
    )
    rows = [{"text": " ".join(generator.choice(words, 6, False)), "y": str(i)} for i in range(480)]
    real = statistics.read_wording
    monkeypatch.setattr(queries, "blurred", lambda values, _: values)
    monkeypatch.setattr(
        statistics, "read_wording", lambda *args: real(*args[:-1], lambda *asked: (args[-1](*asked)[0], 0))
    )
    options |= {
        "labels": [row["y"] for row in rows],
        "count": 1000,
        "holdout": 0.5,
        "max_advantage": 0.5,
        "reference_models": 2,
    }
    result = leakgauge.synthesize(rows, label="y", echo=True, canary_words=4, **options)
    assert (result.verdict, result.release, result.run.evidence.evaluation.gates[0].privacy) == (
        "fail",
        None,
        "fail",
    )
    assert result.audit.leak_detected and result.echo.leak_detected


def test_the_text_is_written_at_the_least_blur_that_meets_the_limit(options, monkeypatch):
    readings = iter([0.3, 0.28, 0.1, 0.05])
    monkeypatch.setattr(queries, "noised_advantage", lambda *_: next(readings))
    result = leakgauge.synthesize(ROWS, label="y", **options | {"count": 60})
    evaluation = leakgauge.storage.read_json(result.release / "report.json", Evidence).evaluation
    assert (evaluation.text.blur, evaluation.gates[0].advantage.value) == (1.9, 0.1)
    statement = json.loads(Path(result.release, "guarantee.json").read_text())["guarantee"]
    assert [spend["event"]["steps"] for spend in statement["spends"] if spend["name"] == "gauges"] == [5]


@pytest.mark.parametrize("device", tiny.DEVICES)
@pytest.mark.parametrize("shape", ["completion", "messages"])
def test_every_record_has_the_inputs_shape(shape, device, options):
    pairs = [(row["text"][:9], row["text"][9:]) for row in ROWS[:600]]
    rows = [
        {"prompt": asked, "completion": said}
        if shape == "completion"
        else {"messages": [{"role": "user", "content": asked}, {"role": "assistant", "content": said}]}
        for asked, said in pairs
    ]
    result = leakgauge.synthesize(rows, **options | {"count": 20, "max_length": 64, "device": device})
    written = load_records(result.synthetic)
    assert (written.shape, len(written.records)) == (load_records(rows).shape, 20)
