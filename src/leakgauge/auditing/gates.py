"""The two gates. They see only noised gauges and public settings, so epsilon covers their decisions."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal

from scipy import stats

from leakgauge.auditing.statistics import ALPHA, Estimate, advantage_margins, around, sampling_deviation
from leakgauge.privacy.plan import GaugePlan

Verdict = Literal["pass", "fail", "inconclusive"]
# Stricter than ALPHA: a model that learned nothing sits right at this gate's edge.
_UTILITY_ALPHA = 0.01
MOST_ATTACKS = 11  # that the privacy gauge searches


@dataclass(frozen=True)
class Readings:
    """One model's noised gauges."""

    advantage: float
    gain: float


@dataclass(frozen=True)
class Gates:
    privacy: Verdict
    privacy_basis: Literal["proved", "measured"]
    advantage: Estimate
    utility: Verdict
    gain: Estimate
    contradicts_proof: bool

    @property
    def passed(self) -> bool:
        return self.privacy == self.utility == "pass"


def _advantage_margins(plan: GaugePlan) -> tuple[float, float]:
    return advantage_margins(
        plan.member_floor, plan.held_out_floor, MOST_ATTACKS, ALPHA / plan.advantages, plan.advantage_noise
    )


def advantage_of(reading: float, plan: GaugePlan) -> Estimate:
    return around(reading, *_advantage_margins(plan))


def advantage_resolution(plan: GaugePlan) -> float:
    """The upper bound that a model with no leak typically gets: the least limit that measuring can meet."""
    # Searching thresholds and attacks finds about 2 standard deviations in pure chance.
    chance = 2 * sampling_deviation(plan.member_floor, plan.held_out_floor)
    return min(1.0, chance + _advantage_margins(plan)[1])


def gain_margin(plan: GaugePlan) -> float:
    deviation = math.hypot(plan.gain_clip / math.sqrt(plan.held_out_floor), plan.gain_noise)
    return deviation * float(stats.norm.isf(_UTILITY_ALPHA / plan.rungs))


def judge(
    readings: Readings,
    plan: GaugePlan,
    proved_advantage: float,
    max_advantage: float,
    min_gain: float,
    control_detected: bool = True,
    whole_advantage: float | None = None,
) -> Gates:
    """Attacks that missed the positive control's leak can pass nothing.

    A measurement is held against the model's own proved advantage, and the limit against the whole release's.
    """
    advantage = advantage_of(readings.advantage, plan)
    contradicts, proved = (
        advantage.low > proved_advantage,
        (whole_advantage or proved_advantage) <= max_advantage,
    )
    privacy: Verdict = "inconclusive"
    if contradicts or advantage.low > max_advantage:
        privacy = "fail"
    elif proved or (control_detected and advantage.high <= max_advantage):
        privacy = "pass"

    margin = gain_margin(plan)
    gain = Estimate(readings.gain, readings.gain - margin, readings.gain + margin)
    utility: Verdict = "pass" if gain.low > min_gain else "fail"
    if utility == "fail" and gain.high > min_gain and margin > plan.gain_clip / 2:
        utility = "inconclusive"  # too few held-out records to show even a large gain
    basis: Literal["proved", "measured"] = "proved" if proved and not contradicts else "measured"
    return Gates(privacy, basis, advantage, utility, gain, contradicts)


def refuted(gate: Gates) -> Gates:
    """Once canaries have shown that the training does not keep its guarantee."""
    return replace(gate, privacy="fail", privacy_basis="measured", contradicts_proof=True)


def choose(gates: Sequence[Gates], plan: GaugePlan) -> int | None:
    """The best rung that passes: the one with least noise, unless a later one gains clearly more."""
    passing = [index for index, gate in enumerate(gates) if gate.passed]
    if not passing or any(gate.contradicts_proof for gate in gates):
        return None
    # Three standard deviations of the noise in a difference between two readings.
    slack = 3 * math.sqrt(2) * plan.gain_noise
    best = max(gates[index].gain.value for index in passing)
    return next(index for index in passing if gates[index].gain.value >= best - slack)


def verdict(gates: Sequence[Gates], plan: GaugePlan) -> Verdict:
    if choose(gates, plan) is not None:
        return "pass"
    undecided = any("fail" not in (gate.privacy, gate.utility) for gate in gates)
    return "inconclusive" if undecided and not any(gate.contradicts_proof for gate in gates) else "fail"
