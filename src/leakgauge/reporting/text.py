"""Results as terminal text."""

import math
import shlex
from collections import defaultdict
from collections.abc import Iterable, Sequence

from tabulate import tabulate

from leakgauge.reporting import paper, plain, wording
from leakgauge.reporting.results import (
    AccountResult,
    AuditResult,
    PlanResult,
    PlantResult,
    ReportResult,
    Result,
    RunResult,
    SynthesisResult,
    TrainResult,
    VerifyResult,
)
from leakgauge.reporting.wording import bound, interval


def render_text(result: Result) -> str:
    match result:
        case AccountResult():
            lines = _account(result)
        case PlanResult():
            lines = _plan(result)
        case TrainResult():
            lines = _train(result)
        case RunResult():
            lines = [*_trials(result), *_closing(result, result)]
        case SynthesisResult():
            lines = _synthesis(result)
        case AuditResult():
            lines = [*_attacks(result), *_verdict(result), f"Report: {result.report}"]
        case VerifyResult():
            lines = _verify(result)
        case PlantResult():
            lines = _plant(result)
        case ReportResult():
            lines = [f"Report: {result.report}"]
    return "\n".join(lines)


def _table(rows: Iterable[Sequence[str]], headers: Sequence[str]) -> str:
    return tabulate(rows, headers, disable_numparse=True)


def _account(result: AccountResult) -> list[str]:
    unit = "one record" if result.group_size == 1 else f"a group of {result.group_size} records"
    generic = (
        f"epsilon {bound(result.generic_epsilon)}" if result.generic_epsilon is not None else "no epsilon"
    )
    return [
        f"Epsilon {bound(result.epsilon)} at delta {result.delta:g} for adding or removing {unit}.",
        *[f"Generic group privacy shows {generic} for the same settings."] * (result.group_size > 1),
        f"Noise multiplier {result.noise_multiplier:.6g}, {result.steps:,} steps, "
        f"Poisson sampling at rate {result.sampling_rate:g}.",
        f"No attack can exceed an advantage of {bound(result.advantage)}, or a true positive rate of "
        f"{bound(result.tpr_at_1pct)} at 1% false positives.",
    ]


def _plan(result: PlanResult) -> list[str]:
    design = result.design
    rows = [
        (f"epsilon {r.proved.epsilon:g}", bound(r.proved.advantage), bound(r.proved.tpr_at_1pct))
        for r in result.guarantee.rungs
    ]
    minutes = dict.fromkeys(map(wording.minutes, (result.least_seconds, result.most_seconds)))
    lines = [
        *wording.data_lines(result.data),
        *wording.design_lines(design),
        "",
        *_methods(result),
        _table(rows, ("Model", "Proved advantage", "Proved true positives at 1% false")),
        "",
        f"{design.holdout:.0%} of the {result.guarantee.unit}s are held out. That can show an advantage "
        f"below {design.advantage_resolution:.2f}, and a gain above "
        f"{design.gain_resolution:.2f} nats a token.",
        f"Time on this machine: roughly {' to '.join(minutes)} minute(s).",
        *(wording.cost_lines(result.synthesis) if result.synthesis else []),
        wording.ledger_line(result.ledger),
    ]
    if result.refusal:
        lines.append(f"A new run would be refused. {result.refusal}.")
    if result.guarantee.count:
        lines.append("A run starts from noised counts, so its settings will differ a little.")
    hint = "Give --out FOLDER to store the policy, with a page for an impact assessment."
    return [*lines, f"Policy {result.policy_digest}", f"Report: {result.report}" if result.report else hint]


def _methods(result: PlanResult) -> list[str]:
    if not (comparison := result.design.comparison):
        return []
    rows = [
        (
            name.upper() + " (chosen)" * (name == result.guarantee.rungs[0].plan.method),
            str(cost.candidate.sampling.cap),
            f"{cost.records_dropped:,} ({cost.records_dropped / result.data.usable:.0%})",
            f"{cost.candidate.noise_multiplier:.3g}",
            f"{cost.candidate.predicted_noise:.3g}",
            wording.minutes(cost.seconds),
        )
        for name, cost in result.methods.items()
    ]
    headers = ("Method", "Cap", "Records dropped", "Noise multiplier", "Predicted noise", "Minutes a model")
    most, bars = max(c.predicted_noise for c in comparison.sweep), defaultdict(list)
    for c in comparison.sweep:
        mark = " <" if c in (comparison.els, comparison.uls) else ""
        bars[c.sampling.cap].append(
            f"{'#' * math.ceil(26 * c.predicted_noise / most)} {c.predicted_noise:.3g}{mark}"
        )
    plot = _table([(str(cap), *pair) for cap, pair in bars.items()], ("Cap", "ELS", "ULS"))
    return [_table(rows, headers), "", "Predicted noise against the cap, at equal compute:", plot, ""]


def _train(result: TrainResult) -> list[str]:
    log = result.training
    return [
        wording.guarantee_line(result.guarantee)
        if result.guarantee
        else "No privacy: do not release this model.",
        *([wording.ledger_line(result.ledger)] if result.ledger else []),
        f"{wording.recipe_line(log.recipe)}.",
        f"{result.tokens_per_second:,.0f} tokens a second on the {log.self_check.path} path "
        f"({log.device}, {log.self_check.precision}). The model was not attacked or gauged.",
        f"Model: {result.model}",
    ]


