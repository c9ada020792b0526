"""Lower bounds on epsilon from one training, in which each canary was included on its own fair coin."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray
from scipy import optimize, special, stats

from leakgauge.auditing.findings import Claim, MeasuredEpsilon
from leakgauge.auditing.statistics import ALPHA, advantage_margins
from leakgauge.privacy import accounting
from leakgauge.privacy.gauges import Scores, best_advantage
from leakgauge.privacy.plan import MAX_NOISE, Event, least_noise

# The shares of canaries guessed "in" and "out". Fixed beforehand; the error rate is divided among them.
_GUESSES = ((0.02, 0), (0.08, 0), (0.05, 0.05), (0.25, 0.25))
_REFUTING_ALPHA = 0.001  # a refutation accuses the trainer, and blocks a release


@dataclass(frozen=True)
class Guesses:
    canaries: int
    made: int
    right: int


def guess(scores: Scores, included: NDArray[np.bool_]) -> list[Guesses]:
    """Ties go by position, which says nothing of the coins."""
    ranked, count = included[np.argsort(-scores, kind="stable")], len(scores)
    sizes = ((math.ceil(top * count), math.ceil(bottom * count)) for top, bottom in _GUESSES)
    return [Guesses(count, a + b, int(ranked[:a].sum() + (~ranked[count - b :]).sum())) for a, b in sizes]


def measure(tried: Sequence[Guesses], delta: float, event: Event | None) -> MeasuredEpsilon:
    alpha, perfect = ALPHA / len(tried), [replace(guesses, right=guesses.made) for guesses in tried]
    shown, best = (max(steinke(g, delta, alpha) for g in each) for each in (tried, perfect))
    return MeasuredEpsilon(shown, by_curve(tried, delta, alpha, event or Event(1.0, 1.0, 1)), best, delta)


def refutes(scores: Scores, included: NDArray[np.bool_], claim: Claim) -> bool:
    tried = guess(scores, included)
    alpha = _REFUTING_ALPHA / 2 / len(tried)
    # The one-run tests are thresholds on the same counts, so together they err no more than the bolder one.
    if any(_steinke_p(guesses, claim.epsilon, claim.delta) < alpha for guesses in tried):
        return True
    if claim.event is None:
        return False
    # They allow for all canaries leaking at once, which blunts them against a mechanism with sampling.
    # The advantage takes canaries as independent, as the privacy gate does with records.
    sides = scores[included], scores[~included]
    margin = advantage_margins(len(sides[0]), len(sides[1]), 1, _REFUTING_ALPHA / 2)[0]
    beaten = best_advantage([sides], 1, 1) - margin > accounting.advantage([claim.event])
    return beaten or _any_rejects(tried, alpha, claim.event)


def steinke(guesses: Guesses, delta: float, alpha: float) -> float:
    """Steinke, Nasr and Jagielski 2023."""
    if _steinke_p(guesses, 0, delta) >= alpha:
        return 0.0
    return float(optimize.brentq(lambda epsilon: _steinke_p(guesses, epsilon, delta) - alpha, 0, 30))


def _steinke_p(guesses: Guesses, epsilon: float, delta: float) -> float:
    fewer = np.arange(guesses.right + 1)
    tails = stats.binom.sf(guesses.right - 1 - fewer, guesses.made, special.expit(epsilon))
    slack = ((tails[1:] - tails[0]) / fewer[1:]).max(initial=0)
    return float(tails[0] + 2 * guesses.canaries * delta * slack)


def by_curve(tried: Sequence[Guesses], delta: float, alpha: float, event: Event) -> float:
    """The epsilon of this mechanism at the least noise that the guesses rule out."""
    low, high = least_noise(event.sampling_rate, event.group_size), MAX_NOISE
    while high > 1.002 * low:
        middle = math.sqrt(low * high)
        rejected = _any_rejects(tried, alpha, replace(event, noise_multiplier=middle))
        low, high = (low, middle) if rejected else (middle, high)
    return 0.0 if high == MAX_NOISE else accounting.epsilon([replace(event, noise_multiplier=high)], delta)


def _any_rejects(tried: Sequence[Guesses], alpha: float, event: Event) -> bool:
    slopes, intercepts = accounting.tpr_lines([event])
    return any(rejects(g, alpha, lambda tpr: float(((tpr - intercepts) / slopes).max())) for g in tried)


def rejects(guesses: Guesses, alpha: float, least_fpr: Callable[[float], float]) -> bool:
    """Mahloujifar, Melis and Chaudhuri 2024: whether the guesses are too good for this trade-off curve."""
    right = alpha * guesses.right / guesses.canaries
    wrong = alpha * (guesses.made - guesses.right) / guesses.canaries
    for count in reversed(range(guesses.right)):
        if (more := least_fpr(right) - wrong) <= 0:
            break
        right, wrong = min(1, right + more * count / (guesses.made - count)), wrong + more
    return right + wrong > guesses.made / guesses.canaries
