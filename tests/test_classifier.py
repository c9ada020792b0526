"""Classifiers: their gradients, their noised head, a whole run, and the audit."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import tiny
import torch
import transformers

import leakgauge
from leakgauge import LeakgaugeError, UsageError
from leakgauge.methods.classifier import start
from leakgauge.methods.classifier.queries import design_classifier
from leakgauge.methods.setup import open_setup
from leakgauge.methods.synthesis.features import Corpus
from leakgauge.methods.tuning import checked_gradients, fit_model
from leakgauge.models.classifier import class_logits
from leakgauge.models.tasks import encode_labelled, labelled_example
from leakgauge.options import Run
from leakgauge.privacy import queries
from leakgauge.privacy.census import Census
from leakgauge.privacy.guarantee import price
from leakgauge.privacy.mechanism import clipped_sum
from leakgauge.session import ledger
from leakgauge.training.gradients import classifier
from leakgauge.training.recipe import Ordinary, Recipe

USERS = [
    [labelled_example(each.inputs.tolist(), len(each.ids) % 2) for each in tiny.examples(lengths, seed)]
    for seed, lengths in enumerate([[3], [9], [9], [8], [30, 4, 12], [150], [17], [5, 5]])
]


def setup_for(folder, **options):
    return open_setup(Run(model=folder, task="classify", label="label", precision="fp32", **options))


def oracle(subject, records):
    """From transformers' own loss."""
    ids = (torch.tensor(each.ids, dtype=torch.long, device=subject.network.device)[None] for each in records)
    loss = sum(subject.network(input_ids=own[:, :-1], labels=own[:, -1]).loss for own in ids) / len(records)
    return torch.cat(
        [g.flatten() for g in torch.autograd.grad(loss, list(subject.spans), materialize_grads=True)]
    )


def clipped(own, subject, users):
    total = subject.new_gradient()
    clipped_sum(tiny.whole(gradients := checked_gradients(own, subject, users, True)), 0.01, total)
    return total, gradients.check


def subject_of(own):
    subject = own.trainable(own.load_base())
    for weight in (weight for weight in subject.spans if not weight.any()):
        weight.data.normal_(0, 0.05)
    return subject


@pytest.mark.parametrize("device", tiny.DEVICES)
@pytest.mark.parametrize("tune", ["lora", "full"])
@pytest.mark.parametrize(
    ("architecture", "pooled"), [*((name, True) for name in tiny.ENCODERS), ("bert", False)]
)
def test_an_encoders_clipped_sum_is_the_oracles(architecture, pooled, tune, device):
    own = setup_for(tiny.save_encoder(architecture, "encoder"), tune=tune, device=device)
    own = replace(own, base=replace(own.base, pooled=pooled))
    total, check = clipped(own, subject := subject_of(own), USERS)
    expected = sum(0.01 * torch.nn.functional.normalize(oracle(subject, records), dim=0) for records in USERS)
    assert (check.path, bool(check.row_counts or check.batch_shapes)) == ("fast", True), check.note
    assert (total - expected).norm() < 0.004 * expected.norm()


def test_a_user_moves_the_sum_by_the_clip_norm_and_a_leak_between_rows_is_caught(encoder_folder, monkeypatch):
    own = setup_for(encoder_folder)
    whole, _ = clipped(own, subject := subject_of(own), USERS)
    for user in range(len(USERS)):
        assert (whole - clipped(own, subject, USERS[:user] + USERS[user + 1 :])[0]).norm() <= 0.01
    subject.network.bert.embeddings.register_forward_hook(lambda _, __, states: states + states.mean((0, 1)))
    assert clipped(replace(own, checks={}), subject, USERS)[1].path == "exact"


