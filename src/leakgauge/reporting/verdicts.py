"""An audit's verdict, with its reasons in plain words."""

from leakgauge.auditing.findings import CanaryFindings
from leakgauge.auditing.gates import Verdict
from leakgauge.reporting import wording
from leakgauge.reporting.audit_result import AuditResult
from leakgauge.reporting.run_results import SynthesisResult
from leakgauge.reporting.wording import ATTACK_NAMES, CONTROL_NAMES, EXTRACTION_NAMES, bound, interval


def judge_audit(result: AuditResult, limit: float) -> tuple[Verdict, tuple[str, ...]]:
    if result.canaries and result.canaries.claim:
        return _against_claim(result.canaries, result.canaries.claim.epsilon, result.base is not None)
    if result.controls and result.confounded:
        name, auc = max(result.controls.aucs.items(), key=lambda item: abs(item[1].value - 0.5))
        return "inconclusive", (
            f"The audit is confounded: the two files differ even without the {result.subject}, so no "
            "attack can be trusted.",
            f"{CONTROL_NAMES[name]} tells them apart with AUC {interval(auc)}.",
            "Draw both at random from one file, before training; or use `leakgauge plant`.",
        )
    tested = ((name, attack) for name, attack in result.attacks.items() if name != "model")
    name, best = max(tested, key=lambda item: item[1].auc.value)
    subject = "The synthetic text" if result.subject == "text" else f"The {result.subject}"
    within, units = result.advantage.high <= limit, wording.plural(result.unit)
    advantage = f"The advantage is {interval(result.advantage)}, and the limit is {limit:g}."
    strongest = (
        f"The strongest attack, {ATTACK_NAMES[name]}, has AUC {interval(best.auc)} and finds "
        f"{best.tpr_at_1pct.value:.1%} of members at 1% false positives."
    )
    if extracted := [
        EXTRACTION_NAMES[name].lower() for name, extraction in result.extraction.items() if extraction.leak
    ]:
        return "fail", (f"{subject} gives training text back: {'; '.join(extracted)}.", strongest, advantage)
    if result.leak_detected and not within:
        return "fail", (f"{subject} reveals which {units} were trained on.", strongest, advantage)
    if result.leak_detected:
        caution = f"An average can hide a few {units} that are fully exposed; the report lists the likeliest."
        return "inconclusive", ("A leak is detected, though on average within the limit.", advantage, caution)
    power = wording.power_line(result.detection, result.unit)
    if not within:
        opening = f"No leak is detected, but there are too few {units} to show that it is within the limit."
        return "inconclusive", (opening, advantage, power)
    if result.base is None and result.subject == "model":
        return "inconclusive", ("No leak is detected, but the strong attacks need --base.", advantage, power)
    return "pass", ("No leak is detected. A stronger attack could still find one.", advantage, power)


def text_lines(result: SynthesisResult) -> tuple[str, ...]:
    """Under a guarantee these audits decide nothing, as their figures carry no noise."""
    audits = {"Text audit": result.audit, "Echo audit": result.echo}
    lines = [
        f"{name} ({audit.verdict}): {' '.join(audit.summary[:2])}" for name, audit in audits.items() if audit
    ]
    return tuple(lines)


def _against_claim(
    canaries: CanaryFindings, claimed: float, with_base: bool
) -> tuple[Verdict, tuple[str, ...]]:
    measured = wording.canary_line(canaries)
    if canaries.refuted:
        return "fail", (
            f"The canaries refute the claim of epsilon {bound(claimed)}, at 99.9% confidence.",
            measured,
        )
    if max(canaries.epsilon.at_least, canaries.epsilon.by_curve) > claimed:
        return "inconclusive", ("The canaries cast doubt on the claim. Plant more to settle it.", measured)
    if not canaries.refutable:
        return "inconclusive", (
            "These canaries could not have refuted the claim, even if it were false.",
            measured,
        )
    if not with_base:
        return "inconclusive", ("The claim is not refuted, but the strong attack needs --base.", measured)
    return "pass", (
        f"The canaries do not refute the claim of epsilon {bound(claimed)}. That does not prove it.",
        measured,
    )
