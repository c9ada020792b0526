"""The verdict in words."""

import math
from collections.abc import Iterator

from leakgauge.auditing.gates import Gates
from leakgauge.auditing.statistics import Estimate
from leakgauge.privacy.guarantee import Guarantee, proved_advantage, round_up
from leakgauge.release.evidence import Evaluation, Policy

ADVANTAGE = "Advantage is how well an attacker tells what was used: 0 is a coin toss, and 1 is certainty."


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
    guarantee: Guarantee, policy: Policy, evaluation: Evaluation, chosen: int | None
) -> tuple[str, ...]:
    """The verdict in plain words, and what to change if nothing is released."""
    rungs, units, judged, text = guarantee.rungs, f"{policy.unit}s", evaluation.gates, evaluation.text
    subject = "text" if text else policy.product
    if chosen is not None:
        which = f" (number {chosen + 1} of {len(rungs)}, with more noise than the first)" * (chosen > 0)
        return (
            f"The {subject}{which} passed the checks on privacy and on usefulness, and is released. "
            f"The release's epsilon in all is {bound(guarantee.epsilon)}.",
            f"{_privacy(guarantee, judged[chosen])}; the limit is {policy.max_advantage:g}. {ADVANTAGE}",
            usefulness(evaluation, judged[chosen], units),
        )
    if any(gate.contradicts_proof for gate in judged):
        return (
            "Nothing is released: the attacks did better than the proof allows, which points to a fault.",
            "Use nothing from this run. Please report this, with your settings and without your data.",
        )
    lines = [
        f"{'The text did not pass' if text else f'No {subject} passed'} both checks, so nothing is released."
    ]
    for index, gate in enumerate(judged):
        where = f"At epsilon {rungs[index].proved.epsilon:g}" if rungs else "Here"
        lines.append(f"{where}, {' and '.join(_shortfalls(gate, policy))}.")
    if evaluation.positive_control and not evaluation.positive_control.detected:
        lines.append(
            "The attacks missed a leak that was made for them to find, so only a proof can pass the "
            "privacy check."
        )
    if evaluation.accuracies:
        lines.append(usefulness(evaluation, judged[0], units))
    return (*lines, *remedies(guarantee, policy, evaluation))


def remedies(guarantee: Guarantee, policy: Policy, evaluation: Evaluation) -> Iterator[str]:
    units, judged, text = f"{policy.unit}s", evaluation.gates, evaluation.text
    proof = whole_advantage(guarantee) <= (policy.max_advantage or 0)
    looser = (
        "the epsilons in --ladder"
        if policy.ladder
        else "--max-advantage"
        if proof or (text and text.blur > 1)
        else "--epsilon"
    )
    if any(gate.utility == "inconclusive" for gate in judged):
        yield f"Too few {units} are held out to show a gain: add {units} or raise --holdout."
    elif any(gate.utility == "fail" for gate in judged):
        aim = "text that carries" if text else "a model that learns"
        tuning = " raise --epochs, drop any --learning-rate," * bool(guarantee.rungs)
        yield f"For {aim} more: add {units},{tuning} or raise {looser}."
    if any(gate.privacy != "pass" for gate in judged):
        smaller = "lower --epsilon" if guarantee.statistics else "give --ladder one small epsilon"
        yield (
            f"For the privacy check: {smaller} (about 0.5 proves an advantage of 0.1), "
            f"or hold out more {units} with --holdout."
        )


def usefulness(evaluation: Evaluation, gate: Gates, units: str) -> str:
    """Beside what one could have without the data."""
    if right := evaluation.accuracies:
        judge, rival = (
            ("A classifier that learns from it", "text made") if evaluation.text else ("It", "a guess made")
        )
        return (
            f"{judge} labels about {right.released:.0%} of unseen real {units} rightly. The commonest label "
            f"gives {right.commonest_label:.0%}, and {rival} without the data {right.without_data:.0%}."
        )
    likelier = (
        f"about {abs(math.expm1(gate.gain.value)):.0%} {'more' if gate.gain.value > 0 else 'less'} likely"
    )
    if evaluation.text:
        return (
            f"A simple model that learns from it finds each word of unseen real {units} {likelier} than "
            "one that learns from public text."
        )
    capped = " Large gains were capped, so the true figure may be higher." * (gate.gain.value > 0.3)
    return (
        f"On text that it never saw, it finds the right next word {likelier} "
        f"than the untuned model does.{capped}"
    )


def _privacy(guarantee: Guarantee, gate: Gates) -> str:
    whole = bound(whole_advantage(guarantee))
    if gate.privacy_basis == "proved":
        return f"It is proved that no attack on the release can have an advantage above {whole}"
    return (
        f"The attacks that were tried ({left_out(guarantee)}) have an advantage of at most "
        f"{bound(gate.advantage.high)}, at 95% confidence; a stronger attack could reach {whole}"
    )


def _shortfalls(gate: Gates, policy: Policy) -> list[str]:
    outcome = {"fail": "failed", "inconclusive": "was inconclusive"}
    shortfalls = []
    if gate.privacy != "pass":
        figures = (
            f"an attacker's advantage is {interval(gate.advantage)}, and the limit {policy.max_advantage:g}"
        )
        shortfalls.append(f"the privacy check {outcome[gate.privacy]} ({figures})")
    if gate.utility != "pass":
        figures = f"the gain is {interval(gate.gain)}, and its lower end must exceed {policy.min_gain:g}"
        shortfalls.append(f"the usefulness check {outcome[gate.utility]} ({figures})")
    return shortfalls
