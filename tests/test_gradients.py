"""The oracle test, and the self-check that repeats it on the user's model."""

from dataclasses import replace

import numpy as np
import pytest
import tiny
import torch
from hypothesis import given
from hypothesis import strategies as st

from leakgauge.privacy import ghost
from leakgauge.privacy.mechanism import clipped_sum
from leakgauge.training import fast, packing, taps
from leakgauge.training.loop import Gradients
from leakgauge.training.recipe import SelfCheck
from leakgauge.training.selfcheck import self_check

FAST = SelfCheck("fast", "fp32")
LENGTHS = [60, 23, 23, 9, 2]
PROBES = tiny.examples([17, 9, 6])


def assert_matches_oracle(subject, examples, check=FAST, budget=512, tolerance=1e-4):
    gradients = torch.stack([tiny.oracle(subject, example) for example in examples])
    norms = gradients.norm(dim=1)
    clip = float(norms.median())  # leaves some records unclipped
    batches = list(Gradients(subject, examples, check, budget)(range(len(examples))))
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
    assert self_check(subject, PROBES, False, 128).path == "fast"
    assert_matches_oracle(subject, tiny.examples(LENGTHS))


@pytest.mark.parametrize("device", tiny.DEVICES)
@pytest.mark.parametrize("rank", [None, 2])
@pytest.mark.parametrize("architecture", ["gpt2", "llama", "neox"])
def test_bf16_matches_the_oracle_to_its_precision(architecture, rank, device):
    subject = tiny.trainable(architecture, rank, device)
    check = self_check(subject, PROBES, True, 128)
    assert (check.path, check.precision) == ("fast", "bf16")
    assert_matches_oracle(subject, tiny.examples(LENGTHS), check, tolerance=0.05)


@given(st.lists(st.integers(2, 50), min_size=1, max_size=6), st.integers(1, 200), st.sampled_from([None, 2]))
def test_any_lengths_and_micro_batch_size_match_the_oracle(lengths, budget, rank):
    assert_matches_oracle(tiny.trainable("llama", rank), tiny.examples(lengths), budget=budget)


def test_the_routes_for_large_vocabularies_match_the_oracle(monkeypatch):
    monkeypatch.setattr(ghost, "_VOCABULARY_SIZED", 100)
    monkeypatch.setattr(fast, "_HEAD_BLOCK", 64)
    assert_matches_oracle(tiny.trainable(), tiny.examples(LENGTHS))


@pytest.mark.parametrize("architecture", ["gemma2", "mistral", "mixtral", "bloom", "mamba"])
def test_models_beyond_the_fast_path_take_the_exact_one(architecture):
    subject = tiny.trainable(architecture)
    check = self_check(subject, PROBES, True, 128)
    assert (check.path, check.precision) == ("exact", "fp32")
    assert check.note
    assert_matches_oracle(subject, tiny.examples(LENGTHS), check)


def forget_cross_terms(monkeypatch):
    monkeypatch.setattr(ghost, "combinations_with_replacement", lambda uses, _: [(use, use) for use in uses])


def attend_across_records(monkeypatch):
    def one_sequence(network, batch, layout):
        return packing.packed_hidden_states(network, batch, ghost.Layout([len(layout.unit)], network.device))

    monkeypatch.setattr(fast, "packed_hidden_states", one_sequence)


def forget_biases(monkeypatch):
    real = taps.layer_uses
    monkeypatch.setattr(taps, "layer_uses", lambda *args: real(*args)[:1])


def ignore_the_loss_mask(monkeypatch):
    real = fast._head

    def head(layer, hidden, batch, bf16):
        return real(layer, hidden, [replace(e, scored=np.arange(len(e.ids)) > 0) for e in batch], bf16)

    monkeypatch.setattr(fast, "_head", head)


@pytest.mark.parametrize(
    "plant", [forget_cross_terms, attend_across_records, forget_biases, ignore_the_loss_mask]
)
def test_the_oracle_and_the_self_check_catch_a_planted_fault(plant, monkeypatch):
    plant(monkeypatch)
    subject = tiny.trainable()
    with pytest.raises(AssertionError):
        assert_matches_oracle(subject, tiny.examples(LENGTHS))
    assert self_check(subject, PROBES, False, 128).path == "exact"


def test_the_self_check_notices_slight_coupling_between_records():
    subject = tiny.trainable()
    subject.network.transformer.h[0].mlp.register_forward_hook(
        lambda _, args, output: output + 0.002 * output.detach().mean(1, keepdim=True)
    )
    assert "influence each other" in self_check(subject, PROBES, False, 128).note


def test_the_self_check_tests_fresh_adapters_and_leaves_them_fresh(monkeypatch):
    subject = tiny.make_trainable(tiny.model("llama"), 2, 0)
    before = [parameter.clone() for parameter in subject.spans]
    assert self_check(subject, PROBES, False, 128).path == "fast"
    assert all(map(torch.equal, before, subject.spans))
    real = taps.layer_uses  # a fault in A's gradient alone, which is zero while B is
    monkeypatch.setattr(
        taps,
        "layer_uses",
        lambda layer, lay, x, g: real(layer, lay, x, g * (2 if layer.out_features == 2 else 1)),
    )
    assert self_check(subject, PROBES, False, 128).path == "exact"
