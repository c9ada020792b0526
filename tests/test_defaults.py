import pytest
import tiny
import torch
from hypothesis import given
from hypothesis import strategies as st

from leakgauge.privacy.plan import Plan
from leakgauge.training import defaults
from leakgauge.training.gradients.source import Gradients
from leakgauge.training.loop import fit
from leakgauge.training.optimizer import optimizer_for
from leakgauge.training.recipe import SelfCheck
from leakgauge.training.tolerance import noise_tolerance


@given(st.integers(10, 10**7), st.none() | st.integers(1, 5000))
def test_a_default_schedule_visits_each_record_at_least_once(records, batch_size):
    size, steps = defaults.schedule(records, records, batch_size, None)
    assert records <= min(size, records) * steps <= 5 * records


@pytest.mark.parametrize("device", tiny.DEVICES)
def test_a_fragile_model_gets_a_lower_tolerance_and_keeps_its_weights(device):
    sturdy, fragile = (tiny.trainable("llama-untied", 2, device) for _ in range(2))
    fragile.network.lm_head.weight.data *= 4
    before = [parameter.clone() for parameter in fragile.spans]
    text = tiny.examples([30, 30])
    assert noise_tolerance(fragile, text, 0.1) < noise_tolerance(sturdy, text, 0.1) / 2
    assert noise_tolerance(sturdy, text, 1e-5) == 1e-5
    assert all(map(torch.equal, before, fragile.spans))


@pytest.mark.parametrize("steps", [16, 200])
def test_at_the_default_rate_noise_moves_the_weights_by_the_tolerance(steps):
    subject, plan = tiny.trainable(), Plan(0.1, 1, steps, 1, 100)
    before = torch.nn.utils.parameters_to_vector(subject.spans).detach()
    fit(
        Gradients(subject, [], SelfCheck("fast", "fp32")), plan, defaults.learning_rate(plan, False, 0.01), ""
    )
    moved = torch.nn.utils.parameters_to_vector(subject.spans).detach() - before
    assert float(moved.std()) == pytest.approx(0.01, rel=0.1)


def test_a_private_step_is_the_gradient_in_deviations_of_the_noise_up_to_two():
    weight = torch.nn.Parameter(torch.ones(4))
    optimizer = optimizer_for(Plan(0.1, 2, 5, 3, 12), [weight], 0.1)  # the noise's deviation is 0.5
    for _ in range(2):
        weight.grad = torch.tensor([0, 0.25, -0.75, 40])
        optimizer.step()
    assert weight.tolist() == pytest.approx([1, 0.9, 1.3, 0.6])
    assert not optimizer.state