def test_each_unit_is_in_one_batch_whose_shape_is_among_its_widths():
    units = [tiny.unit_of(records) for records in USERS * 9]
    batches = list(classifier.in_rows(units, {8: (6, 2), 12: (4,), 32: (2,)}))
    assert sorted(index for batch, _ in batches for index in batch) == list(range(len(units)))
    for batch, shape in batches:
        (width,) = {classifier.width_of(units[index]) for index in batch}
        assert shape in {8: (48, 16), 12: (48,)}.get(width, (None,))
        assert sum(len(units[index]) for index in batch) <= (shape // width if shape else 3)


def test_a_records_logits_are_the_same_in_any_company(encoder_folder):
    model, records = setup_for(encoder_folder).load_base(), [each for user in USERS for each in user]
    together = class_logits(model, records * 9, "")
    assert all(
        np.array_equal(class_logits(model, [each], "")[0], together[i]) for i, each in enumerate(records)
    )


@pytest.mark.parametrize("fault", [False, True])
def test_a_prolific_user_moves_each_reading_of_the_head_by_one(fault, encoder_folder, monkeypatch):
    own = setup_for(encoder_folder)
    monkeypatch.setattr(queries, "blurred", lambda values, _: values)
    if fault:
        monkeypatch.setattr(Corpus, "by_unit", lambda _, records: records)

    def readings(users, answers):
        seen = {}

        def ask(name, given):
            seen[name] = queries.noised_sum(given, 1)
            return answers.get(name, seen[name]), 1

        start.write_head(Path("head"), own, users, {"0": 4, "1": 4}, 8, ask)
        return seen

    before = readings(USERS, {})
    after = readings([*USERS, [each for user in USERS for each in user] * 3], before)
    assert set(before) == {"mean embedding", "class means"}
    assert all(np.linalg.norm(after[name] - before[name]) <= 1 + 1e-9 for name in before) != fault


def test_a_run_releases_a_classifier_that_a_pipeline_loads(classified):
    _, result = classified
    assert (result.verdict, leakgauge.verify(result.release).problems) == ("pass", ())
    pipeline = transformers.pipeline("text-classification", result.release / "model", device="cpu")
    tested = tiny.tickets(200, seed=5)
    right = np.mean(
        [
            own["label"] == row["queue"]
            for own, row in zip(pipeline([r["text"] for r in tested]), tested, strict=True)
        ]
    )
    assert right > 0.75
    assert result.evaluated.after.value == right
    assert result.evidence.evaluation.accuracies.released == pytest.approx(right, abs=0.15)
    assert {each.label for each in result.classes} >= {"billing", tiny.MARKUP}
    assert "Accuracy by class" in result.report.read_text()
    assert not any(tiny.SECRET.encode() in path.read_bytes() for path in result.release.rglob("*.*"))


def test_a_repeat_is_free_and_its_report_rebuilds(classified):
    options, first = classified
    model = (first.release / "model" / "model.safetensors").read_bytes()
    again = leakgauge.run(**options)
    assert (again.fingerprint, again.ledger.runs) == (first.fingerprint, 1)
    assert (leakgauge.export(first.release, out="served").model / "model.safetensors").read_bytes() == model
    assert leakgauge.report(options["out"]).verdict == "pass"


def test_shuffled_labels_do_not_pass(classified):
    data = tiny.tickets(900)
    labels = np.random.default_rng(0).permutation([row["queue"] for row in data]).tolist()
    data = [row | {"queue": label} for row, label in zip(data, labels, strict=True)]
    options = classified[0] | {"data": data, "out": "shuffled", "no_baseline": True, "min_gain": 0.05}
    result = leakgauge.run(**options)
    assert (result.release, result.trials[0].gates.utility) == (None, "fail")


def test_the_audit_finds_a_classifier_that_memorised_and_clears_one_that_saw_neither_side(encoder_folder):
    own, coins = (
        setup_for(encoder_folder, tune="full"),
        np.random.default_rng(0).integers(2, size=600).tolist(),
    )
    texts = tiny.clinical_records(600, 3)
    units = tiny.alone(encode_labelled(texts[:200], coins[:200], own.base.tokenizer, 64))
    model = fit_model(Path(), own, own.load_base(), units, Recipe(Ordinary(50, 60, 0), 0.005, None, 0), "")
    model.save_pretrained("leaky")
    own.base.tokenizer.save_pretrained("leaky")
    data = [{"text": text, "class": coin} for text, coin in zip(texts, coins, strict=True)]
    leaked = leakgauge.audit("leaky", data[:200], data[200:400], label="class")
    assert (leaked.verdict, leaked.attacks["calibrated"].auc.low > 0.55) == ("fail", True)
    assert not leakgauge.audit("leaky", data[400:], data[200:400], label="class").leak_detected
    flipped = [row | {"class": 1 - row["class"]} for row in data]
    for given, cause in (
        (flipped, "not numbered as in training"),
        ([r | {"class": "x"} for r in data], "no label 'x'"),
    ):
        with pytest.raises(LeakgaugeError, match=cause):
            leakgauge.audit("leaky", given[:200], given[200:400], label="class")
    with pytest.raises(UsageError, match="--label"):
        leakgauge.audit("leaky", data[:200], data[200:400])


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"task": "classify"}, "needs --label"),
        ({"label": "queue"}, "need --task"),
        ({"task": "classify", "label": "queue", "labels": "a"}, "two labels"),
    ],
)
def test_what_cannot_be_a_classifier_is_refused_before_any_charge(options, cause, encoder_folder):
    with pytest.raises(UsageError, match=cause):
        leakgauge.run(tiny.tickets(50), model=encoder_folder, **options)
    assert not ledger.entries()


@pytest.mark.parametrize(
    ("epsilon", "units", "labels"), [(8, 300, 0), (8, 1500, 90), (2, 15_000, 150), (0.3, 10**5, 0)]
)
def test_every_size_gets_a_design_within_its_budget(epsilon, units, labels):
    options = Run(task="classify", label="queue", epsilon=epsilon, labels=list(map(str, range(labels))))
    design = design_classifier(options, Census(units))
    assert price(design.guarantee.spends, options.delta) <= epsilon
    assert not design.reason or design.guarantee.advantage <= options.max_advantage


def test_counts_that_differ_by_noise_alone_are_evened_and_others_are_kept():
    noised = dict(enumerate(80 + 19 * np.random.default_rng(0).normal(size=150)))
    assert np.std(list(start.evened(noised, 13).values())) < 4
    assert start.evened({"a": 5000, "b": 300}, 13) == pytest.approx({"a": 5000, "b": 300}, rel=0.01)
