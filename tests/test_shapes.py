"""Other records cannot change how a unit's gradient rounds."""

import pytest
import tiny
import torch
from hypothesis import given
from hypothesis import strategies as st

from leakgauge.privacy.mechanism import clipped_sum
from leakgauge.training.gradients import fast, selfcheck, shapes, source
from leakgauge.training.gradients.selfcheck import self_check
from leakgauge.training.gradients.source import Gradients
from leakgauge.training.gradients.units import length

PROBES = tiny.examples([17, 9, 6, 4])


@given(st.lists(st.integers(1, 300), max_size=40), st.sampled_from([(), (256,), (256, 64)]))
def test_each_unit_is_packed_once_in_a_shape_that_it_chose_or_that_is_public(lengths, public):
    batches = list(shapes.packed(lengths, public))
    assert sorted(index for batch, _ in batches for index in batch) == list(range(len(lengths)))
    for batch, shape in batches:
        if public and lengths[batch[0]] <= 128:
            assert shape in public and sum(lengths[index] for index in batch) <= shape
        else:
            assert (len(batch), shape) == (1, None)


def bits(subject, check, records, monkeypatch):
    """For each distinct record, the distinct gradients that training gives it at the first layer."""
    found, real = {}, fast.traced

    def spy(trainable, batch, *rest):
        trace = real(trainable, batch, *rest)
        for unit, rows in zip(batch, trace.last_gradient.split(list(map(length, batch))), strict=True):
            found.setdefault(unit[0].ids.tobytes(), set()).add(rows.float().cpu().numpy().tobytes())
        return trace

    with monkeypatch.context() as patch:
        patch.setattr(fast, "traced", spy)
        for company in (records, records[:2], [*records[1:], *records[3:4] * 150, *records[:1] * 9]):
            list(tiny.whole(Gradients(subject, tiny.alone(company), check)))
    return found


@pytest.mark.parametrize("device", tiny.DEVICES)
@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.parametrize(("architecture", "rank"), [("gpt2", None), ("llama", 2)])
def test_a_gradient_is_the_same_to_the_last_bit_in_any_company(
    architecture, rank, precision, device, monkeypatch
):
    subject, records = tiny.trainable(architecture, rank, device), tiny.examples([60, 23, 41, 9, 2, 100, 17])
    check = self_check(subject, PROBES, precision, 128, 512)
    assert (check.precision, check.batch_shapes[:1]) == (precision, (512,))
    assert [len(each) for each in bits(subject, check, records, monkeypatch).values()] == [1] * 7


def round_by(subject, measure):
    subject.network.transformer.h[0].mlp.register_forward_hook(
        lambda _, args, output: output * (1 + 2e-7 * measure(output))
    )


def test_rounding_that_follows_a_batchs_size_shows_unless_the_shape_is_fixed(monkeypatch):
    subject, records = tiny.trainable(), tiny.examples([60, 23, 41, 9])
    round_by(subject, lambda output: output.shape[1] % 7)
    check = self_check(subject, PROBES, "fp32", 128, 512)
    assert check.batch_shapes == (512,)
    assert max(map(len, bits(subject, check, records, monkeypatch).values())) == 1
    monkeypatch.setattr(source, "packed", lambda *args: ((b, None) for b, _ in shapes.packed(*args)))
    assert max(map(len, bits(subject, check, records, monkeypatch).values())) > 1


def test_where_rounding_follows_the_place_in_a_batch_each_unit_goes_alone(monkeypatch):
    subject = tiny.trainable()
    round_by(subject, lambda output: torch.arange(output.shape[1])[:, None] > 400)
    check = self_check(subject, PROBES, "fp32", 128, 512)
    assert (check.path, check.batch_shapes) == ("fast", ())
    assert max(map(len, bits(subject, check, tiny.examples([60, 23]), monkeypatch).values())) == 1


def test_an_odd_number_of_threads_gives_way_to_one_that_rounds_alike():
    subject = tiny.trainable()
    round_by(
        subject,
        lambda output: (torch.arange(output.shape[1])[:, None] > 400) * (torch.get_num_threads() == 3),
    )
    with shapes.on_threads(3):
        check = self_check(subject, PROBES, "fp32", 128, 512)
        with Gradients(subject, [], check).products():
            assert (check.batch_shapes[0], torch.get_num_threads()) == (512, 2)


@pytest.mark.parametrize("device", tiny.DEVICES)
@pytest.mark.parametrize("rank", [None, 2])
def test_one_record_beside_many_copies_of_another_moves_a_bf16_sum_by_the_clip_norm_at_most(rank, device):
    subject, (copy, added) = tiny.trainable("llama", rank, device), tiny.examples([9, 30])
    check, sums = self_check(subject, PROBES, "bf16", 128, 512), [subject.new_gradient() for _ in "ab"]
    for total, records in zip(sums, ([copy] * 500, [added, *[copy] * 500]), strict=True):
        clipped_sum(tiny.whole(Gradients(subject, tiny.alone(records), check)), 0.01, total)
    assert 0.0098 < float((sums[1] - sums[0]).norm()) <= 0.01


@pytest.mark.parametrize("slow", ["fp32", "bf16"])
def test_the_default_precision_is_the_faster(slow, monkeypatch):
    clock, real = [0.0], selfcheck.fast_gradients

    def charged(trainable, batch, bf16):
        clock[0] += 2 if bf16 == (slow == "bf16") else 1
        return real(trainable, batch, bf16)

    monkeypatch.setattr(selfcheck, "fast_gradients", charged)
    monkeypatch.setattr(selfcheck.time, "perf_counter", lambda: clock[0])
    assert self_check(tiny.trainable(), PROBES, "faster", 128).precision != slow


def test_a_long_unit_takes_few_short_ones_into_its_batch():
    lengths = [2000, *[10] * 3000]
    batches = list(shapes.packed(lengths, (12_288, 4096)))
    assert sorted(index for batch, _ in batches for index in batch) == list(range(len(lengths)))
    assert max(len(batch) * max(lengths[index] for index in batch) for batch, _ in batches) <= 2 * 12_288
