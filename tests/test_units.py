"""What one unit is, and that it alone decides what it adds to a gauge or a sum."""

from itertools import product
from pathlib import Path

import numpy as np
import pytest
import tiny
import torch
from dp_accounting.pld.privacy_loss_distribution import from_gaussian_mechanism

import leakgauge
from leakgauge import UsageError
from leakgauge.auditing.combined import transferred
from leakgauge.auditing.controls import copies
from leakgauge.auditing.sample import Sample
from leakgauge.data.clinical import clinical_records
from leakgauge.data.general import general_text
from leakgauge.data.shapes import load_records
from leakgauge.methods.checks import Control
from leakgauge.methods.design import design_run
from leakgauge.models import score
from leakgauge.models.base import open_base
from leakgauge.models.encode import encode
from leakgauge.options import Gated, Spending, Synthesis
from leakgauge.privacy import gauges
from leakgauge.privacy.census import Census
from leakgauge.privacy.mechanism import Mechanism
from leakgauge.privacy.plan import Plan
from leakgauge.privacy.randomness import SecretStream
from leakgauge.session.records import encode_units
from leakgauge.training.gradients.source import Gradients
from leakgauge.training.recipe import SelfCheck
from leakgauge.workflow.read import load_general

TEXTS = clinical_records(200, 0)


def sizes(rows, model_folder, **read):
    return sorted(
        encode_units(load_records(rows, **read), open_base(str(model_folder)), 64, Spending()).sizes
    )


def test_copies_are_one_record_but_users_and_labels_keep_theirs_apart(model_folder):
    rows = [{"who": who, "y": y, "text": text} for who, y, text in ("a0x", "a0x", "A1x", "b0x", "b0z")]
    assert sizes(rows, model_folder) == [1, 1]
    assert sizes(rows, model_folder, label="y") == [1, 1, 1]
    assert sizes(rows, model_folder, user="who") == [1, 2]
    turns = [{"id": 1}, {"id": 2}, {"reasoning": "hm"}]  # the template prints no id
    chats = [{"messages": [{"role": "assistant", "content": "x", **turn}]} for turn in turns]
    assert sizes(chats, model_folder) == [1, 1]


def test_copies_fall_on_one_side_of_a_runs_split(model_folder, shared_control):
    options = tiny.QUICK | {
        "model": model_folder,
        "max_length": 64,
        "steps": 1,
        "probes": 0,
        "no_baseline": True,
    }
    result = leakgauge.run(TEXTS * 5, canary_count=100, **options)
    assert (result.trained + result.held_out, result.checks.controls.duplicates) == (200, 0)
    assert "800 record(s) are exact copies" in " ".join(result.data.notes)
    assert "one record with its exact copies" in str(result)


@pytest.mark.parametrize("copy", [str, str.upper])
def test_a_text_audit_finds_copies_of_members_that_are_listed_twice(copy):
    draw = np.random.default_rng(0)
    members, others, made = (
        [" ".join(row) for row in draw.choice(list("abcdef"), (400, 14))] for _ in range(3)
    )
    result = leakgauge.audit_text(made + members[:15], members + list(map(copy, members[:15])) * 3, others)
    assert result.verdict == "fail"
    assert result.extraction["whole_copy"].members.hits == 15


def test_records_are_said_to_share_most_phrases_only_if_they_do(tokenizer):
    passages = [text.split() for text in general_text()[:4]]
    members = ["yes it is", *(" ".join(words) for words in passages)]
    patchwork = " ".join(word for words in passages for word in words[:20])
    examples = encode([*members, "Yes, it is!", patchwork, members[1] + " So."], tokenizer, 999)
    assert copies(Sample(tiny.alone(examples), np.arange(8) < 5, tokenizer)) == (0, 1)


def worst_gauge_shift(tokenizer, for_gauges, architecture="llama"):
    """Over neighbours of a sample in which most scores tie, in units of the stated sensitivity."""
    models, pool = (tiny.model(architecture), tiny.model("gpt2")), tiny.examples([3, 6, 9, 31, 70, 150])
    control = Sample(tiny.alone(tiny.examples([9] * 40, 1)), np.arange(40) < 20, tokenizer)
    attacks = Control(None, transferred(score.score_pair(*models, control.examples, ""), control))

    def gauge(units):
        sample = Sample([[pool[i]] for i, _ in units], np.array([side for _, side in units]), tokenizer)
        scores = attacks.gate_scores(score.score_pair(*models, sample.examples, "", for_gauges), sample)
        return gauges.best_advantage(map(sample.sides, scores.values()), 100, 100)

    tied = [(2, side) for side in (True, False) for _ in range(100)]
    added = product(range(len(pool)), (True, False))
    return 100 * max(abs(gauge([unit, *tied]) - gauge(tied)) for unit in added)


@pytest.mark.parametrize("architecture", ["llama", "gemma2"])
def test_one_unit_moves_the_advantage_gauge_by_its_sensitivity_although_scores_tie(tokenizer, architecture):
    assert 0 < worst_gauge_shift(tokenizer, True, architecture) <= 1


def round_by(monkeypatch, noise):
    """As a processor does whose last digits follow a batch's shape, or a row's place in it."""
    real = score._logits
    monkeypatch.setattr(score, "_logits", lambda model, batch: (own := real(model, batch)) * noise(own))


