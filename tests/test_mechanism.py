"""The neighbour and gradient-canary tests, the sampler and the noise.

The secret stream has no seed, so each statistical limit leaves a chance of failure below 1e-8.
"""

import copy
import math
import pickle
from collections import Counter
from dataclasses import replace
from itertools import product

import faults
import numpy as np
import pytest
import tiny
import torch
from scipy import stats

from leakgauge.models.products import training_products
from leakgauge.privacy import ghost, mechanism
from leakgauge.privacy.mechanism import Mechanism, clipped_sum
from leakgauge.privacy.plan import Plan
from leakgauge.privacy.randomness import SecretStream, to_normals
from leakgauge.training.gradients import fast
from leakgauge.training.gradients.source import Gradients
from leakgauge.training.loop import fit
from leakgauge.training.optimizer import NoiseScaledDescent
from leakgauge.training.recipe import SelfCheck

FAST = SelfCheck("fast", "fp32", batch_shapes=(256, 64))


def summed(subject, examples, clip, check=FAST, budget=512):
    total = subject.new_gradient()
    clipped_sum(tiny.whole(Gradients(subject, tiny.alone(examples), check, budget)), clip, total)
    return total


def neighbour_shift(subject, check=FAST, budget=512, quantile=0.5):
    """The most that removing one record moves the clipped sum, in clip norms."""
    examples = [*tiny.examples([150], 1), *tiny.examples([8], 2) * 24, *tiny.examples([30, 12, 3, 2], 3)]
    clip = float(torch.stack([tiny.oracle(subject, e).norm() for e in examples]).quantile(quantile))
    whole = summed(subject, examples, clip, check, budget)
    rests = (examples[:i] + examples[i + 1 :] for i in (0, 1, 25, 26, 27, 28))
    return max(float((whole - summed(subject, rest, clip, check, budget)).norm()) / clip for rest in rests)


@pytest.mark.parametrize("device", tiny.DEVICES)
@pytest.mark.parametrize("budget", [40, 5000])
@pytest.mark.parametrize("rank", [None, 2])
@pytest.mark.parametrize(
    "check", [FAST, replace(FAST, precision="bf16"), SelfCheck("exact", "fp32")], ids=str
)
def test_one_record_moves_the_clipped_sum_by_at_most_the_clip_norm(check, rank, budget, device):
    assert 0.9 < neighbour_shift(tiny.trainable("gpt2", rank, device), check, budget) <= 1


def use_the_batch_token_mean(monkeypatch):
    real = fast._head

    def head(layer, hidden, batch, *rest):
        gradient, uses, loss = real(layer, hidden, batch, *rest)
        counts = torch.tensor([float(example.scored.sum()) for (example,) in batch])
        lengths = torch.tensor([len(example.inputs) for (example,) in batch])
        gradient[: lengths.sum()] *= (counts / counts.mean()).repeat_interleave(lengths)[:, None]
        return gradient, uses, loss

    monkeypatch.setattr(fast, "_head", head)


def skip_clipping(monkeypatch):
    monkeypatch.setattr(mechanism, "clip_factors", lambda norms, _: torch.ones_like(norms))


def leave_a_layer_out_of_the_norm(monkeypatch):
    real = ghost.GhostGradients.norms
    monkeypatch.setattr(
        ghost.GhostGradients, "norms", lambda g: real(replace(g, parameters=g.parameters[2:]))
    )


@pytest.mark.parametrize("plant", [use_the_batch_token_mean, skip_clipping, leave_a_layer_out_of_the_norm])
def test_the_neighbour_test_catches_a_planted_fault(plant, monkeypatch):
    plant(monkeypatch)
    assert neighbour_shift(tiny.trainable("gpt2", 2), budget=5000) > 1


@pytest.mark.parametrize("device", tiny.DEVICES)
@pytest.mark.parametrize("check", [FAST, SelfCheck("exact", "fp32")], ids=str)
@pytest.mark.parametrize("rank", [None, 2])
@pytest.mark.parametrize("poison", [math.nan, math.inf, 1e30])
def test_a_non_finite_record_adds_nothing_and_spares_its_batch(poison, rank, check, device):
    subject = tiny.trainable("neox", rank, device)
    subject.network.get_input_embeddings().weight.data[50, ::2] = poison
    healthy, (sick,) = tiny.examples([20, 12, 5]), tiny.examples([14])
    sick.ids[3] = 50
    shift = summed(subject, [*healthy, sick], 1.0, check) - summed(subject, healthy, 1.0, check)
    assert shift.norm() <= (1 if math.isfinite(poison) else 1e-4)


