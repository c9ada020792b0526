"""`synthesize`, end to end on a tiny model."""

import csv
import math
import shutil
from collections import Counter
from pathlib import Path

import pytest
import tiny
import torch
from hypothesis import given
from hypothesis import strategies as st

import leakgauge
from leakgauge import LeakgaugeError, UsageError
from leakgauge.auditing.text.canaries import at_perplexity, likelihoods
from leakgauge.data.cells import ALPACA, SHAREGPT, cells_of
from leakgauge.data.labelled import Labelled, flatten, unflatten
from leakgauge.data.read import Hints
from leakgauge.data.records import Chat, Completion, Message
from leakgauge.data.shapes import load_records
from leakgauge.data.table import Format
from leakgauge.data.write import write_rows
from leakgauge.methods import generation, scoring, tuning
from leakgauge.methods.setup import open_setup
from leakgauge.models.encode import encode
from leakgauge.models.utility_classifier import tuned_classifier
from leakgauge.options import Synthesis
from leakgauge.privacy import accounting
from leakgauge.privacy.randomness import SecretStream
from leakgauge.session import ledger
from leakgauge.session.folder import open_run
from leakgauge.workflow.audits.game import outline

CHAT = Chat((Message("system", "Be kind"), Message("user", "Hi\n\nthere"), Message("assistant", "Hello")))


def test_the_release_is_text_in_the_inputs_format_and_the_labels_are_paid_for(synthesized):
    _, result = synthesized
    header, *rows = csv.reader(result.synthetic.open(encoding="utf-8-sig", newline=""), delimiter=";")
    assert (result.verdict, result.synthetic, len(rows)) == ("pass", result.release / "synthetic.csv", 60)
    assert header == ["<i>Ward</i>", "Note"]
    counts = Counter(label for label, _ in rows)
    assert set(counts) == {tiny.MARKUP, "b"}  # not the label that one record alone has
    assert counts["b"] == pytest.approx(40, abs=12)
    guarantee = result.guarantee
    composed = [spend.event for spend in guarantee.spends if spend.name != "count"]
    assert guarantee.labels.spend.event in composed and len(composed) > 8
    assert guarantee.epsilon == pytest.approx(
        accounting.epsilon(composed, 0.94e-7) + guarantee.count.epsilon, rel=1e-3
    )
    assert result.run.ledger.epsilon == pytest.approx(guarantee.epsilon)
    assert not (result.release / "model").exists()
    assert result.utility.accuracy and result.utility.synthetic.distance > result.utility.real.distance
    assert "Text audit" in str(result)


def test_nothing_planted_in_records_ids_or_file_names_is_released(synthesized):
    options, result = synthesized
    assert tiny.SECRET in options["data"].name and tiny.SECRET in options["data"].read_text()
    for path in result.release.iterdir():
        assert tiny.SECRET.lower().encode() not in path.read_bytes().lower()


def test_more_text_costs_no_training_and_no_epsilon(synthesized, monkeypatch):
    options, first = synthesized
    shutil.copytree(options["out"], "copy")
    assert leakgauge.report("copy").report.read_text() == first.report.read_text()
    monkeypatch.setattr(tuning, "fit", None)
    monkeypatch.setattr(SecretStream, "words", None)
    result = leakgauge.synthesize(**options | {"out": "copy", "count": 7})
    assert (result.records, result.guarantee, result.run.ledger.runs) == (7, first.guarantee, 1)
    assert result.run.evidence.evaluation == first.run.evidence.evaluation  # the generator is judged once
    with pytest.raises(LeakgaugeError, match=r"changed since its last run: --temperature\."):
        leakgauge.synthesize(**options | {"out": "copy", "temperature": 9})


def test_an_ordinary_pipeline_echoes_its_canaries_and_releases_nothing(model_folder, monkeypatch):
    words = torch.randint(0, 26, (200, 4, 2), generator=torch.Generator().manual_seed(0)).tolist()
    rows = [
        {"text": " ".join(chr(65 + a) + chr(65 + b) for a, b in row), "y": i % 2}
        for i, row in enumerate(words)
    ]
    rows += [{"text": f"no {i}", "y": 0} for i in range(70)]
    options = {
        "model": model_folder,
        "label": "y",
        "echo": True,
        "reference_models": 2,
        "repeats": 8,
        "tune": "full",
    }
    options |= {
        "steps": 150,
        "batch_size": 16,
        "learning_rate": 0.03,
        "max_length": 20,
        "count": 500,
        "holdout": 0.1,
    }
    options |= {"encoder": "none", "template": "{label}"}
    cost = leakgauge.plan(rows, **options).synthesis
    assert (cost.echo_models, cost.echo_canaries, cost.records) == (3, 100, 500)
    result = leakgauge.synthesize(rows, no_privacy=True, **options)
    assert (result.verdict, result.guarantee, result.release) == ("fail", None, None)
    assert not Path("leakgauge-run-synthetic/release").exists()
    assert min(result.echo.attacks[name].auc.low for name in ("model", "rare_ngrams")) > 0.6
    assert {row["y"] for row in load_records(result.synthetic).rows} == {0, 1}
    monkeypatch.setattr(tuning, "fit", None)
    monkeypatch.setattr(generation, "sample", None)
    assert leakgauge.synthesize(rows, no_privacy=True, **options).echo == result.echo


def test_holding_records_out_leaves_fewer_canaries_and_no_error_after_the_charge():
    records = [Labelled(f"a note of case {i}", "") for i in range(180)]
    with pytest.raises(LeakgaugeError, match="100 canaries need"):
        outline(records, Synthesis(echo=True))
    assert outline(records, Synthesis(echo=True), or_fewer=True).count == 90