def test_that_enumeration_catches_rounding_that_follows_the_batch(tokenizer, monkeypatch):
    round_by(monkeypatch, lambda logits: 1 + 1e-6 * (len(logits) % 7))
    assert worst_gauge_shift(tokenizer, for_gauges=False) > 5
    assert worst_gauge_shift(tokenizer, for_gauges=True) <= 1


def test_records_go_alone_where_a_rows_place_changes_its_rounding(monkeypatch):
    round_by(monkeypatch, lambda logits: 1 + 1e-6 * (torch.arange(len(logits))[:, None] > 300))
    passes = score.score_pair(tiny.model("llama"), None, tiny.examples([9]) * 70, "", for_gauges=True)
    assert len(set(passes.target.loss)) == 1


@pytest.mark.parametrize("architecture", ["gpt2", "mixtral", "bloom"])
def test_fixed_shapes_give_the_usual_scores_and_the_same_bits_in_any_company(architecture):
    model, examples = tiny.model(architecture), tiny.examples([*range(2, 40), 90, 140])
    usual, fixed = (score.score_pair(model, model, examples, "", way).target for way in (False, True))
    assert fixed.log_prob == pytest.approx(usual.log_prob, abs=1e-4)
    fewer = score.score_pair(model, model, examples[::-3], "", for_gauges=True).target
    assert fewer.sum(fewer.std).tolist() == fixed.sum(fixed.std)[::-3].tolist()


def test_a_callers_autocast_and_fast_products_do_not_reach_the_sum(monkeypatch, request):
    monkeypatch.setattr(SecretStream, "normals", lambda _, count, device: torch.zeros(count).double())
    subject = tiny.trainable("llama")
    gradients = Gradients(
        subject, tiny.alone(tiny.examples([30] * 8)), SelfCheck("fast", "fp32", batch_shapes=(256,))
    )

    def step(run):
        run(Mechanism(Plan(1, 1, 1, 0.1, 8), gradients.sizes), gradients, total := subject.new_gradient())
        return total

    clean = step(Mechanism.step)
    request.addfinalizer(lambda: setattr(torch.backends.mkldnn.matmul, "fp32_precision", "none"))
    torch.backends.mkldnn.matmul.fp32_precision = "bf16"
    with torch.autocast("cpu", torch.bfloat16):
        assert torch.equal(step(Mechanism.step), clean)
        assert torch.is_autocast_enabled("cpu") and torch.backends.mkldnn.matmul.fp32_precision == "bf16"
        with pytest.raises((AssertionError, RuntimeError)):  # without the guard
            assert torch.equal(step(Mechanism.step.__wrapped__), clean)


@pytest.mark.parametrize("options", [Gated(), Gated(user="u", max_advantage=0.2), Synthesis(label="y")])
def test_the_proved_advantage_covers_every_part_of_a_release(options):
    guarantee = design_run(options, Census(600)).guarantee
    whole = None
    for event in (spend.event for spend in guarantee.spends):
        part = from_gaussian_mechanism(event.noise_multiplier, sampling_prob=event.sampling_rate)
        whole = part.self_compose(event.steps).compose(whole) if whole else part.self_compose(event.steps)
    assert guarantee.rungs[0].proved.advantage < whole.get_delta_for_epsilon(0) < guarantee.advantage
    assert guarantee.advantage == pytest.approx(options.max_advantage, rel=0.01)
    assert guarantee.advantage <= options.max_advantage


def test_a_limit_that_the_counts_alone_pass_is_refused_before_any_charge(model_folder, state):
    with pytest.raises(UsageError, match="counts alone"):
        leakgauge.run(TEXTS, model=model_folder, max_advantage=0.01)
    assert not state.exists()


def test_the_printed_epsilon_is_the_same_whichever_rung_passes(model_folder, shared_control, monkeypatch):
    options = tiny.QUICK | {
        "model": model_folder,
        "ladder": (8, 2),
        "max_advantage": 0.9,
        "public_count": True,
    }
    options |= {"no_baseline": True, "probes": 0, "steps": 1, "canary_count": 100}
    results = []
    for out, gains in (("a", iter([0.45])), ("b", iter([0, 0.45]))):
        monkeypatch.setattr("leakgauge.privacy.queries.noised_gain", lambda *_, gains=gains: next(gains))
        results.append(leakgauge.run(TEXTS, out=out, **options))
    first, second = results
    assert (first.chosen, second.chosen, first.guarantee) == (0, 1, second.guarantee)
    assert first.guarantee.adjacency == "zero out one unit"
    assert first.summary[0].partition(". ")[2] == second.summary[0].partition(". ")[2] != ""


def test_general_text_is_read_in_the_datas_encoding_unless_it_is_unicode():
    for encoding in ("cp1252", "utf-8"):
        Path("general.txt").write_text("Café au lait\nThé", encoding)
        assert load_general(Gated(general_text="general.txt", encoding="cp1252")).records[1] == "Thé"


def test_training_in_bf16_inside_a_callers_autocast_sees_each_steps_weights():
    subject = tiny.trainable("llama")
    gradients = Gradients(subject, tiny.alone(tiny.examples([9])), SelfCheck("fast", "bf16"))
    with torch.autocast("cpu", enabled=False):
        (before,) = tiny.whole(gradients)
        subject.network.model.layers[0].mlp.up_proj.weight.data *= 3
        (inside,) = tiny.whole(gradients)
    (outside,) = tiny.whole(gradients)
    assert before.norms() != inside.norms() == outside.norms()