def _trials(result: RunResult) -> list[str]:
    rows = [
        (
            trial.name,
            interval(trial.advantage),
            interval(trial.perplexity, ".1f"),
            f"{trial.general_perplexity.value:.1f}",
            f"{trial.gates.privacy} ({trial.gates.privacy_basis})" if trial.gates else "",
            trial.gates.utility if trial.gates else "",
        )
        for trial in (result.base, *result.trials)
    ]
    lines = [_table(rows, ("Model", "Advantage", "Held-out perplexity", "General", "Privacy", "Utility")), ""]
    if result.paper:
        lines += [_table(paper.paper_rows(result), paper.HEADERS), "", paper.NOTE, ""]
    return lines


def _verdict(result: RunResult | AuditResult | SynthesisResult) -> list[str]:
    return [f"{result.verdict.upper()}. {result.summary[0]}", *result.summary[1:]]


def _closing(result: RunResult | SynthesisResult, run: RunResult | None) -> list[str]:
    lines = _verdict(result)
    if run:
        lines += [
            *(plain.cautions(run.evidence) if run.evidence else []),
            *filter(None, [run.reason]),
            *([wording.canary_line(run.checks.canaries)] if run.checks else []),
            wording.guarantee_line(run.guarantee),
            *([wording.ledger_line(run.ledger)] if run.ledger else []),
        ]
    return [*lines, f"Report:  {result.report}", f"Release: {result.release or 'none'}"]


def _synthesis(result: SynthesisResult) -> list[str]:
    return [
        *(_trials(result.run) if result.run else []),
        *(line for audit in (result.audit, result.echo) if audit for line in (*_attacks(audit), "")),
        _table(wording.utility_rows(result.utility), ("Utility", "Synthetic", "Real")),
        "",
        *_closing(result, result.run),
        f"Text:    {result.synthetic} ({result.records:,} records{', private' * (not result.release)})",
    ]


def _verify(result: VerifyResult) -> list[str]:
    lines = {
        "pass": [f"PASS. All {result.files} files match the manifest, and no other file is there."],
        "fail": ["FAIL. Do not rely on this release.", *(f"  {problem}" for problem in result.problems)],
        "inconclusive": ["INCONCLUSIVE. The model matches its digest, but there is no manifest."],
    }[result.verdict]
    if result.guarantee and result.epsilon is not None and math.isfinite(result.epsilon):
        lines += [f"Claimed: {wording.guarantee_line(result.guarantee)}"] * (result.verdict != "fail")
        lines.append(f"Recomputed from the recorded plan: epsilon {bound(result.epsilon)}.")
    lines += [f"Fingerprint: {result.fingerprint}"] * bool(result.fingerprint)
    return [*lines, "This check cannot prove:", *(f"  - {line}" for line in result.cannot_prove)]


def _attacks(result: AuditResult) -> list[str]:
    rows = [
        (wording.ATTACK_NAMES[name], interval(attack.auc), interval(attack.tpr_at_1pct))
        for name, attack in result.attacks.items()
    ]
    notes = list(result.notes)
    if controls := result.controls:
        rows += [
            (f"Control: {wording.CONTROL_NAMES[name].lower()}", interval(auc), "")
            for name, auc in controls.aucs.items()
        ]
        notes += [wording.copies_line(controls)] * bool(controls.duplicates + controls.near_duplicates)
    lines = [_table(rows, ("Attack", "AUC", "True positives at 1% false")), ""]
    if result.extraction:
        rows = [
            (
                wording.EXTRACTION_NAMES[name] + " (leak)" * found.leak,
                wording.hits(found.members),
                wording.hits(found.non_members),
            )
            for name, found in result.extraction.items()
        ]
        lines += [_table(rows, ("Extraction", "Members", "Non-members")), ""]
    if canaries := result.canaries:
        notes += [wording.exposure_line(canaries)] + [wording.canary_line(canaries)] * (
            canaries.claim is None
        )
    return [*lines, *notes]


def _plant(result: PlantResult) -> list[str]:
    extended = [
        f"Tune every weight, starting from: {result.model}",
        "Its vocabulary holds the canaries' tokens. Audit it, and release a model trained without them.",
    ]
    folder = shlex.quote(str(result.canaries))
    added = (
        f"Added {result.included:,} of {result.count:,} {result.kind} canaries, "
        f"{result.repeats} time(s) each, to {result.records:,} records."
    )
    if result.references is None:
        then = f"Then: leakgauge audit MODEL --canaries {folder}"
        return [added, f"Train on: {result.train}", *extended * bool(result.model), then]
    others = "".join(f" REFERENCE-{index + 1}" for index in range(len(result.references)))
    return [
        added,
        "Train one generator on each of these files, all alike, and draw as much text from each:",
        *(f"  {path}" for path in (result.train, *result.references)),
        f"Then: leakgauge audit-text TARGET --canaries {folder}{others and ' --references' + others}",
    ]
