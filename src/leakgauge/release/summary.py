"""The verdict in words."""

from collections.abc import Sequence

from leakgauge.auditing.gates import Gates
from leakgauge.auditing.statistics import Estimate
from leakgauge.privacy.guarantee import Guarantee, proved_advantage, round_up
from leakgauge.release.evidence import Policy

LEFT_OUT = "not the combined attack, extraction, or attacks on synthetic text or on the noised counts"


def whole_advantage(guarantee: Guarantee) -> float:
    return guarantee.advantage or proved_advantage(guarantee.spends)


def bound(value: float) -> str:
    return f"{round_up(value):g}"


def interval(estimate: Estimate, style: str = ".3f") -> str:
    return f"{estimate.value:{style}} [{estimate.low:{style}}, {estimate.high:{style}}]"


def explain(
    guarantee: Guarantee, policy: Policy, judged: Sequence[Gates], chosen: int | None, control_detected: bool
) -> tuple[str, ...]:
    """The verdict in plain words, and what to change if nothing is released."""
    rungs, limit, units = guarantee.rungs, policy.max_advantage, f"{policy.unit}s"
    if chosen is not None:
        gate, whole = judged[chosen], bound(whole_advantage(guarantee))
        evidence = f"It is proved that no attack on the release can have an advantage above {whole}"
        if gate.privacy_basis == "measured":
            evidence = (
                f"The gauge's attacks ({LEFT_OUT}) have an advantage of at most "
                f"{bound(gate.advantage.high)}, at 95% confidence; a stronger attack could reach {whole}"
            )
        elif guarantee.advantage is None:
            evidence += ". This run was planned to meet the limit with its model alone, which it does"
        return (
            f"Model {chosen + 1} of {len(rungs)} passed both gates and "
            + ("is released." if policy.product == "model" else "its synthetic text is released.")
            + f" The release's epsilon in all is {bound(guarantee.epsilon)}.",
            f"{evidence}; the limit is {limit:g}.",
            f"It predicts {units} that it never saw better than the base model does.",
        )
    if any(gate.contradicts_proof for gate in judged):
        return (
            "Nothing is released: the attacks did better than the proof allows, which points to a fault.",
            "Use no model from this run. Please report this, with your settings and without your data.",
        )
    lines = ["No model passed both gates, so nothing is released."]
    for rung, gate in zip(rungs, judged, strict=False):
        lines.append(f"At epsilon {rung.proved.epsilon:g}, {' and '.join(_shortfalls(gate, policy))}.")
    if not control_detected:
        lines.append(
            "The attacks missed the positive control's leak, so only a proof can pass the privacy gate."
        )
    if any(gate.utility == "inconclusive" for gate in judged):
        lines.append(f"Too few {units} are held out to show a gain: add {units} or raise --holdout.")
    elif any(gate.utility == "fail" for gate in judged):
        looser = (
            "--max-advantage"
            if len(rungs) == 1 and not policy.ladder
            else "the ladder's epsilons"
            if policy.ladder
            else "--epsilon"
        )
        lines.append(
            f"For a model that learns more: add {units}, raise --steps, drop any --learning-rate, "
            f"or raise {looser}."
        )
    if any(gate.privacy != "pass" for gate in judged):
        lines.append(
            "For the privacy gate: give --ladder one small epsilon (about 0.5 proves an advantage of 0.1), "
            f"or hold out more {units} with --holdout."
        )
    return tuple(lines)


def _shortfalls(gate: Gates, policy: Policy) -> list[str]:
    outcome = {"fail": "failed", "inconclusive": "was inconclusive"}
    shortfalls = []
    if gate.privacy != "pass":
        figures = f"advantage {interval(gate.advantage)}, limit {policy.max_advantage:g}"
        shortfalls.append(f"the privacy gate {outcome[gate.privacy]} ({figures})")
    if gate.utility != "pass":
        figures = f"gain {interval(gate.gain)}, whose lower end must exceed {policy.min_gain:g}"
        shortfalls.append(f"the utility gate {outcome[gate.utility]} ({figures})")
    return shortfalls
