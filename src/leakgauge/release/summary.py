"""The verdict in words."""

from collections.abc import Sequence

from leakgauge.auditing.gates import Gates
from leakgauge.auditing.statistics import Estimate
from leakgauge.privacy.guarantee import Guarantee, proved_advantage, round_up
from leakgauge.release.evidence import Policy, TextEvaluation


def whole_advantage(guarantee: Guarantee) -> float:
    return guarantee.advantage or proved_advantage(guarantee.spends)


def bound(value: float) -> str:
    return f"{round_up(value):g}"


def interval(estimate: Estimate, style: str = ".3f") -> str:
    return f"{estimate.value:{style}} [{estimate.low:{style}}, {estimate.high:{style}}]"


def left_out(guarantee: Guarantee) -> str:
    """What a measured advantage does not cover."""
    if guarantee.statistics:
        return "not attacks that compare records with each other, or that know the other records"
    return "not the combined attack, extraction, or attacks on synthetic text or on the noised counts"


def explain(
    guarantee: Guarantee,
    policy: Policy,
    judged: Sequence[Gates],
    chosen: int | None,
    control_detected: bool,
    text: TextEvaluation | None,
) -> tuple[str, ...]:
    """The verdict in plain words, and what to change if nothing is released."""
    rungs, units = guarantee.rungs, f"{policy.unit}s"
    if chosen is not None:
        total = f"The release's epsilon in all is {bound(guarantee.epsilon)}."
        privacy = f"{_privacy(guarantee, judged[chosen])}; the limit is {policy.max_advantage:g}."
        if text:
            return (
                f"The text passed both gates and is released. {total}",
                privacy,
                usefulness(text, judged[chosen], units),
            )
        return (
            f"Model {chosen + 1} of {len(rungs)} passed both gates and is released. {total}",
            privacy,
            f"It predicts {units} that it never saw better than the base model does.",
        )
    if any(gate.contradicts_proof for gate in judged):
        return (
            "Nothing is released: the attacks did better than the proof allows, which points to a fault.",
            "Use nothing from this run. Please report this, with your settings and without your data.",
        )
    lines = [f"{'The text did not pass' if text else 'No model passed'} both gates, so nothing is released."]
    for index, gate in enumerate(judged):
        where = f"At epsilon {rungs[index].proved.epsilon:g}" if rungs else "Here"
        lines.append(f"{where}, {' and '.join(_shortfalls(gate, policy))}.")
    if not control_detected:
        lines.append(
            "The attacks missed the positive control's leak, so only a proof can pass the privacy gate."
        )
    if text and text.accuracies:
        lines.append(usefulness(text, judged[0], units))
    proof = whole_advantage(guarantee) <= (policy.max_advantage or 0)
    looser = (
        "the ladder's epsilons"
        if policy.ladder
        else "--max-advantage"
        if proof or (text and text.blur > 1)
        else "--epsilon"
    )
    if any(gate.utility == "inconclusive" for gate in judged):
        lines.append(f"Too few {units} are held out to show a gain: add {units} or raise --holdout.")
    elif any(gate.utility == "fail" for gate in judged):
        aim = "text that carries" if text else "a model that learns"
        tuning = " raise --epochs, drop any --learning-rate," * bool(rungs)
        lines.append(f"For {aim} more: add {units},{tuning} or raise {looser}.")
    if any(gate.privacy != "pass" for gate in judged):
        smaller = "lower --epsilon" if text else "give --ladder one small epsilon"
        lines.append(
            f"For the privacy gate: {smaller} (about 0.5 proves an advantage of 0.1), "
            f"or hold out more {units} with --holdout."
        )
    return tuple(lines)


def usefulness(text: TextEvaluation, gate: Gates, units: str) -> str:
    if not (right := text.accuracies):
        return (
            f"A word model that learns from it predicts real {units} better than one that learns from "
            f"public text, by {gate.gain.value:.2f} nats a token."
        )
    return (
        f"A classifier that learns from it labels about {right.synthetic:.0%} of unseen real {units} "
        f"rightly. The commonest label gives {right.commonest_label:.0%}, and text made "
        f"without the data {right.without_data:.0%}."
    )


def _privacy(guarantee: Guarantee, gate: Gates) -> str:
    whole = bound(whole_advantage(guarantee))
    if gate.privacy_basis == "proved":
        return f"It is proved that no attack on the release can have an advantage above {whole}"
    target = " on all that shaped the text" * bool(guarantee.statistics)
    return (
        f"The gauge's attacks{target} ({left_out(guarantee)}) have an advantage of at most "
        f"{bound(gate.advantage.high)}, at 95% confidence; a stronger attack could reach {whole}"
    )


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
