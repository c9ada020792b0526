"""The one-run bounds on epsilon, against published vectors and a simulated Gaussian mechanism."""

import numpy as np
import pytest
from scipy import optimize, special

from leakgauge.auditing import lower_bounds
from leakgauge.auditing.canaries import exposure
from leakgauge.auditing.findings import Claim
from leakgauge.auditing.lower_bounds import Guesses
from leakgauge.privacy import accounting
from leakgauge.privacy.plan import Event


@pytest.mark.parametrize(
    ("guesses", "steinke", "mu", "by_curve"),
    [
        (Guesses(1000, 100, 75), 0.699, 0.269, 1.006),
        (Guesses(1000, 100, 90), 1.626, 0.603, 2.456),
        (Guesses(1000, 100, 100), 3.465, 1.226, 5.549),
        (Guesses(1000, 1000, 1000), 5.782, 2.368, 12.335),
        (Guesses(100_000, 1500, 1429), 2.669, 0.782, 3.299),
    ],
)
def test_reference_values(guesses, steinke, mu, by_curve):
    def rejected(shift):
        return lower_bounds.rejects(guesses, 0.05, lambda y: special.ndtr(special.ndtri(y) - shift)) - 0.5

    assert lower_bounds.steinke(guesses, 1e-5, 0.05) == pytest.approx(steinke, abs=0.002)
    assert optimize.bisect(rejected, 0.01, 5, xtol=1e-4) == pytest.approx(mu, abs=0.002)
    assert 0.98 * by_curve <= lower_bounds.by_curve([guesses], 1e-5, 0.05, Event(1, 1, 1)) <= by_curve + 0.002


def audited(event, cut, generator, count=1000):
    """The best that an attacker can do: each canary has a coordinate of the noised sums to itself."""
    included = generator.random(count) < 0.5
    drawn = generator.binomial(event.steps * event.group_size, event.sampling_rate, count) * included
    noise = generator.normal(0, event.noise_multiplier * event.steps**0.5 / cut, count)
    return drawn + noise, included


@pytest.mark.parametrize(
    "event", [Event(1, 20, 1), Event(1, 1.1, 1), Event(0.1, 1, 30), Event(0.1, 4, 30, 4)]
)
def test_an_honest_mechanism_is_not_refuted_and_a_tenth_of_the_noise_is(event):
    generator = np.random.default_rng(0)
    claim = Claim(accounting.epsilon([event], 1e-5), 1e-5, event.group_size, event)
    honest = [audited(event, 1, generator) for _ in range(60)]
    assert sum(lower_bounds.refutes(*outcome, claim) for outcome in honest) <= 1
    assert sum(lower_bounds._any_rejects(lower_bounds.guess(*o), 0.05 / 4, event) for o in honest) <= 3
    assert all(lower_bounds.refutes(*audited(event, 10, generator), claim) for _ in range(10))


def test_tied_scores_show_no_epsilon():
    generator = np.random.default_rng(0)
    found = [
        max(lower_bounds.steinke(g, 1e-5, 0.05 / 4) for g in lower_bounds.guess(np.zeros(400), coins))
        for coins in generator.random((200, 400)) < 0.5
    ]
    assert np.count_nonzero(found) <= 10


def test_exposure_is_the_rank_among_secrets_that_were_left_out():
    found = exposure(np.array([9.0, 5, -1]), np.arange(7.0))
    assert (found.most, found.ceiling, found.mean) == pytest.approx((3, 3, (3 + np.log2(8 / 3) + 0) / 3))
    assert exposure(*np.random.default_rng(0).normal(size=(2, 20_000))).mean == pytest.approx(1.44, abs=0.05)