@pytest.mark.parametrize("rank", [None, 2])
def test_a_non_finite_record_spares_its_batch_through_onednn_too(rank, onednn):
    with training_products(tiny.model("neox")):
        test_a_non_finite_record_adds_nothing_and_spares_its_batch(math.nan, rank, FAST, "cpu")


def canary_noise(monkeypatch, device="cpu", method=None):
    """Noise over signal in the gradients that the real loop hands to the optimizer."""
    subject, (canary,) = tiny.trainable("llama", 2, device), tiny.examples([6])
    direction = torch.nn.functional.normalize(tiny.oracle(subject, canary), dim=0)
    seen = []
    monkeypatch.setattr(
        NoiseScaledDescent,
        "step",
        lambda _: seen.append(torch.cat([p.grad.flatten() for p in subject.spans])),
    )
    # Four clipped gradients in each case: four records, two users kept to two records, or four users.
    users = {None: [[canary]] * 4, "els": [[canary] * 5] * 2, "uls": [[canary] * 5] * 4}[method]
    plan = Plan(
        1, noise_multiplier=0.2, steps=100, clip_norm=0.01, divisor=7, method=method, cap=2 if method else 1
    )
    fit(Gradients(subject, users, FAST, budget=20), plan, 1.0, "")
    updates = torch.stack(seen)
    signal = updates @ direction
    return float((updates - signal[:, None] * direction).std() / (signal.mean() / 4))


@pytest.mark.parametrize("device", tiny.DEVICES)
@pytest.mark.parametrize("method", [None, "els", "uls"])
def test_a_gradient_canary_recovers_the_noise_multiplier(monkeypatch, method, device):
    assert canary_noise(monkeypatch, device, method) == pytest.approx(0.2, rel=0.04)


def halve_the_noise(monkeypatch):
    real = SecretStream.normals
    monkeypatch.setattr(SecretStream, "normals", lambda *args: real(*args) / 2)


def clip_each_micro_batch(monkeypatch):
    real = mechanism.clip_factors
    monkeypatch.setattr(mechanism, "clip_factors", lambda norms, bound: real(norms, bound) / len(norms))


@pytest.mark.parametrize(
    ("plant", "method"),
    [
        *product([halve_the_noise], [None, "els", "uls"]),
        (skip_clipping, None),
        (clip_each_micro_batch, None),
        (faults.clip_each_record, "uls"),
        (faults.ignore_the_cap, "els"),
    ],
)
def test_the_gradient_canary_catches_a_planted_fault(plant, method, monkeypatch):
    plant(monkeypatch)
    assert canary_noise(monkeypatch, method=method) != pytest.approx(0.2, rel=0.2)


def draws(sizes, plan):
    seen, runner = [], Mechanism(plan, sizes)
    for _ in range(plan.steps):
        runner.step(lambda drawn: seen.append(drawn) or [], torch.zeros(1))
    return seen


def looks_poisson(batches, units, rate):
    sizes = np.array([len(batch) for batch in batches])
    visits = np.bincount(np.concatenate(batches, axis=None).astype(int), minlength=units)
    spreads = [
        np.mean((x - n * rate) ** 2) / (n * rate * (1 - rate))
        for x, n in ((sizes, units), (visits, len(sizes)))
    ]
    return all(0.75 < spread < 1.3 for spread in spreads)


def test_sampling_is_poisson_and_a_shuffler_is_caught():
    assert looks_poisson(draws([1] * 2000, Plan(0.05, 1, 2000, 1, 100)), 2000, 0.05)
    generator = np.random.default_rng(0)
    shuffled = [batch for _ in range(100) for batch in np.split(generator.permutation(2000), 20)]
    assert not looks_poisson(shuffled, 2000, 0.05)


