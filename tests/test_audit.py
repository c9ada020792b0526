"""Scoring, attacks, statistics and gates, each against a slow and obvious version."""

import itertools
import zlib

import numpy as np
import pytest
import tiny
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from leakgauge.auditing import gates, statistics
from leakgauge.auditing.attacks import attack_scores, reference_attacks
from leakgauge.auditing.gates import Readings
from leakgauge.auditing.sample import Sample
from leakgauge.methods.checks import Control
from leakgauge.models import score
from leakgauge.models.score import score_pair
from leakgauge.models.stats import Passes, TokenStats
from leakgauge.privacy import gauges, queries
from leakgauge.privacy.plan import CountPlan, GaugePlan

tied_scores = st.lists(st.integers(0, 6), min_size=2, max_size=12).map(lambda x: np.array(x, float))
PLAN = GaugePlan(noise_multiplier=10, rungs=3, member_floor=3000, held_out_floor=1800)


@torch.no_grad()
def plain_attacks(target, reference, example, text):
    ids = torch.tensor(example.ids, dtype=torch.long, device=target.device)
    at = torch.tensor(example.scored).nonzero()[:, 0]
    log_p, log_r = (
        m(ids[None]).logits[0, at - 1].double().log_softmax(-1).cpu() for m in (target, reference)
    )
    tokens = ids[at].cpu()
    own, base = (x[range(len(at)), tokens] for x in (log_p, log_r))
    fifth, shift = max(1, len(own) // 5), own - base

    def min_k_pp(log, chosen):
        mean = (log.exp() * log).sum(-1)
        spread = ((log.exp() * log**2).sum(-1) - mean**2).sqrt()
        return ((chosen - mean) / spread).sort().values[:fifth].mean()

    wrong = [shift[t] for t in range(1, len(own)) if log_p[t].argmax() != tokens[t]]
    widths = [min(width, len(own)) for width in (2, 3, 4, 6, 9, 13, 18, 25, 32, 40)]
    return {
        "loss": own.mean(),
        "zlib": own.mean() / len(zlib.compress(text.encode())),
        "reference": shift.mean(),
        "min_k": own.sort().values[:fifth].mean(),
        "min_k_pp": min_k_pp(log_p, own),
        "calibrated_min_k_pp": min_k_pp(log_p, own) - min_k_pp(log_r, base),
        "ez_mia": sum(max(s, 0) for s in wrong) / sum(map(abs, wrong)) if wrong else 1,
        "wbc": np.mean([(shift.unfold(0, w, 1).sum(1) > 0).double().mean() for w in widths]),
        "info_rmia": (shift + (log_r.exp() * (log_r - log_p)).sum(-1)).mean(),
        "user_inference": shift.sum(),
    }


@pytest.mark.parametrize("device", tiny.DEVICES)
@pytest.mark.parametrize("architecture", ["gpt2", "gemma2", "bloom"])
def test_attacks_match_a_record_by_record_computation(architecture, device, tokenizer):
    target, reference = tiny.model(architecture, device), tiny.model("neox", device)
    sample = Sample(tiny.alone(tiny.examples([9, 40, 2, 150, 23, 5])), np.ones(6, bool), tokenizer, "user")
    found = attack_scores(score_pair(target, reference, sample.examples, ""), sample)
    gauged = Control(None, lambda *_: None).gate_scores(
        score_pair(target, reference, sample.examples, ""), sample
    )
    assert len(gauged) == gates.MOST_ATTACKS
    for index, (example, text) in enumerate(zip(sample.examples, sample.texts, strict=True)):
        expected = plain_attacks(target, reference, example, text)
        assert {name: s[index] for name, s in found.items()} == pytest.approx(
            {name: float(value) for name, value in expected.items()}, rel=2e-3, abs=2e-5
        )


@pytest.mark.parametrize("sizes", [(600, 600), (1100, 600), (500, 600)])
@pytest.mark.parametrize("scale", [1e-3, 1, 6])
def test_token_statistics_hold_for_flat_and_sharp_models_of_any_vocabularies(sizes, scale):
    generator = torch.Generator().manual_seed(0)
    logits = [torch.randn(size, 9, generator=generator).T * scale - 100 for size in sizes]  # as GPT-2's
    logits[0][:, 7] = -torch.inf
    logs, tokens = [x.double().log_softmax(1).clamp(min=-200) for x in logits], logits[0][:, :500].argmax(1)
    expected = []
    for log in logs:
        own, mean = log[range(9), tokens], (log.exp() * log).sum(1)
        spread = (log.exp() * (log - mean[:, None]) ** 2).sum(1).sqrt()
        expected += [own, own == log.amax(1), mean, spread]
    found = score._statistics(tokens, *logits)
    assert torch.allclose(found[:8].double(), torch.stack(expected), rtol=1e-5, atol=1e-6)
    logits[0][:, 7] = -100  # or the divergence is infinite
    target, base = (x.double().log_softmax(1)[:, : min(sizes)] for x in logits)
    divergence = (base.exp() * (base - target)).sum(1).float()
    assert torch.allclose(score._statistics(tokens, *logits)[8], divergence, rtol=1e-5, atol=1e-6)


def test_a_record_with_no_wrong_token_is_the_surest_member(tokenizer):
    def passed(log_prob, top1):
        return TokenStats(np.array([3, 3]), np.array(log_prob), np.array(top1, bool), np.zeros(6), np.ones(6))

    target, base = passed([-1.0, -1, -1, -1, -1, -4], [1, 1, 1, 0, 0, 0]), passed([-2.0] * 6, [0] * 6)
    passes, records = Passes(target, base, np.zeros(6)), tiny.examples([4, 4])
    apart = attack_scores(passes, Sample(tiny.alone(records), np.ones(2, bool), tokenizer))
    assert apart["ez_mia"].tolist() == pytest.approx([1, 1 / 3])
    one_user = attack_scores(passes, Sample([records], np.ones(1, bool), tokenizer))
    assert one_user["ez_mia"].tolist() == pytest.approx([2 / 3])


def test_lira_and_rmia_match_their_formulas():
    generator = np.random.default_rng(0)
    trained = generator.permuted(np.tile(np.arange(6)[:, None] < 3, 50), axis=0)
    references, target = generator.normal(-4, 1, (6, 50)) + trained, generator.normal(-4, 1, 50)
    found = reference_attacks(target, references, trained)
    inside, outside = ([references[side[:, u], u] for u in range(50)] for side in (trained, ~trained))

    def density(side):
        spread = np.mean([np.var(values, ddof=1) for values in side]) ** 0.5
        return stats.norm.logpdf(target, [values.mean() for values in side], spread)

    assert found["lira"] == pytest.approx(density(inside) - density(outside))
    assert np.exp(found["rmia"]) == pytest.approx(np.exp(target) / np.exp(references).mean(0))


@given(tied_scores, tied_scores)
def test_statistics_match_their_definitions_with_ties(members, others):
    pairs = [(m > o) + (m == o) / 2 for m, o in itertools.product(members, others)]
    points = [((members >= t).mean(), (others >= t).mean()) for t in range(8)]
    for estimate, expected in [
        (statistics.auc(members, others), np.mean(pairs)),
        (statistics.advantage({"a": (members, others)}), max(tpr - fpr for tpr, fpr in points)),
        (statistics.tpr_at(members, others, 0.3), max(tpr for tpr, fpr in points if fpr <= 0.3)),
    ]:
        assert estimate.value == pytest.approx(expected)
        assert 0 <= estimate.low <= estimate.value <= estimate.high <= 1


@pytest.mark.parametrize("shift", [0, 0.3, 2])
def test_intervals_cover_the_truth(shift):
    generator, covered = np.random.default_rng(0), []
    for _ in range(200):
        members, others = generator.normal(shift, 1, 600), generator.normal(0, 1, 300)
        counts = generator.integers(1, 80, 300)
        cases = [
            (statistics.auc(members, others), stats.norm.cdf(shift / 2**0.5)),
            (statistics.tpr_at(members, others, 0.01), stats.norm.sf(stats.norm.isf(0.01) - shift)),
            (statistics.advantage({"a": (members, others)}), 2 * stats.norm.cdf(shift / 2) - 1),
            (statistics.perplexity(4 + others, counts), np.exp(4)),
        ]
        covered.append([estimate.low <= truth <= estimate.high for estimate, truth in cases])
    assert np.mean(covered, axis=0).min() >= 0.91


def test_a_few_exposed_members_show_at_low_false_positives():
    members, others = np.random.default_rng(0).normal(size=(2, 5000))
    members[:150] = 10
    assert statistics.tpr_at(members, others, 0.01).low > 0.02


def largest_move(statistic, sides):
    """Over every small data set of two score values, and every unit that could be added to it."""
    lists = [list(c) for size in range(6) for c in itertools.combinations_with_replacement([-9.0, 9.0], size)]
    moves = []
    for data, side, value in itertools.product(
        itertools.product(lists, repeat=sides), range(sides), [-9, 0, 9]
    ):
        grown = [[*scores, value] if index == side else scores for index, scores in enumerate(data)]
        moves.append(abs(statistic(*map(np.array, grown)) - statistic(*map(np.array, data))))
    return max(moves)


def test_the_gauges_sensitivities_hold_and_need_the_floors():
    plan = GaugePlan(1, 1, member_floor=4, held_out_floor=3)
    advantage = largest_move(lambda m, o: gauges.best_advantage([(m, o), (-m, -o)], 4, 3), 2)
    assert advantage == pytest.approx(plan.advantage_sensitivity)
    assert largest_move(lambda g: gauges.clipped_gain(g, 0.5, 3), 1) == pytest.approx(plan.gain_sensitivity)
    assert largest_move(lambda m, o: gauges.best_advantage([(m, o)], 1, 1), 2) > plan.advantage_sensitivity
    assert largest_move(lambda g: gauges.clipped_gain(g, 0.5, 1), 1) > plan.gain_sensitivity


def test_queries_carry_the_planned_noise():
    zero = np.zeros(2)
    for query, deviation in [
        (lambda: queries.noised_census([1] * 400, CountPlan(1, 1e-9, 30)).units - 400, 30),
        (lambda: queries.noised_advantage([(zero, zero)], PLAN), 10 / 1800),
        (lambda: queries.noised_gain([zero], PLAN), 10 / 1801),
    ]:
        assert np.std([query() for _ in range(2000)]) == pytest.approx(deviation, rel=0.1)


def simulated_gates(advantage, gain, repeats=300):
    generator, shift = np.random.default_rng(0), 2 * stats.norm.ppf((1 + advantage) / 2)
    for _ in range(repeats):
        attacks = [(generator.normal(s, 1, 3100), generator.normal(0, 1, 1900)) for s in (shift, 0, 0)]
        readings = Readings(
            gauges.best_advantage(attacks, 3000, 1800) + generator.normal(0, 10 / 1800),
            gauges.clipped_gain(generator.normal(gain, 1, 1900), 0.5, 1800) + generator.normal(0, 10 / 1801),
        )
        yield gates.judge(readings, PLAN, proved_advantage=0.5, max_advantage=0.1, min_gain=0.01)


def test_a_model_just_over_the_limit_or_idle_is_almost_never_passed():
    judged = list(simulated_gates(advantage=0.101, gain=0))
    assert np.mean([gate.privacy == "pass" for gate in judged]) <= 0.05 / 3
    assert np.mean([gate.utility == "pass" for gate in judged]) <= 0.01


def test_a_private_useful_model_passes_and_a_leaky_one_fails():
    assert all(gate.passed and gate.privacy_basis == "measured" for gate in simulated_gates(0, 0.4, 50))
    assert all(gate.privacy == "fail" for gate in simulated_gates(0.3, 0.4, 50))


def test_attacks_that_missed_the_positive_control_pass_only_what_is_proved():
    blind = [
        gates.judge(Readings(0, 0.3), PLAN, proved, 0.1, 0.01, control_detected=False)
        for proved in (0.5, 0.1)
    ]
    assert [gate.privacy for gate in blind] == ["inconclusive", "pass"]


def judged(advantage, gain, proved=0.5):
    return gates.judge(Readings(advantage, gain), PLAN, proved, 0.1, 0.01)


@pytest.mark.parametrize(
    ("rungs", "chosen", "verdict"),
    [
        ([judged(0.02, 0.3), judged(0.02, 0.31)], 0, "pass"),
        ([judged(0.02, 0.2), judged(0.02, 0.4)], 1, "pass"),
        ([judged(0.3, 0.3), judged(0.09, 0.3, proved=0.1)], 1, "pass"),
        ([judged(0.09, 0.3), judged(0.02, 0.0)], None, "inconclusive"),
        ([judged(0.3, 0.3), judged(0.02, 0.0)], None, "fail"),
        ([judged(0.02, 0.3), judged(0.14, 0.3, proved=0.03)], None, "fail"),  # beats the proof: a bug
    ],
)
def test_choice_and_verdict(rungs, chosen, verdict):
    assert (gates.choose(rungs, PLAN), gates.verdict(rungs, PLAN)) == (chosen, verdict)
