"""The noised statistics behind synthetic text: their sensitivity, noise and price, and the attacks."""

import math
from dataclasses import replace

import numpy as np
import pytest
import tiny
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st
from scipy import sparse, stats

from leakgauge.auditing import statistics as estimates
from leakgauge.data.labelled import Labelled
from leakgauge.data.values import value_of
from leakgauge.methods.design import design_run
from leakgauge.methods.synthesis import attacks, columns, features, statistics, table
from leakgauge.methods.synthesis.design import design_text
from leakgauge.methods.synthesis.queries import spends_of
from leakgauge.methods.synthesis.shrinkage import denoised
from leakgauge.methods.synthesis.statistics import Reader, Row
from leakgauge.models import embed
from leakgauge.options import Gated, Synthesis
from leakgauge.privacy import accounting, queries
from leakgauge.privacy.budget import open_budget
from leakgauge.privacy.census import Census
from leakgauge.privacy.guarantee import lone_key, price
from leakgauge.privacy.plan import Event, GaugePlan, Plan, Spend

VECTORS = np.random.default_rng(0).normal(size=(300, 16)).astype(np.float32)
READER = Reader(
    lambda texts: [np.array(text.split(), np.int64) for text in texts],
    300,
    lambda texts: np.stack([VECTORS[np.array(text.split(), np.int64)].sum(0) for text in texts]),
)
LABELS = {"a": 100.0, "b": 100.0, "unused": 0.0}


def made_up(count, seed=0):
    generator = np.random.default_rng(seed)
    texts = (" ".join(map(str, generator.zipf(1.3, generator.integers(2, 9)) % 300)) for _ in range(count))
    return [
        Row(Labelled(text, "ab"[i % 2]), [value_of(20 + i % 47), value_of("xy"[i % 2])])
        for i, text in enumerate(texts)
    ]


def sums_asked(units, options, monkeypatch, replayed=None):
    """Each query's exact answer, its noise and what it returned. With `replayed`, it returns that again."""
    seen, real = [], queries.blurred

    def spy(values, noise):
        if noise:
            seen.append((values, noise, replayed[len(seen)][2] if replayed else real(values, noise)))
        return seen[-1][2] if noise else values

    with monkeypatch.context() as patch:
        patch.setattr(queries, "blurred", spy)
        spends = spends_of(design_text(options, Census(5000), True))
        statistics.read_statistics(units, LABELS, len(units) - bool(replayed), READER, spends, [1])
    return seen, spends


def signal_of_one_user(monkeypatch, **options):
    """The squared signal-to-noise ratio of a prolific user in all readings, over the one that is priced."""
    units, options = [[row] for row in made_up(200)], Synthesis(label="y", **options)
    first, spends = sums_asked(units, options, monkeypatch)
    second, _ = sums_asked([*units, made_up(16, 1)], options, monkeypatch, first)
    moved = sum(np.square(b[0] - a[0]).sum() / a[1] ** 2 for a, b in zip(first, second, strict=True))
    read = [
        spend.event for name, spend in spends.items() if name not in ("count", "labels", "accuracy", "gauges")
    ]
    return moved / sum(event.steps / event.noise_multiplier**2 for event in read)


def test_a_user_moves_the_statistics_by_what_is_priced(monkeypatch):
    assert signal_of_one_user(monkeypatch) == pytest.approx(1)


def test_a_user_moves_a_tables_statistics_by_no_more_than_is_priced(monkeypatch):
    monkeypatch.setattr(
        table, "_expected", lambda _, sizes, pairs: [np.zeros(sizes[a] * sizes[b]) for a, b in pairs]
    )
    monkeypatch.setattr(table, "_megabytes", lambda *_: 0)
    assert 0.9 < signal_of_one_user(monkeypatch, columns="p,q") <= 1 + 1e-9


def scale_each_record_and_not_the_user(monkeypatch):
    monkeypatch.setattr(queries, "noised_sum", lambda rows, noise: queries.blurred(rows.sum(0), noise))


def halve_the_noise(monkeypatch):
    real = queries.noised_sum
    monkeypatch.setattr(queries, "noised_sum", lambda rows, noise: real(rows, noise / 2))


def centre_by_the_exact_mean(monkeypatch):
    real = statistics.read_meaning
    monkeypatch.setattr(
        statistics,
        "read_meaning",
        lambda corpus, vectors, *rest: real(corpus, vectors - vectors.mean(0), *rest),
    )


