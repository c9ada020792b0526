import math

import numpy as np
import pytest
from dp_accounting.pld import privacy_loss_distribution as pld
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats

import leakgauge
from leakgauge.commands.config import resolve
from leakgauge.methods.design import design_run, design_training
from leakgauge.options import Gated, Spending
from leakgauge.privacy import accounting
from leakgauge.privacy.census import Census
from leakgauge.privacy.guarantee import round_up
from leakgauge.privacy.mixture import Mixture
from leakgauge.privacy.plan import Event

# Sampling rate, noise, steps, delta, group size, and epsilon on a fine grid: from dp-accounting for one
# record, and from an independent FFT for groups.
REFERENCE = [
    (0.01, 1.0, 1000, 1e-5, 1, 1.828244),
    (256 / 60000, 1.1, 14063, 1e-5, 1, 2.381779),
    (0.001, 0.8, 10000, 1e-6, 1, 0.947324),
    (0.004, 0.6, 750, 1e-5, 1, 3.401402),
    (0.05, 2.0, 200, 1e-5, 1, 1.560605),
    (0.1, 5.0, 500, 1e-6, 1, 2.050801),
    (0.25, 1.5, 40, 1e-5, 1, 5.942734),
    (0.02, 1.0, 1, 1e-5, 1, 0.438864),
    (0.01, 1.0, 1000, 1e-9, 1, 2.989591),
    (1.0, 5.0, 100, 1e-5, 1, 9.997256),
    (0.01, 1.0, 1000, 1e-5, 2, 3.979089),
    (0.01, 4.0, 1000, 1e-5, 2, 0.579659),
    (0.01, 2.0, 1000, 1e-5, 8, 6.460186),
    (0.01, 4.0, 1000, 1e-5, 8, 2.685885),
    (0.01, 4.0, 1000, 1e-5, 32, 13.952720),
    (0.001, 2.0, 2000, 1e-6, 32, 3.713392),
    (1.0, 10.0, 100, 1e-5, 2, 9.997256),
]


@pytest.mark.parametrize(("q", "noise", "steps", "delta", "group", "expected"), REFERENCE)
def test_epsilon_matches_the_reference(q, noise, steps, delta, group, expected):
    found = leakgauge.account(
        sampling_rate=q, noise_multiplier=noise, steps=steps, delta=delta, group_size=group
    )
    assert expected - 0.001 <= found.epsilon <= 1.01 * expected


@settings(max_examples=25)
@given(st.floats(1e-4, 0.99), st.floats(0.5, 30), st.integers(1, 16))
def test_one_step_matches_the_library_in_both_directions(q, noise, group):
    mixture, counts = Mixture(Event(q, noise, 1, group)), np.arange(group + 1)
    grid = mixture.span / 300
    ours = mixture.distribution(grid)
    theirs = pld.from_mixture_gaussian_mechanism(
        noise, counts, stats.binom.pmf(counts, group, q), value_discretization_interval=grid
    )
    for side in ("_pmf_remove", "_pmf_add"):
        found, expected = (
            getattr(d, side).get_delta_for_epsilon(np.arange(300) * grid) for d in (ours, theirs)
        )
        assert found == pytest.approx(expected, rel=1e-4, abs=1e-14)


@pytest.mark.parametrize(
    ("q", "noise", "group"), [(0.2, 2, 4), (0.01, 0.4, 1), (0.003, 1, 256), (0.9, 40, 1024)]
)
def test_one_step_matches_direct_integration(q, noise, group):
    found, counts = accounting.epsilon([Event(q, noise, 1, group)], 1e-6), np.arange(group + 1)
    x, step = np.linspace(-12 * noise, 12 * noise + group, 20_000, retstep=True)
    present = stats.norm.pdf(x[:, None], counts, noise) @ stats.binom.pmf(counts, group, q)

    def delta(epsilon):
        return np.maximum(present - np.exp(epsilon + stats.norm.logpdf(x, 0, noise)), 0).sum() * step

    assert delta(found) <= 1.001e-6 < delta(0.995 * found)


@pytest.mark.parametrize(
    ("group", "tight", "generic"),
    [(1, 0.7215, 0.7215), (2, 1.526, 1.54), (8, 7.203, 7.92), (16, 16.64, None)],
)
def test_a_group_is_priced_tightly_beside_generic_group_privacy(group, tight, generic):
    found = leakgauge.account(
        sampling_rate=0.01, noise_multiplier=2, steps=1000, delta=1e-6, group_size=group
    )
    assert found.epsilon == pytest.approx(tight, rel=0.002)
    assert found.generic_epsilon == (generic and pytest.approx(generic, rel=0.01))
    assert ("Generic group privacy" in str(found)) == (group > 1)


@pytest.mark.parametrize("noise", [0.8, 3.0, 40.0])
def test_proved_bounds_match_the_gaussian_closed_form(noise):
    mu, bounds = 2 / noise, accounting.proved_bounds([Event(1, noise, 4)], 1e-6)
    for found, exact in [
        (bounds.advantage, 2 * stats.norm.cdf(mu / 2) - 1),
        (bounds.tpr_at_1pct, stats.norm.sf(stats.norm.isf(0.01) - mu)),
    ]:
        assert exact - 1e-9 <= found <= 1.01 * exact


def test_the_proved_advantage_with_sampling():
    assert accounting.advantage([Event(0.0256, 1.2302, 1000)]) == pytest.approx(0.299, abs=0.001)


