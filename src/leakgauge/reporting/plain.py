"""The first page: the evidence for a reader who has never heard of epsilon."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

from leakgauge.auditing.gates import Gates
from leakgauge.release.evidence import Evidence
from leakgauge.release.summary import left_out, usefulness, whole_advantage

_OUTCOMES = {
    "pass": "The {} met the limits set for privacy and for usefulness, and is released.",
    "fail": "The {} missed the limit for privacy or for usefulness, so nothing is released.",
    "inconclusive": "The tests could not show that the {} meets the limits, so nothing is released.",
    "not evaluated": "The {} was trained with privacy protection, but not tested for leaks or usefulness.",
    "planned": "This is a plan. No {} has been made, tested or released under it.",
}
NEXT_STEPS = {
    "pass": "Decide whether the remaining risk suits the purpose and the recipients. If so, sign below, and "
    "share only the folder named release.",
    "fail": "Share nothing. The operator can try again with more data or other settings, which spends more "
    "privacy.",
    "inconclusive": "Share nothing yet. The tests had too few records to tell; the operator can try again "
    "with more.",
}


@dataclass(frozen=True)
class Check:
    question: str
    result: str
    meaning: str


def right_guesses(advantage: float) -> int:
    """Of 100, when half of the people asked about are members. Rounded up, since it is an upper bound."""
    return min(math.ceil(round(50 + 50 * advantage, 9)), 100)


def outcome(evidence: Evidence) -> str:
    if any(gate.contradicts_proof for gate in evidence.evaluation.gates):
        return (
            "The attacks did better than should be possible. That points to a fault, so nothing is released."
        )
    return _OUTCOMES[evidence.verdict].format(evidence.specification.policy.product)


def product(evidence: Evidence) -> str:
    text, classifier = evidence.dissemination.synthetic, evidence.evaluation.classifier
    if evidence.specification.policy.product == "synthetic text":
        kind = "rows of a table, each with text" if _is_table(evidence) else "records of text"
        return f"{text.records:,} invented {kind}" if text else f"Invented {kind}"
    if evidence.specification.policy.product == "classifier":
        return f"A model that sorts text into {f'{len(classifier.labels):,} ' if classifier else ''}classes"
    return "A language model, tuned on the data"


def protected(evidence: Evidence) -> str:
    if evidence.guarantee.unit == "user":
        return "Each person, with all the records under their id."
    return (
        "Each single record. This is not the same as a person: someone with several records is protected "
        "less."
    )


def not_covered(evidence: Evidence) -> str:
    several = "a person with several ids; what" if evidence.guarantee.unit == "user" else "what"
    counts = (
        ""
        if evidence.guarantee.count
        else (
            " The number of records is public, so whoever knows all the others can tell that one more is "
            "there."
        )
    )
    return (
        f"{several} many records say about someone; patterns that hold for a whole group; other "
        "releases from "
        f"the same people; and what the model knew beforehand.{counts}"
    )


def promise(evidence: Evidence) -> str:
    whose = "one person's records were" if evidence.guarantee.unit == "user" else "one particular record was"
    if (most := right_guesses(whole_advantage(evidence.guarantee))) < 100:
        limit = f"it is proved that no attack, now or later, is right more than {most} times in 100"
    else:
        limit = "the proof is too weak to rule out a future attack that is almost always right"
    return (
        f"Random noise hides whether {whose} used: asked that question, a coin toss is right half of the "
        f"time, and {limit}."
    )


def bars(evidence: Evidence) -> Iterator[tuple[str, str, int]]:
    """Who guesses, a word for the figure, and the right guesses in 100."""
    proved = whole_advantage(evidence.guarantee)  # which may be less than a small sample can show
    yield "A coin toss", "", 50
    if gate := _examined(evidence):
        yield "The attacks tried", "at most", right_guesses(min(gate.advantage.high, proved))
    if limit := evidence.specification.policy.max_advantage:
        yield "The limit that was set", "", right_guesses(limit)
    yield "Any attack, now or later", "at most", right_guesses(proved)


def checks(evidence: Evidence) -> Iterator[Check]:
    evaluation, gate = evidence.evaluation, _examined(evidence)
    if not gate:
        return
    meaning = {
        "pass": "The proof alone keeps every attack within the limit."
        if gate.privacy_basis == "proved"
        else "The attacks tried stay within the limit, though the proof alone does not. This leaves out "
        f"{left_out(evidence.guarantee).removeprefix('not ')}.",
        "fail": "The attacks did better than the limit or the proof allows.",
        "inconclusive": "Neither the attacks nor the proof could show that the limit is met.",
    }
    yield Check("Is it hard to tell who is in the data?", gate.privacy, meaning[gate.privacy])
    if control := evaluation.positive_control:
        found = (
            "found a leak that was made on purpose."
            if control.detected
            else "missed a leak that was made on purpose, so only the proof counts."
        )
        yield Check("Would the attacks see a leak?", "pass" if control.detected else "fail", f"They {found}")
    if canaries := evaluation.canaries:
        kept = "more than" if canaries.refuted else "no more than"
        weak = "" if canaries.refutable else " This test was too small to show a fault."
        result = "fail" if canaries.refuted else "pass" if canaries.refutable else "inconclusive"
        yield Check(
            "Does the noise work?",
            result,
            f"Made-up secrets in a test training leaked {kept} the proof allows.{weak}",
        )
    meaning = {
        "pass": "It beats what one could have without the data.",
        "fail": "It was not shown to beat what one could have without the data.",
        "inconclusive": "Too few records were set aside to tell.",
    }
    # Earlier versions tested the model that wrote the text, and not the text.
    indirect = evidence.dissemination.synthetic and not evaluation.text
    yield Check("Did its writer learn?" if indirect else "Is it useful?", gate.utility, meaning[gate.utility])


def use(evidence: Evidence) -> str:
    if not (gate := _examined(evidence)):
        return "This has not been measured."
    if evidence.specification.policy.product != "synthetic text":
        rare = " Noise hurts rare classes most." * bool(evidence.evaluation.classifier)
        return usefulness(evidence.evaluation, gate, f"{evidence.guarantee.unit}s") + rare
    if not evidence.evaluation.text:
        return "No limit was set on the text's own quality. Read it before you rely on it."
    return (
        f"{usefulness(evidence.evaluation, gate, f'{evidence.guarantee.unit}s')} The text is "
        "invented, and parts will "
        "be odd or false. Read it before you use "
        f"it.{' The other columns were not tested.' * _is_table(evidence)}"
    )


def _examined(evidence: Evidence) -> Gates | None:
    judged = evidence.evaluation.gates
    return judged[evidence.dissemination.released_rung or 0] if judged else None


def _is_table(evidence: Evidence) -> bool:
    return any(spend.name == "columns" for spend in evidence.guarantee.spends)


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
