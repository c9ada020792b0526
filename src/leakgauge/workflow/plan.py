"""What a design would cost. Times are rough: the model's size over this machine's rate of matrix products."""

import time
from dataclasses import replace

import torch
import transformers

from leakgauge import storage
from leakgauge.data.shapes import Data
from leakgauge.methods.design import design_run
from leakgauge.methods.setup import Setup, open_setup
from leakgauge.options import Synthesis
from leakgauge.privacy.census import exact_census, likely_records
from leakgauge.privacy.noised import Declared
from leakgauge.release.contents import Release
from leakgauge.release.policy import policy_of, store_policy
from leakgauge.reporting.page import render_plan
from leakgauge.reporting.plan_result import MethodCost, PlanResult, SynthesisCost
from leakgauge.session.folder import open_run
from leakgauge.session.ledger import refusal
from leakgauge.session.records import Records, encode_units
from leakgauge.training.sampling import Candidate
from leakgauge.workflow.audits.game import Outline
from leakgauge.workflow.prepare import base_model, ledger_for
from leakgauge.workflow.read import without_collection

_TOKENS_A_WORD, _TRIES = 1.4, 10  # and the samples that a synthetic canary typically takes
_CHECK_TOKENS = 12_000  # about what the positive control and the canaries cost, in tokens trained


def plan_run(data: Data, options: Synthesis, text: bool, game: Outline | None) -> PlanResult:
    setup, policy = open_setup(options), policy_of(options, text)
    with without_collection():
        records = encode_units(
            data, setup.base, setup.max_length, options, options.template if text else None
        )
    result = replace(_estimate(setup, options, records, text, game), policy_digest=storage.digest(policy))
    if not options.out:
        return result
    with open_run(options.out) as folder:
        specification, page = store_policy(folder, policy, trains=False), folder.private / "plan.html"
        evidence = Release(specification, Declared(result.guarantee), base_model(setup)).evidence
        storage.write_json(page.with_suffix(".json"), evidence)
        storage.write_text(page, render_plan(result, evidence))
    return replace(result, report=page)


def _estimate(
    setup: Setup, options: Synthesis, records: Records, text: bool, game: Outline | None
) -> PlanResult:
    design, (scoring, training) = design_run(options, exact_census(records.sizes)), _seconds_a_token(setup)
    lengths = [[len(record.ids) for record in unit] for unit in records.units]

    def tokens(cap: int) -> tuple[float, float]:
        """In all and in the mean record, of those under a cap. Prolific users may write longer ones."""
        kept = [length for unit in lengths for length in unit[:cap]]
        return sum(kept), sum(kept) / len(kept)

    def cost(candidate: Candidate) -> MethodCost:
        option = candidate.sampling
        dropped = sum(max(size - option.cap, 0) for size in records.sizes) if option.method == "els" else 0
        return MethodCost(
            candidate, dropped, option.steps * option.records * tokens(option.cap)[1] * training
        )

    plan, comparison = design.guarantee.rungs[0].plan, design.comparison
    audited = design.holdout + (1 - design.holdout) * design.audit_rate
    audit = 2 * scoring * tokens(design.audit_cap)[0] * audited  # the base model reads along
    trial = audit + plan.steps * design.batch_size * tokens(plan.cap)[1] * training
    checks = _CHECK_TOKENS * training + 2 * 200 * options.probes * scoring
    fixed, spent = checks + (trial if design.baseline else 0), ledger_for(records.data, options).spent()
    synthesis = None
    if text:
        count, length = (
            options.count or records.summary.usable,
            records.summary.tokens / records.summary.usable,
        )
        writing, models, canaries, echo = count * length * scoring, 0, 0, 0.0
        counted, likely = design.guarantee.count, None
        if counted and not options.count:
            likely = likely_records(records.sizes, counted.noise_multiplier, bool(options.user))
        imitation = count * length * training * options.fine_tune_attack
        if game:
            models, canaries = 1 + options.reference_models, game.count
            added = canaries / 2 * options.copies * game.words * _TOKENS_A_WORD * training
            sampled = _TRIES * canaries * 3 * game.words * scoring * (game.real_words < game.words)
            echo = sampled + models * (
                trial - audit + added * plan.steps * plan.sampling_rate + writing + imitation
            )
        synthesis, fixed = (
            SynthesisCost(count, writing, models, canaries, echo, likely),
            fixed + writing + imitation + echo,
        )
    return PlanResult(
        records.summary,
        design.guarantee,
        design,
        least_seconds=fixed + trial * (len(design.recipes) if options.sweep else 1),
        most_seconds=fixed + trial * len(design.recipes),
        methods={"els": cost(comparison.els), "uls": cost(comparison.uls)} if comparison else {},
        ledger=spent,
        refusal=refusal(spent, max(options.top_epsilon, design.guarantee.epsilon), options.delta),
        synthesis=synthesis,
    )


def _seconds_a_token(setup: Setup) -> tuple[float, float]:
    """To score and to train. No weights are downloaded."""
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(setup.base.config, trust_remote_code=False)
    weights = sum(p.numel() for p in model.parameters())
    if not getattr(setup.base.config, "tie_word_embeddings", False):
        weights -= model.get_input_embeddings().weight.numel()  # a lookup, not a product
    # Whole steps reach about this share of the rate; a GPU spends most of its time between products.
    flops = 2 * weights / (0.65 if setup.device.type == "cpu" else 0.1)
    exact = flops / _flops_per_second(setup.device, torch.float32)
    fast = flops / _flops_per_second(setup.device, torch.bfloat16) if setup.bf16 else exact
    return exact, 2 * fast + (0 if setup.options.rank else exact)


def _flops_per_second(device: torch.device, dtype: torch.dtype) -> float:
    size = 768 if device.type == "cpu" else 4096
    matrix, seconds = torch.ones(size, size, device=device, dtype=dtype), []
    for _ in range(5):
        started = time.perf_counter()
        float((matrix @ matrix)[0, 0])
        seconds.append(time.perf_counter() - started)
    return 2 * size**3 / min(seconds)