@pytest.mark.parametrize(
    "plant", [scale_each_record_and_not_the_user, halve_the_noise, centre_by_the_exact_mean]
)
def test_that_neighbour_test_catches_a_planted_fault(plant, monkeypatch):
    plant(monkeypatch)
    assert signal_of_one_user(monkeypatch) != pytest.approx(1)


@given(st.lists(st.lists(st.floats(width=32) | st.just(0), min_size=3, max_size=3), min_size=1, max_size=4))
def test_any_contribution_comes_out_at_norm_one_or_empty(rows):
    norms = np.linalg.norm(queries.at_norm_one(np.array(rows)).toarray(), axis=1)
    assert norms.tolist() == pytest.approx([float(any(row) and np.isfinite(row).all()) for row in rows])


def test_empty_cells_get_the_noise_too():
    noised = queries.noised_sum(sparse.csr_array((3, 20_000)), 2)
    assert stats.kstest(noised / 2, "norm").pvalue > 1e-9 > stats.kstest(noised / 2.5, "norm").pvalue


def test_a_blur_multiplies_the_noise_and_reads_nothing_again(monkeypatch):
    answers = []
    monkeypatch.setattr(
        statistics,
        "read_wording",
        lambda *args: answers.append(args[-1]("token pairs", sparse.csr_array((1, 20_000)))),
    )
    statistics.read_statistics(
        [made_up(1)], LABELS, 1, READER, {"token pairs": Spend("", Event(1, 2, 1))}, [1, 3]
    )
    (first, _), (second, noise) = answers
    assert (noise, second.std(), np.corrcoef(first, second)[0, 1]) == pytest.approx((6, 6, 1 / 3), rel=0.15)


def test_a_key_that_one_unit_has_passes_as_seldom_as_its_delta_says():
    guarantee = design_text(Synthesis(label="y", columns="p,q", delta=0.01), Census(5000), False).guarantee
    selecting = [spend for spend in guarantee.spends if spend.threshold]
    assert [(spend.name, spend.event.steps) for spend in selecting] == [("labels", 1), ("column values", 6)]
    assert list(map(lone_key, selecting)) == pytest.approx([0.0005] * 2, rel=0.02)
    assert len(columns.keys_of([value_of("7"), value_of(2.5)])) == 6
    noised = queries.noised_keys([*["z"] * 500, *map(str, range(4000)), *["a"] * 500], (), selecting[0])
    assert list(noised)[-2:] == ["a", "z"]
    assert len(noised) - 2 <= 20  # two are expected; at half the threshold there would be 200
    names, declared = list(map(str, range(2000))), replace(selecting[0], threshold=None)
    noised = queries.noised_keys([*names * 100, "secret"], [*names, "absent"], declared)
    assert set(noised) == {*names, "absent"}
    assert stats.tstd([noised[name] for name in names]) == pytest.approx(
        declared.event.noise_multiplier, rel=0.12
    )


@given(st.integers(0, 8), st.integers(1, 6), st.integers(0, 99))
def test_a_held_out_unit_moves_the_judges_readings_by_their_sensitivity_at_most(size, floor, seed):
    right, plan = (
        np.random.default_rng(seed).integers(0, 2, (3, size + 1)) * 1.0,
        GaugePlan(1, 1, 1, floor, 1.0),
    )
    with pytest.MonkeyPatch.context() as patch:
        noises = []
        patch.setattr(queries, "_noised", lambda value, noise: noises.append(noise) or value)
        patch.setattr(queries, "blurred", lambda values, noise: noises.append(noise) or values)
        gains = [queries.noised_gain(own[0] - own[1:], plan) for own in (right, right[:, 1:])]
        shares = [queries.noised_shares(own, floor, 1) for own in (right, right[:, 1:])]
    assert abs(gains[0] - gains[1]) <= noises[0] + 1e-12
    assert math.dist(*shares) <= noises[-1] + 1e-12


@pytest.mark.parametrize(
    ("units", "options"),
    [
        (15_000, {"label": "y"}),
        (4000, {"columns": "p", "user": "u"}),
        (1200, {"label": "y"}),
        (8000, {"steps": 9, "epsilon": 2}),
    ],
)
def test_a_design_uses_its_budget_or_says_why_not(units, options):
    options = Synthesis(**options)
    design = design_text(options, Census(units), True)
    assert price(design.guarantee.spends, options.delta) == pytest.approx(design.guarantee.epsilon, rel=1e-3)
    assert bool(design.recipes) == options.tunes
    if units > 2000:
        assert (0.97 * options.epsilon < design.guarantee.epsilon <= options.epsilon, design.reason) == (
            True,
            None,
        )
    else:
        assert 0.095 < design.guarantee.advantage <= 0.1 and "budget unused" in design.reason