@settings(max_examples=30)
@given(st.floats(0.05, 20), st.floats(0.001, 1), st.integers(1, 2000), st.sampled_from([1, 1, 3, 32]))
def test_calibration_is_safe_and_tight(target, q, steps, group):
    found = leakgauge.account(sampling_rate=q, steps=steps, delta=1e-6, epsilon=target, group_size=group)
    assert 0.99 * target <= found.epsilon <= target


@pytest.mark.parametrize(
    "fault",
    [
        {"noise_multiplier": math.nan},
        {"noise_multiplier": math.inf},
        {"noise_multiplier": 0.001},
        {"noise_multiplier": None},
        {"epsilon": 1.0},
        {"noise_multiplier": None, "epsilon": 0.0},
        {"noise_multiplier": None, "epsilon": math.nan},
        {"sampling_rate": 0.0},
        {"sampling_rate": 1.5},
        {"steps": 0},
        {"steps": 2.5},
        {"steps": 10**9},
        {"delta": 0.0},
        {"delta": 1.0},
        {"delta": math.nan},
        {"group_size": 0},
        {"group_size": 64, "sampling_rate": 0.9},
    ],
    ids=str,
)
def test_settings_that_cannot_be_priced_are_refused(fault):
    with pytest.raises(leakgauge.UsageError):
        leakgauge.account(
            **{"sampling_rate": 0.01, "steps": 10, "delta": 1e-5, "noise_multiplier": 1.0} | fault
        )


@given(st.floats(1e-6, 1e4))
def test_a_printed_bound_is_never_below_the_true_one(value):
    assert value <= round_up(value) <= value * 1.01


def test_a_ladder_costs_the_composition_of_its_rungs():
    events = [Event(0.1, accounting.calibrate(e, 1e-5, 0.1, 30), 30) for e in (8, 2, 0.5)]
    assert accounting.epsilon(events, 1e-5) == pytest.approx(8.25, abs=0.01)
    assert accounting.epsilon([*events, Event(1, 10, 6)], 1e-5) == pytest.approx(8.33, abs=0.01)


def independent_total(guarantee):
    prv = pytest.importorskip("prv_accountant")
    events = [rung.plan.event for rung in guarantee.rungs] + (
        [guarantee.gauges.spend.event] if guarantee.gauges else []
    )
    steps, count = [event.steps for event in events], guarantee.count
    parts = [prv.PoissonSubsampledGaussianMechanism(e.sampling_rate, e.noise_multiplier) for e in events]
    accountant = prv.PRVAccountant(parts, max_self_compositions=steps, eps_error=0.01, delta_error=1e-10)
    mu = math.sqrt(count.readings) / count.noise_multiplier
    tails = stats.norm.cdf(np.array([mu / 2, -mu / 2]) - count.epsilon / mu)
    assert tails[0] - math.exp(count.epsilon) * tails[1] <= count.delta
    return count.epsilon + accountant.compute_epsilon(guarantee.delta - count.delta, steps)[1]


def test_the_default_ladder_fits_the_budget_with_everything_charged():
    design = design_run(resolve(Gated, {}), Census(7600))
    top, middle, bottom = (rung.proved.epsilon for rung in design.guarantee.rungs)
    assert (top / middle, middle / bottom) == pytest.approx((4, 4), rel=0.02)
    assert 7.9 <= design.guarantee.epsilon <= 8
    assert design.guarantee.epsilon == pytest.approx(independent_total(design.guarantee), abs=0.02)


def test_too_few_records_get_one_model_whose_advantage_is_proved():
    design = design_run(resolve(Gated, {}), Census(1200))
    (rung,) = design.guarantee.rungs
    assert 0.07 <= rung.proved.advantage <= 0.1
    assert "held-out" in design.reason
    assert 0.098 < design.guarantee.advantage <= 0.1
    assert design.guarantee.epsilon == pytest.approx(independent_total(design.guarantee), abs=0.02)


@pytest.mark.parametrize(("epsilon", "count"), [(0.02, 10), (0.5, 300), (3, 100_000), (50, 5000)])
def test_the_total_never_exceeds_the_budget(epsilon, count):
    assert design_run(resolve(Gated, {"epsilon": epsilon}), Census(count)).guarantee.epsilon <= epsilon
    assert (
        0.99 * epsilon
        <= design_training(resolve(Spending, {"epsilon": epsilon}), Census(count)).guarantee.epsilon
        <= epsilon
    )


def test_a_user_level_run_charges_its_histogram_too():
    design = design_run(resolve(Gated, {"user": "u"}), Census(7600, (0.2, 0.2, 0.2, 0.2, 0.2)))
    assert (design.guarantee.unit, design.guarantee.count.readings) == ("user", 2)
    assert 7.9 <= design.guarantee.epsilon <= 8
    assert design.guarantee.epsilon == pytest.approx(independent_total(design.guarantee), abs=0.02)


@settings(max_examples=10)
@given(st.floats(0.02, 60), st.integers(10, 20_000), st.integers(1, 40), st.sampled_from(["els", "uls"]))
def test_the_total_for_users_never_exceeds_the_budget(epsilon, users, most, method):
    options = {"user": "u", "epsilon": epsilon, "method": method}
    guarantee = design_run(resolve(Gated, options), Census(users, (1 / most,) * most)).guarantee
    assert guarantee.epsilon <= epsilon
    for rung in guarantee.rungs:
        assert rung.plan.event.group_size == (rung.plan.cap if method == "els" else 1)


def test_a_ladder_above_a_stated_budget_is_refused():
    with pytest.raises(leakgauge.UsageError, match="more than --epsilon"):
        design_run(resolve(Gated, {"ladder": "8,2", "epsilon": 8}), Census(1000))