def test_a_user_has_one_vote_however_many_records(model_folder):
    rows = [{"who": i // 300, "y": "a", "text": f"note {i}"} for i in range(300 * 12)]
    with pytest.raises(LeakgaugeError, match=r"no label is common enough.*--labels"):
        leakgauge.synthesize(
            rows, user="who", label="y", model=model_folder, encoder="none", public_count=True
        )
    assert not ledger.entries()


@given(st.dictionaries(st.text(max_size=2), st.floats(0, 1e6), min_size=1), st.integers(1, 10_000))
def test_shares_add_up(counts, total):
    found = generation.shares(counts, total)
    assert sum(found.values()) == total
    assert all(abs(found[k] - total * v / sum(counts.values())) <= 1 for k, v in counts.items() if v)


@pytest.mark.parametrize("shape", ["text", "prompt and completion", "messages"])
def test_every_sample_has_the_inputs_shape_even_from_a_model_that_knows_none(shape, model_folder):
    setup = open_setup(Synthesis(model=model_folder, max_length=24))
    with open_run(Path("a")) as folder:
        corpus = generation.corpus(
            folder, setup, setup.options, scoring.Tuned(str(model_folder), ""), {"x": 4, "": 2}, shape
        )
    assert [record.label for record in corpus] == ["x", "", "x", "x", "", "x"]
    kind = {"text": str, "prompt and completion": Completion, "messages": Chat}[shape]
    assert all(isinstance(unflatten(record.text, shape), kind) for record in corpus)


@pytest.mark.parametrize("suffix", [".csv", ".tsv", ".jsonl", ".json", ".parquet", ".xlsx"])
@pytest.mark.parametrize(
    ("record", "keys"),
    [
        ('Café, "so";\n- one\tmore', ("text",)),
        (Completion("Q:\n", " A"), ("prompt", "completion")),
        (CHAT, ("messages",)),
        (CHAT, SHAREGPT),
        (Chat(CHAT.messages[1:]), ALPACA),
    ],
)
def test_what_is_written_reads_back(record, keys, suffix):
    shape = {str: "text", Completion: "prompt and completion", Chat: "messages"}[type(record)]
    row = dict(zip(keys, cells_of(unflatten(flatten(record), shape), keys), strict=True))
    path = write_rows(Path("a"), [row] * 2, Format(suffix, "\t" if suffix == ".tsv" else ";", header=True))
    assert load_records(path).records == [record] * 2


def test_a_generated_formula_stays_text():
    texts = ["=1+1", " @SUM(A1)", "-2+3", "+cmd|x", "a,=1", "a;-B(1)", "a\n=1", "-5", "a - b, -5 mg"]
    rows, header = [{"1": text} for text in texts], Hints(header=False)
    path = write_rows(Path("a"), rows, Format(".csv"))
    guarded = [*(f"'{text}" for text in texts[:4]), "a,'=1", "a;'-B(1)", "a\n'=1", *texts[-2:]]
    assert [cell for (cell,) in csv.reader(path.open(newline=""))] == guarded
    path = write_rows(Path("a"), rows, Format(".xlsx"))
    assert load_records(path, hints=header).records == [
        text.strip() for text in texts
    ]  # a formula would read as 0


@pytest.mark.parametrize("prefix", ["", "the patient"])
def test_sampled_canaries_lie_in_their_band_and_the_search_ends(prefix, model_folder):
    setup = open_setup(Synthesis(model=model_folder))
    model, starts = setup.load_base(), [Labelled(prefix, label) for label in "ab" * 40]
    made = at_perplexity(model, setup.base, starts, 20, 5, 600, "{label}:", 0)
    assert len({canary.text for canary in made}) == 20
    examples = encode([canary.prompted("{label}:") for canary in made], setup.base.tokenizer, 160)
    for canary, example in zip(made, examples, strict=True):
        assert canary.text.startswith(prefix) and len(canary.text.split()) == 5
        ids = torch.tensor(example.ids, dtype=torch.long)[None]
        with torch.no_grad():
            output = model(ids, labels=ids.masked_fill(~torch.tensor(example.scored), -100))
        assert 540 <= math.exp(output.loss) <= 660
    halved = (output.logits[0, :-1] / 2).log_softmax(-1).gather(1, ids[0, 1:, None])[example.scored[1:]]
    assert likelihoods(model, examples)[-1] == pytest.approx(float(halved.sum()), rel=1e-4)
    with pytest.raises(LeakgaugeError, match=r"only 0 of 20.*--canary-perplexity"):
        at_perplexity(model, setup.base, starts, 20, 5, 1e8, "{label}:", 0)


def test_a_tuned_classifier_learns(model_folder, monkeypatch):
    monkeypatch.setattr("leakgauge.models.utility_classifier._RATE", 0.01)
    train = [Labelled("hot", "a"), Labelled("very cold", "b")] * 300
    assert tuned_classifier(str(model_folder), torch.device("cpu"), train, ["very cold", "hot"]) == ["b", "a"]


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"labels": "a,b"}, "--labels needs --label"),
        ({"label": "y", "template": "x"}, "should hold {label}"),
        ({"repeats": 3}, "--repeats needs --echo"),
        ({"echo": True, "canary_kind": "rare"}, "does not go with"),
        ({"echo": True, "canary_label": "artificial"}, "needs --label"),
        ({"top_p": 0}, "--top-p"),
        ({}, "would be released with the text"),
    ],
)
def test_bad_options_are_refused_before_any_work(options, cause):
    Path("a.csv").write_text("Dying\nhe slept well all night\n")
    with pytest.raises(UsageError, match=cause):
        leakgauge.synthesize("a.csv", **options)
