"""The first screen: the evidence for a reader who has never heard of epsilon."""

import math
from collections.abc import Iterator

from leakgauge.release.evidence import Evidence
from leakgauge.release.summary import left_out, usefulness, whole_advantage


def right_guesses(advantage: float) -> int:
    """Of 100, when half of the people asked about are members. Rounded up, since it is an upper bound."""
    return min(math.ceil(round(50 + 50 * advantage, 9)), 100)


_OUTCOMES = {
    "pass": "The model met the limits set for privacy and for usefulness, and {} is released.",
    "fail": "No model met the limits set for both privacy and usefulness, so nothing is released.",
    "inconclusive": "The tests could not show that the limits are met, so nothing is released.",
    "not evaluated": "The model was trained with privacy protection, but not tested for leaks or usefulness.",
    "planned": "This is a plan. Nothing has been trained, tested or released under it.",
}
_TEXT_OUTCOMES = {
    "pass": "The synthetic text met the limits set for privacy and for usefulness, and is released.",
    "fail": "The synthetic text missed the limit for privacy or for usefulness, and is not released.",
}


def opening(evidence: Evidence) -> list[str]:
    text = evidence.specification.policy.product == "synthetic text"
    lines = [_OUTCOMES[evidence.verdict].format("synthetic text that it wrote" if text else "it")]
    if text and evidence.guarantee.statistics and evidence.verdict in _TEXT_OUTCOMES:
        lines = [_TEXT_OUTCOMES[evidence.verdict]]
    if any(gate.contradicts_proof for gate in evidence.evaluation.gates):
        return [*lines, "The attacks did better than should be possible. That points to a fault in training."]
    lines.append(" ".join(_risk(evidence)))
    if evidence.guarantee.unit == "record":
        lines.append("Protection is for one record at a time. Someone with several is protected less.")
    if (judged := evidence.evaluation.text) and evidence.verdict == "pass":
        gate = evidence.evaluation.gates[evidence.dissemination.released_rung or 0]
        useful = usefulness(judged, gate, f"{evidence.guarantee.unit}s")
        lines.append(
            f"{useful} The text is invented, and parts will be odd or false. Read it before you use it."
        )
    elif text and not evidence.guarantee.statistics:
        lines.append("No limit was set on the text's own quality. Read it before you rely on it.")
    return [*lines, *cautions(evidence)]


def _risk(evidence: Evidence) -> Iterator[str]:
    policy, judged = evidence.specification.policy, evidence.evaluation.gates
    rung = evidence.dissemination.released_rung or 0
    whose = "one person's records were" if policy.unit == "user" else "one particular record was"
    yield f"Could someone who has the release tell whether {whose} used?"
    yield "A coin toss is right 50 times in 100."
    if judged:
        tried = right_guesses(judged[rung].advantage.high)
        target = "the model" if evidence.verdict == "pass" else "the first model"
        target = "all that shaped the text" if evidence.guarantee.statistics else target
        yield f"The attacks that were tried on {target} ({left_out(evidence.guarantee)}) are right"
        yield f"at most {tried} times, as far as a sample can show."
    if (most := right_guesses(whole_advantage(evidence.guarantee))) < 100:
        yield f"It is proved that no attack on the release, now or later, is right more than {most} times."
    else:
        yield "The proof does not rule out a future attack that is almost always right."
    if evidence.guarantee.count is None:
        yield "The counts are public, so whoever knows all the other records can tell that one is there."
    if policy.max_advantage is not None and evidence.guarantee.advantage is not None:
        yield "One of the two figures" if judged else "The proof, or else the attacks tried,"
        yield f"must be {50 + 50 * policy.max_advantage:g} or less."


def cautions(evidence: Evidence) -> list[str]:
    specification = evidence.specification
    if not specification.stored_before_training:
        return [
            "Caution: no policy was stored before training, so the limits may have been chosen afterwards."
        ]
    if late := dict.fromkeys(change.name for change in specification.changes if change.after_training):
        return [f"Caution: the policy was changed after training began ({', '.join(late)})."]
    return []


def odds_line(epsilon: float, delta: float, unit: str) -> str:
    factor = (
        f"{math.ceil(100 * math.exp(epsilon)) / 100:,.2f}"
        if epsilon < 20
        else f"e to the power {epsilon:.0f}"
    )
    return (
        f"Including one {unit} makes any outcome, such as what an attacker concludes from the whole release, "
        f"at most {factor} times as likely, plus a chance of {delta:g}."
    )
