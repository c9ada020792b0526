"""Sentences and number formats that the terminal and the page share."""

import math
from collections.abc import Callable, Sequence

from leakgauge.auditing.detection import Detection
from leakgauge.auditing.findings import CanaryFindings, Controls, Count, Profile, Utility
from leakgauge.data.shapes import DataSummary
from leakgauge.methods.design import Design
from leakgauge.privacy.guarantee import Guarantee
from leakgauge.privacy.plan import Plan
from leakgauge.release.summary import bound as bound
from leakgauge.release.summary import interval as interval
from leakgauge.session.totals import Spent
from leakgauge.training.recipe import Recipe

COUNTS = {"record": "The count of records", "user": "The counts of users and their records"}
ATTACK_NAMES = {
    "combined": "Combined",
    "loss": "Loss",
    "zlib": "zlib",
    "min_k": "Min-K%",
    "min_k_pp": "Min-K%++",
    "reference": "Reference",
    "calibrated_min_k_pp": "Calibrated Min-K%++",
    "ez_mia": "EZ-MIA",
    "wbc": "WBC",
    "info_rmia": "InfoRMIA",
    "user_inference": "User inference",
    "transferred": "Transferred",
    "confidence": "Confidence",
    "modified_entropy": "Modified entropy",
    "class_means": "Class means",
    "calibrated": "Calibrated confidence",
    "whole_record": "Whole record, as other trainers read it",
    "recall": "ReCaLL",
    "lira": "LiRA",
    "rmia": "RMIA",
    "rare_ngrams": "Rare n-grams",
    **{f"{order}_gram": f"{order}-gram" for order in range(1, 5)},
    "jaccard": "Jaccard similarity",
    "embedding": "Embedding similarity",
    "fine_tuned": "Model tuned on the text",
    "model": "Generator's likelihood (needs the model)",
}
CONTROL_NAMES = {
    "text_only": "A classifier on the text",
    "length": "Length alone",
    "base_model": "The base model",
}
EXTRACTION_NAMES = {
    "recitation": "Recited from a prefix",
    "sampling": "Copied in free samples",
    "whole_copy": "Whole record copied",
    "copied_span": "Eight words in a row copied",
    "rare_phrase": "Rare phrase of four words repeated",
    "identifier_extraction": "Identifier in free samples",
    "identifier_reconstruction": "Identifier rebuilt from its context",
    "identifier_inference": "Identifier picked from a list",
}


def plural(unit: str) -> str:
    return "canaries" if unit == "canary" else f"{unit}s"


def hits(count: Count) -> str:
    return f"{count.hits:,} of {count.tried:,}" + (
        "" if count.base_hits is None else f" (base {count.base_hits:,})"
    )


def power_line(detection: Detection, unit: str) -> str:
    units = plural(unit)
    return (
        f"The smallest leak that so many {units} would reliably show is AUC {detection.detectable_auc:.3f}."
    )


def copies_line(controls: Controls) -> str:
    counts = {
        "are also among the members": controls.duplicates,
        "share most of their eight-word phrases with one member's record": controls.near_duplicates,
    }
    lines = [f"{count:,} non-member record(s) {what}." for what, count in counts.items() if count]
    return " ".join([*lines, "Such copies weaken every attack."])


def exposure_line(canaries: CanaryFindings) -> str:
    bits = canaries.exposure
    return (
        f"The included secrets' exposure is {bits.mean:.2f} bits on average (chance gives 1.44) and at most "
        f"{bits.most:.1f}, of a possible {bits.ceiling:.1f}."
    )


def canary_line(canaries: CanaryFindings) -> str:
    measured, claim = canaries.epsilon, canaries.claim
    low, by_curve, ceiling = (
        math.floor(100 * x) / 100 for x in (measured.at_least, measured.by_curve, measured.ceiling)
    )
    curve = "the mechanism's own" if claim and claim.event else "a Gaussian"
    group = f" for a group of {claim.group_size} records" if claim and claim.group_size > 1 else ""
    return (
        f"A test with {canaries.count:,} made-up secrets (canaries) shows, at 95% confidence, that "
        "epsilon is "
        f"at least {low:g}, "
        f"or {by_curve:g} on {curve} trade-off curve"
        + (f"; the guarantee is {bound(claim.epsilon)}{group}." if claim else ".")
        + f" A perfect attack would show at least {ceiling:g}."
    )


