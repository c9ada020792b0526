"""The oracle test, and the self-check that repeats it on the user's model."""

import copy
from dataclasses import replace

import numpy as np
import pytest
import tiny
import torch
from hypothesis import given
from hypothesis import strategies as st

import leakgauge
from leakgauge.methods import setup
from leakgauge.models import logits, products
from leakgauge.privacy import ghost
from leakgauge.privacy.mechanism import Mechanism, clipped_sum
from leakgauge.privacy.plan import Plan
from leakgauge.privacy.randomness import SecretStream
from leakgauge.training import memory
from leakgauge.training.gradients import fast, hooks, packing
from leakgauge.training.gradients import source as gradients_module
from leakgauge.training.gradients.selfcheck import self_check
from leakgauge.training.gradients.source import Gradients
from leakgauge.training.gradients.units import length, unit_of
from leakgauge.training.recipe import SelfCheck
from leakgauge.training.weights import frozen_in

FAST = SelfCheck("fast", "fp32", batch_shapes=(512, 128))
LENGTHS = [60, 23, 23, 9, 2]
PROBES = tiny.examples([17, 9, 6, 4])


def mixed_users():
    """Single records, a user with several, and a record in chunks."""
    (long,) = tiny.examples([70], 2)
    return [*tiny.alone(tiny.examples(LENGTHS)), tiny.examples([40, 3, 11, 2], 1), [replace(long, window=24)]]