def test_els_samples_the_capped_records_by_a_coin_each():
    batches = draws([1, 7] * 500, Plan(0.05, 1, 2000, 1, 100, "els", 3))
    kept = np.flatnonzero(np.arange(4000) % 8 < 4)
    assert {record for batch in batches for (record,) in batch} == set(kept)
    assert looks_poisson([np.searchsorted(kept, batch) for batch in batches], 2000, 0.05)


def test_uls_samples_users_by_a_coin_each_and_their_records_afresh():
    owner = np.repeat(np.arange(2000), [2, 6] * 1000)
    batches = draws([2, 6] * 1000, Plan(0.02, 1, 2000, 1, 40, "uls", 3))
    assert looks_poisson([[owner[draw[0]] for draw in batch] for batch in batches], 2000, 0.02)
    drawn = [draw for batch in batches for draw in batch]
    assert all(
        len(set(d)) == len(d) == (3 if owner[d[0]] % 2 else 2) and np.ptp(owner[d]) == 0 for d in drawn
    )
    subsets = Counter(frozenset(record % 8 for record in draw) for draw in drawn if len(draw) == 3)
    assert len(subsets) == math.comb(6, 3)
    assert stats.chisquare(list(subsets.values())).pvalue > 1e-9


def test_a_coin_never_exceeds_its_rate(monkeypatch):
    edge = int(1e-7 * 2**64)
    monkeypatch.setattr(SecretStream, "words", lambda *_: np.array([edge - 1, edge], np.uint64))
    assert SecretStream().coins(2, 1e-7).tolist() == [True, False]


def test_empty_batches_get_noise_and_count_as_steps(monkeypatch):
    subject, steps = tiny.trainable(), []
    monkeypatch.setattr(
        NoiseScaledDescent,
        "step",
        lambda _: steps.append(torch.cat([p.grad.flatten() for p in subject.spans])),
    )
    monkeypatch.setattr(Gradients, "compute", None)
    fit(Gradients(subject, [], FAST), Plan(0.5, 3, 5, 2, 12), 1.0, "")
    assert len(steps) == 5
    assert all(float(step.std()) == pytest.approx(3 * 2 / 12, rel=0.03) for step in steps)
    assert all(parameter.count_nonzero() == len(parameter) for parameter in steps)


def test_the_mechanism_stops_at_the_planned_steps_and_refuses_narrow_sums():
    runner = Mechanism(Plan(0.5, 1, 1, 1, 1), [])
    with pytest.raises(TypeError):
        runner.step(lambda _: [], torch.zeros(3, dtype=torch.bfloat16))
    runner.step(lambda _: [], torch.zeros(3))
    with pytest.raises(RuntimeError, match="spent"):
        runner.step(lambda _: [], torch.zeros(3))


@pytest.mark.parametrize("device", tiny.DEVICES)
def test_noise_is_normal_and_fresh_in_every_block_and_step(device):
    size = 1 << 19 if device == "cpu" else 1 << 25
    runner, totals = Mechanism(Plan(1, 1, 2, 1, 1), []), torch.zeros(2, size, device=device)
    for total in totals:
        runner.step(lambda _: [], total)
    sample = totals.flatten()[:: size >> 18].cpu()
    assert stats.kstest(sample, "norm").pvalue > 1e-9
    assert stats.kstest(sample * 0.95, "norm").pvalue < 1e-9
    correlations = torch.corrcoef(totals.view(32, -1)).fill_diagonal_(0)
    assert correlations.abs().max() < 7.5 / math.sqrt(size / 16)


def test_the_stream_never_repeats_a_word():
    stream = SecretStream()
    words = np.concatenate([stream.words(count) for count in (300_001, 1, 0, 131_072)])
    assert len(np.unique(words)) == len(words) == 431_074


@pytest.mark.parametrize("device", tiny.DEVICES)
def test_extreme_words_give_finite_symmetric_tails(device):
    low, high = to_normals(torch.tensor([-(2**63), 2**63 - 1], device=device)).tolist()
    assert -low == high == pytest.approx(stats.norm.isf(2.0**-54), rel=1e-6)


def test_no_seed_reaches_the_stream_and_its_state_cannot_be_stored():
    def seeded():
        torch.manual_seed(1)
        np.random.seed(1)
        return SecretStream().words(4).tolist()

    assert seeded() != seeded()
    for keep in (pickle.dumps, copy.deepcopy):
        with pytest.raises(TypeError):
            keep(SecretStream())
