"""What a design would cost. It uses the exact counts, spends nothing, and downloads no weights."""

import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace

from leakgauge import storage
from leakgauge.data.shapes import Data
from leakgauge.methods import checks, cost
from leakgauge.methods.classifier.queries import design_classifier
from leakgauge.methods.design import Design, design_run, sampled_records
from leakgauge.methods.footprint import footprints
from leakgauge.methods.setup import Setup, open_setup
from leakgauge.methods.synthesis.design import design_text
from leakgauge.options import Synthesis
from leakgauge.privacy import accounting
from leakgauge.privacy.census import Census, likely_records
from leakgauge.privacy.noised import Declared
from leakgauge.privacy.plan import MAX_STEPS
from leakgauge.release.contents import Release
from leakgauge.release.policy import policy_of, store_policy
from leakgauge.reporting.page import render_plan
from leakgauge.reporting.plan_result import Longer, MethodCost, PlanResult, SynthesisCost
from leakgauge.session.folder import open_run
from leakgauge.session.records import Records, encode_units
from leakgauge.session.totals import refusal
from leakgauge.training import defaults
from leakgauge.training.sampling import Candidate
from leakgauge.workflow.audits.game import Outline
from leakgauge.workflow.prepare import base_model, ledger_for
from leakgauge.workflow.read import without_collection

_TOKENS_A_WORD, _TRIES = 1.4, 10  # and the samples that a synthetic canary typically takes


def plan_run(data: Data, options: Synthesis, text: bool, game: Outline | None) -> PlanResult:
    setup, policy = open_setup(options), policy_of(options, text)
    with without_collection():
        records = encode_units(
            data, setup.base, setup.max_length, options, options.template if text else None
        )
    result = replace(_estimate(setup, options, records, text, game), policy_digest=storage.digest(policy))
    if options.device_memory:
        with checks.before_spending(setup):
            result = replace(result, memory=tuple(footprints(setup, options.device_memory)))
    if not options.out:
        return result
    with open_run(options.out) as folder:
        specification, page = store_policy(folder, options, text, trains=False), folder.private / "plan.html"
        evidence = Release(specification, Declared(result.guarantee), base_model(setup)).evidence
        storage.write_json(page.with_suffix(".json"), evidence)
        storage.write_text(page, render_plan(result, evidence))
    return replace(result, report=page)


def _estimate(
    setup: Setup, options: Synthesis, records: Records, text: bool, game: Outline | None
) -> PlanResult:
    census, speed = records.exact_census, cost.estimated_speed(setup)
    options = cost.within_time(options, census, speed, text) if options.time else options
    design = (
        design_text(options, census, options.encoder != "none")
        if text
        else (design_classifier if options.classifies else design_run)(options, census)
    )
    tuning = cost.cost_of(options, census, speed) if design.recipes else cost.Cost(0, 0, 0, 0)
    synthesis = _synthesis(options, records, design, speed, tuning, game) if text else None
    writing, comparison = synthesis.seconds + synthesis.echo_seconds if synthesis else 0, design.comparison

    def method_cost(candidate: Candidate) -> MethodCost:
        option = candidate.sampling
        dropped = sum(max(size - option.cap, 0) for size in records.sizes) if option.method == "els" else 0
        return MethodCost(candidate, dropped, tuning.training * option.records / design.batch_size)

    spent, unreached = (
        ledger_for(records.data, options).spent(),
        0 if options.sweep else len(design.recipes[1:]),
    )
    return PlanResult(
        records.summary,
        design.guarantee,
        design,
        least_seconds=tuning.total + writing,
        most_seconds=tuning.total + writing + unreached * (tuning.training + tuning.attacks),
        methods={"els": method_cost(comparison.els), "uls": method_cost(comparison.uls)}
        if comparison
        else {},
        ledger=spent,
        refusal=ledger_for(records.data, options).other_budget()
        or refusal(spent, max(options.top_epsilon, design.guarantee.epsilon), options.delta),
        synthesis=synthesis,
        longer=tuple(_longer(options, census, design, speed, writing)) if design.recipes else (),
    )


def _longer(
    options: Synthesis, census: Census, design: Design, speed: cost.Speed, writing: float
) -> Iterator[Longer]:
    """The first model at the same epsilon, with more visits to each record."""
    rung, units = design.guarantee.rungs[0], max(round(census.units * (1 - design.holdout)), 1)
    plan, records = rung.plan, sampled_records(options, replace(census, units=units))
    epochs, signal = (
        plan.steps * design.batch_size / records,
        math.sqrt(plan.steps) * plan.sampling_rate / plan.noise_multiplier,
    )
    yield Longer(epochs, cost.cost_of(options, census, speed).total + writing, 1)
    for more in (float(f"{epochs * factor:.2g}") for factor in (2, 4)):
        size, steps = defaults.schedule(units, records, options.batch_size, None, more)
        rate = min(plan.sampling_rate * size / design.batch_size, 1)
        if steps <= MAX_STEPS:
            noise = accounting.calibrate(
                rung.proved.epsilon, rung.proved.delta, rate, steps, plan.event.group_size
            )
            seconds = cost.cost_of(
                options.model_copy(update={"epochs": more, "steps": None}), census, speed
            ).total
            yield Longer(more, seconds + writing, math.sqrt(steps) * rate / noise / signal)


def _synthesis(
    options: Synthesis,
    records: Records,
    design: Design,
    speed: cost.Speed,
    tuning: cost.Cost,
    game: Outline | None,
) -> SynthesisCost:
    census, count = records.exact_census, options.count or records.summary.usable
    imitation = count * (census.tokens or 0) * speed.training * options.fine_tune_attack
    writing, counted, likely = (
        cost.writing_seconds(options, census, speed) + imitation,
        design.guarantee.count,
        None,
    )
    if counted and not options.count:
        likely = likely_records(records.sizes, counted.noise_multiplier, bool(options.user))
    rare, labels = None, design.guarantee.labels
    if labels and labels.threshold and records.data.labels:
        votes = Counter(records.data.labels[rows[0]] for rows in records.rows).values()
        enough = (labels.threshold + 2 * labels.noise_multiplier) / (1 - design.holdout)
        rare = sum(count < enough for count in votes), len(votes)
    if not game:
        return SynthesisCost(count, writing, 0, 0, 0, likely, rare)
    models, planted = (
        1 + options.reference_models,
        game.count / 2 * options.copies * game.words * _TOKENS_A_WORD,
    )
    sampled = _TRIES * game.count * 3 * game.words * speed.scoring * (game.real_words < game.words)
    training = tuning.training * (1 + planted / records.summary.tokens)
    return SynthesisCost(
        count, writing, models, game.count, sampled + models * (training + writing), likely, rare
    )