def assert_matches_oracle(subject, users, check=FAST, budget=512, tolerance=1e-4):
    gradients = torch.stack([tiny.user_oracle(subject, records) for records in users])
    norms = gradients.norm(dim=1)
    clip = float(norms.median())  # leaves some records unclipped
    check = check if budget == 512 else replace(check, batch_shapes=(budget, budget // 4))
    batches = list(tiny.whole(Gradients(subject, users, check, budget)))
    found = torch.cat([batch.norms() for batch in batches])
    assert torch.allclose(found.sort().values, norms.sort().values, rtol=tolerance)
    total = subject.new_gradient()
    clipped_sum(batches, clip, total)
    expected = (clip / (1 + batches[0].margin) / norms).clamp(max=1) @ gradients
    assert (total - expected).norm() <= tolerance * expected.norm()


@pytest.mark.parametrize("device", tiny.DEVICES)
@pytest.mark.parametrize("rank", [None, 2])
@pytest.mark.parametrize("architecture", ["gpt2", "llama", "llama-untied", "neox", "qwen3", "gemma", "phi"])
def test_fast_path_matches_the_oracle(architecture, rank, device):
    subject = tiny.trainable(architecture, rank, device)
    assert self_check(subject, PROBES, "fp32", 128).path == "fast"
    assert_matches_oracle(subject, mixed_users())


@pytest.mark.parametrize("device", tiny.DEVICES)
@pytest.mark.parametrize("rank", [None, 2])
@pytest.mark.parametrize("architecture", ["gpt2", "llama", "neox"])
def test_bf16_matches_the_oracle_to_its_precision(architecture, rank, device):
    subject = tiny.trainable(architecture, rank, device)
    check = self_check(subject, PROBES, "bf16", 128, 512)
    assert (check.path, check.precision) == ("fast", "bf16")
    assert_matches_oracle(subject, mixed_users(), check, tolerance=0.05)


@given(
    st.lists(st.lists(st.integers(2, 50), min_size=1, max_size=3), min_size=1, max_size=4),
    st.integers(1, 200),
    st.integers(10, 60),
    st.sampled_from([None, 2]),
)
def test_any_users_lengths_and_micro_batch_size_match_the_oracle(lengths, budget, window, rank):
    users = [
        [replace(e, window=window) for e in tiny.examples(own, seed)] for seed, own in enumerate(lengths)
    ]
    assert_matches_oracle(tiny.trainable("llama", rank), users, budget=budget)


def test_a_prolific_user_is_computed_within_the_token_budget(monkeypatch):
    seen, real = [], fast.packed_hidden_states
    monkeypatch.setattr(
        fast,
        "packed_hidden_states",
        lambda net, chunks, filler: seen.append(sum(map(len, chunks)) + filler) or real(net, chunks, filler),
    )
    assert_matches_oracle(tiny.trainable(), [tiny.examples([11] * 50)], budget=100)
    assert seen == [100] * 5


@pytest.mark.parametrize("device", tiny.DEVICES)
@pytest.mark.parametrize("rank", [None, 2])
@pytest.mark.parametrize("architecture", ["gpt2", "llama", "neox"])
def test_recomputed_activations_give_the_same_gradients_in_less_memory(architecture, rank, device):
    plain = tiny.trainable(architecture, rank, device)
    subject = replace(plain, recompute=True)
    assert self_check(subject, PROBES, "bf16", 128).precision == "bf16"
    assert_matches_oracle(subject, mixed_users())
    assert memory._bytes_a_token(subject, PROBES) < 0.8 * memory._bytes_a_token(plain, PROBES)


@pytest.mark.parametrize("architecture", ["gpt2", "llama"])
def test_a_base_frozen_in_bf16_changes_no_gradient_and_is_put_back(architecture):
    subject = tiny.trainable(architecture, 2)
    batch, size = [unit_of([probe]) for probe in PROBES], subject.network.get_memory_footprint()
    weights, norms = (
        copy.deepcopy(subject.model.state_dict()),
        fast.fast_gradients(subject, batch, True).norms(),
    )
    with frozen_in(subject, "bf16"):
        assert subject.network.get_memory_footprint() < 0.85 * size
        assert torch.equal(fast.fast_gradients(subject, batch, True).norms(), norms)
    assert all(map(torch.equal, weights.values(), subject.model.state_dict().values()))


@pytest.mark.parametrize(("room", "recompute"), [(1 << 40, False), (4_000_000, False), (0, True)])
def test_micro_batches_follow_the_memory(room, recompute, model_folder, monkeypatch):
    seen, real = [], gradients_module.fast_gradients

    def spy(subject, batch, *rest):
        seen.append((sum(map(length, batch)), subject.recompute))
        return real(subject, batch, *rest)

    monkeypatch.setattr(setup, "room_on", lambda *_: room)
    monkeypatch.setattr(gradients_module, "fast_gradients", spy)
    leakgauge.train(
        tiny.RECORDS[:99], model=model_folder, steps=1, batch_size=99, max_length=17, max_chunks=1
    )
    tokens, recomputed = max(seen)
    assert recomputed == recompute
    assert tokens == {0: 16, 1 << 40: 384}[room] if room != 4_000_000 else 16 < tokens < 256


def test_the_norm_of_a_large_formed_gradient_is_within_the_margin():
    gradient = torch.randn(1, 40_000_000, generator=torch.Generator().manual_seed(0))
    found = ghost.GhostGradients([ghost.ParameterGradients(slice(None), gradient)], 0).norms()
    assert float(found) == pytest.approx(float(gradient.double().norm()), rel=ghost.FP32_MARGIN / 100)


def test_the_routes_for_large_vocabularies_match_the_oracle(monkeypatch):
    monkeypatch.setattr(ghost, "_VOCABULARY_SIZED", 100)
    monkeypatch.setattr(logits, "_CACHED_COLUMNS", 64)
    assert_matches_oracle(tiny.trainable(), mixed_users())


@pytest.mark.parametrize(("architecture", "rank"), [("gpt2", None), ("gpt2", 2), ("phi", None)])
def test_products_through_onednn_match_the_oracle_and_are_self_checked(
    architecture, rank, onednn, monkeypatch
):
    subject, users, real = tiny.trainable(architecture, rank), mixed_users(), products._linear
    expected = sum(tiny.user_oracle(subject, records) for records in users)

    def error():
        total, gradients = subject.new_gradient(), Gradients(subject, users, FAST)
        plan = Plan(1, 1, 1, 1e6, 1, "uls", 4)
        with gradients.products():
            Mechanism(plan, gradients.sizes).step(gradients, total)
        return (total - expected).norm() / expected.norm()

    monkeypatch.setattr(SecretStream, "normals", lambda _, count, device: torch.zeros(count).double())
    assert error() < 1e-4
    assert self_check(subject, PROBES, "bf16", 128).precision == "bf16"
    monkeypatch.setattr(products, "_linear", lambda *args: 1.05 * real(*args))
    assert error() > 1e-2
    assert self_check(subject, PROBES, "fp32", 128).path == "exact"


@pytest.mark.parametrize("architecture", ["gemma2", "mistral", "mixtral", "bloom", "mamba"])
def test_models_beyond_the_fast_path_take_the_exact_one(architecture):
    subject = tiny.trainable(architecture)
    check = self_check(subject, PROBES, "bf16", 128)
    assert (check.path, check.precision) == ("exact", "fp32")
    assert check.note
    assert_matches_oracle(subject, mixed_users(), check)


def forget_cross_terms(monkeypatch):
    monkeypatch.setattr(ghost, "combinations_with_replacement", lambda uses, _: [(use, use) for use in uses])


def attend_across_records(monkeypatch):
    real = packing._packing
    monkeypatch.setattr(packing, "_packing", lambda lengths, *rest: real(lengths.sum(keepdims=True), *rest))


def forget_biases(monkeypatch):
    real = hooks.layer_uses
    monkeypatch.setattr(hooks, "layer_uses", lambda *args: real(*args)[:1])


def ignore_the_loss_mask(monkeypatch):
    real = fast._head

    def head(layer, hidden, batch, *rest):
        return real(
            layer, hidden, [[replace(c, scored=np.arange(len(c.ids)) > 0) for c in u] for u in batch], *rest
        )

    monkeypatch.setattr(fast, "_head", head)


@pytest.mark.parametrize(
    "plant", [forget_cross_terms, attend_across_records, forget_biases, ignore_the_loss_mask]
)
def test_the_oracle_and_the_self_check_catch_a_planted_fault(plant, monkeypatch):
    plant(monkeypatch)
    subject = tiny.trainable()
    with pytest.raises(AssertionError):
        assert_matches_oracle(subject, mixed_users())
    assert self_check(subject, PROBES, "fp32", 128).path == "exact"


def test_the_self_check_notices_slight_coupling_between_records():
    subject = tiny.trainable()
    subject.network.transformer.h[0].mlp.register_forward_hook(
        lambda _, args, output: output + 0.002 * output.detach().mean(1, keepdim=True)
    )
    assert "influence each other" in self_check(subject, PROBES, "fp32", 128).note


def test_the_self_check_tests_fresh_adapters_and_leaves_them_fresh(monkeypatch):
    subject = tiny.make_trainable(tiny.model("llama"), 2, 0)
    before = [parameter.clone() for parameter in subject.spans]
    assert self_check(subject, PROBES, "fp32", 128).path == "fast"
    assert all(map(torch.equal, before, subject.spans))
    real = hooks.layer_uses  # a fault in A's gradient alone, which is zero while B is
    monkeypatch.setattr(
        hooks,
        "layer_uses",
        lambda layer, lay, x, g: real(layer, lay, x, g * (2 if layer.out_features == 2 else 1)),
    )
    assert self_check(subject, PROBES, "fp32", 128).path == "exact"