def test_a_reading_that_alone_costs_two_adds_little_to_a_trainings_noise():
    budget, reading = (
        open_budget(8, 1e-7, False, False),
        Spend("", Event(1, accounting.gaussian_noise(2, 1e-7), 1)),
    )
    alone, composed = (
        own.fit([1], lambda noise: Plan(0.04, noise, 25, 1, 400), None)[0].noise_multiplier
        for own in (budget, replace(budget, statistics=(reading,)))
    )
    assert 1.005 < composed / alone < 1.04


@pytest.mark.parametrize(
    ("units", "most"), [(2600, 0.39), (3000, 0.34), (4000, 0.29), (5000, 0.22), (10_000, 0.11)]
)
def test_a_run_holds_out_only_what_the_gates_need(units, most):
    design = design_run(Gated(), Census(units))
    assert design.holdout <= most and design.advantage_resolution <= 0.1


def test_shrinkage_finds_the_few_counts_that_stand_out():
    generator = np.random.default_rng(0)
    true = np.where(generator.random(50_000) < 0.01, generator.uniform(2, 30, 50_000), 0)
    found = denoised(true + 2 * generator.normal(size=len(true)), 2, np.zeros(len(true), np.int64))
    assert np.square(found - true).mean() < 0.03 * 2**2


def test_every_attack_finds_the_leak_without_noise(monkeypatch):
    assert attacks.positive_control().detected
    monkeypatch.setattr(attacks, "_column_scores", lambda _, rows: np.zeros(len(rows)))
    assert not attacks.positive_control().detected


def test_no_units_scores_depend_on_another_and_noise_weakens_the_attacks():
    units, spends = (
        [[row] for row in made_up(400)],
        spends_of(design_text(Synthesis(label="y"), Census(5000), True)),
    )
    quiet = {name: replace(spend, event=Event(1, 0.3, 1)) for name, spend in spends.items()}
    levels = statistics.read_statistics(units[:200], LABELS, 200, READER, quiet, [1, 100])
    whole, part = (attacks.attack_scores(levels[0], own, READER) for own in (units, units[7:]))
    assert all(np.array_equal(whole[name][7:], part[name]) for name in whole)
    sharp, blurred = (attacks.attack_scores(level, units, READER)["tokens by label"] for level in levels)
    assert (
        estimates.auc(sharp[:200], sharp[200:]).value > 0.58 > estimates.auc(blurred[:200], blurred[200:]).low
    )


@pytest.mark.parametrize("device", tiny.DEVICES)
def test_an_embedding_is_the_same_to_the_last_bit_in_any_company(device):
    config = transformers.BertConfig(
        vocab_size=600, hidden_size=48, num_hidden_layers=1, num_attention_heads=2, intermediate_size=64
    )
    encoder = embed.Encoder("", transformers.BertModel(config).to(device).eval(), tiny.tokenizer())
    texts = [text[: 1 + 3 * i] for i, text in enumerate(tiny.clinical_records(40, 0))] + ["long " * 400]
    together = embed.embed(encoder, texts)
    assert all(np.array_equal(embed.embed(encoder, texts[i:][:2])[0], together[i]) for i in range(0, 41, 4))
    plain = (
        encoder.model(torch.tensor([encoder.tokenizer(texts[9]).input_ids], device=device))
        .last_hidden_state[0]
        .sum(0)
    )
    assert together[9] == pytest.approx((plain / plain.norm()).tolist(), abs=1e-5)


def test_pairs_and_conditions_match_a_count_by_hand():
    pairs = features.token_pairs([np.array([5, 9, 5, 7])], np.array([7, 5]), 10).toarray().reshape(4, 4)
    counted = pairs / features.pair_weights(2)
    assert (np.argwhere(counted).tolist(), counted.sum()) == ([[0, 3], [1, 0], [1, 2], [2, 1], [3, 1]], 5)
    rows = features.by_condition(np.array([[1, 2], [3, 0]]), np.array([[0, 2], [-1, 1]]), 3)
    assert rows.toarray().tolist() == [[1, 2, 0, 0, 1, 2], [0, 0, 3, 0, 0, 0]]