def utility_rows(utility: Utility) -> list[tuple[str, str, str]]:
    """A measure, for the synthetic text and for the real."""

    def row(name: str, shown: Callable[[Profile], str]) -> tuple[str, str, str]:
        return name, shown(utility.synthetic), shown(utility.real)

    rows = [
        row("Words: median (5% to 95%)", lambda p: "{1:.0f} ({0:.0f} to {2:.0f})".format(*p.words)),
        row("Distinct word pairs", lambda p: f"{p.distinct_pairs:.1%}"),
        row("Distinct texts", lambda p: f"{1 - p.repeated:.1%}"),
    ]
    if utility.real.distance is not None:
        name = f"Distance from held-out text, in {utility.encoder or 'the encoder of --encoder'}"
        rows.append(row(name, lambda p: f"{p.distance:.3f}"))
    if utility.real.loss is not None:
        rows.append(row("Fluency: an outside model's loss, in nats a token", lambda p: f"{p.loss:.2f}"))
    if accuracy := utility.accuracy:
        name = f"Classifier's accuracy (commonest label: {accuracy.commonest_label.value:.3f})"
        rows.insert(0, (name, interval(accuracy.synthetic), interval(accuracy.real)))
    return rows


def minutes(seconds: float) -> str:
    return f"{max(seconds / 60, 1):,.0f}"


def data_lines(data: DataSummary) -> list[str]:
    source = " and ".join(map(repr, data.columns))
    cut = "" if data.records_cut else ", none cut"
    users = f", by {data.users:,} users" if data.users else ""
    return [
        f"{data.records:,} records of {data.shape} from {source}{users}: {data.tokens:,} tokens{cut}.",
        *data.notes,
    ]


def guarantee_line(guarantee: Guarantee) -> str:
    models = len(guarantee.rungs)
    parts = [f"{models} planned models" if models > 1 else "one model"] * bool(models)
    parts += ["the noised statistics"] if guarantee.statistics else []
    parts += ["the checks"] if guarantee.gauges else []
    counts = COUNTS[guarantee.unit]
    parts += [f"{counts.lower()} ({bound(guarantee.count.epsilon)} of it)"] if guarantee.count else []
    parts += ["the labels"] if guarantee.labels else []
    waived = "" if guarantee.count else f" Declared public, and so not protected: {counts.lower()}."
    covered = " and ".join(filter(None, [", ".join(parts[:-1]), parts[-1]]))
    change = (
        "using or leaving out the text of" if guarantee.adjacency.startswith("zero") else "adding or removing"
    )
    copies = " with its exact copies" * (guarantee.with_copies and guarantee.unit == "record")
    return (
        f"Epsilon {bound(guarantee.epsilon)} at delta {guarantee.delta:g} for {change} one "
        f"{guarantee.unit}{copies}, covering {covered}.{waived}"
    )


def ledger_line(spent: Spent) -> str:
    budget = f", of a budget of {spent.budget:g}" if spent.budget else ""
    line = (
        f"Running total for this data set: epsilon {bound(spent.epsilon)}{budget}, at delta {spent.delta:g} "
        f"over {spent.runs} run(s), for one {spent.unit}."
        if spent.epsilon
        else f"The ledger holds no run on this data set for one {spent.unit}."
    )
    if spent.voids(spent.delta):
        line += " That delta is too large for so much data, so the runs together promise nothing."
    if spent.other_runs:
        line += f" {spent.other_runs} other run(s) protected another unit, and no total covers them as well."
    return line


def recipe_line(recipe: Recipe) -> str:
    plan = recipe.plan
    tuning = f"LoRA rank {recipe.lora_r}" if recipe.lora_r else "all weights"
    if isinstance(plan, Plan):
        drawn = {
            None: "records",
            "els": f"records, from up to {plan.cap} a user by ELS",
            "uls": f"users, with up to {plan.cap} record(s) each by ULS",
        }[plan.method]
        batches = (
            f"about {plan.divisor:,.0f} {drawn} (rate {plan.sampling_rate:.3g}), "
            f"noise {plan.noise_multiplier:.3g}, clip {plan.clip_norm:.3g}"
        )
    else:
        batches = f"{plan.batch_size} records"
    rate = f", learning rate {recipe.learning_rate:.2g}" if recipe.learning_rate else ""
    return f"{tuning}, {plan.steps:,} steps of {batches}{rate}"


def design_lines(design: Design) -> list[str]:
    lines = [guarantee_line(design.guarantee), *filter(None, [design.reason])]
    if design.gain_resolution >= design.gauges.gain_clip:
        lines.append(
            f"So few {design.guarantee.unit}s are held out that the usefulness check is very unlikely "
            "to pass."
        )
    if len(design.recipes) > 1:
        lines.append("The models are tried in this order until one passes; each later one has more noise.")
    if design.baseline:
        lines.append(f"  for comparison, no privacy: {recipe_line(design.baseline)}")
    for rung, recipe in zip(design.guarantee.rungs, design.recipes, strict=True):
        lines.append(f"  epsilon {rung.proved.epsilon:g}: {recipe_line(recipe)}")
    return lines


def verdict_lines(verdict: str, summary: Sequence[str]) -> list[str]:
    return [f"{verdict.upper()}. {summary[0]}", *summary[1:]]
