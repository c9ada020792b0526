"""What a design would cost. Times are rough: the model's size over this machine's rate of matrix products."""

import time

import torch
import transformers

from leakgauge.ledger import refusal
from leakgauge.pipeline.game import Outline
from leakgauge.pipeline.prepare import Job
from leakgauge.reporting.results import Design, MethodCost, PlanResult, SynthesisCost
from leakgauge.training.methods import Candidate

_TOKENS_A_WORD, _TRIES = 1.4, 10  # and the samples that a synthetic canary typically takes
_CHECK_TOKENS = 12_000  # about what the positive control and the canaries cost, in tokens trained


def estimate(job: Job, design: Design, game: Outline | None) -> PlanResult:
    scoring, training = _seconds_a_token(job)
    lengths = [[len(record.ids) for record in records] for records in job.units]

    def tokens(cap: int) -> tuple[float, float]:
        """In all and in the mean record, of those under a cap. Prolific users may write longer ones."""
        kept = [length for unit in lengths for length in unit[:cap]]
        return sum(kept), sum(kept) / len(kept)

    def cost(candidate: Candidate) -> MethodCost:
        option = candidate.sampling
        dropped = sum(max(size - option.cap, 0) for size in job.sizes) if option.method == "els" else 0
        return MethodCost(
            candidate, dropped, option.steps * option.records * tokens(option.cap)[1] * training
        )

    plan, comparison = design.guarantee.rungs[0].plan, design.comparison
    audited = design.holdout + (1 - design.holdout) * design.audit_rate
    audit = 2 * scoring * tokens(design.audit_cap)[0] * audited  # the base model reads along
    trial = audit + plan.steps * design.batch_size * tokens(plan.cap)[1] * training
    checks = _CHECK_TOKENS * training + 2 * 200 * job.settings.probes * scoring
    fixed, spent = checks + (trial if design.baseline else 0), job.ledger.spent()
    synthesis = None
    if (settings := job.settings).synthesizes:
        count, length = settings.count or job.summary.usable, job.summary.tokens / job.summary.usable
        writing, models, canaries, echo = count * length * scoring, 0, 0, 0.0
        imitation = count * length * training * settings.fine_tune_attack
        if game:
            models, canaries = 1 + settings.reference_models, game.count
            added = canaries / 2 * settings.repeats * game.words * _TOKENS_A_WORD * training
            sampled = _TRIES * canaries * 3 * game.words * scoring * (game.real_words < game.words)
            echo = sampled + models * (
                trial - audit + added * plan.steps * plan.sampling_rate + writing + imitation
            )
        synthesis, fixed = (
            SynthesisCost(count, writing, models, canaries, echo),
            fixed + writing + imitation + echo,
        )
    return PlanResult(
        job.summary,
        design.guarantee,
        design,
        least_seconds=fixed + trial * (len(design.recipes) if job.settings.sweep else 1),
        most_seconds=fixed + trial * len(design.recipes),
        methods={"els": cost(comparison.els), "uls": cost(comparison.uls)} if comparison else {},
        ledger=spent,
        refusal=refusal(spent, max(job.settings.top_epsilon, design.guarantee.epsilon)),
        synthesis=synthesis,
    )


def _seconds_a_token(job: Job) -> tuple[float, float]:
    """To score and to train. No weights are downloaded."""
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(job.base.config, trust_remote_code=False)
    weights = sum(p.numel() for p in model.parameters())
    if not getattr(job.base.config, "tie_word_embeddings", False):
        weights -= model.get_input_embeddings().weight.numel()  # a lookup, not a product
    # Whole steps reach about this share of the rate; a GPU spends most of its time between products.
    flops = 2 * weights / (0.65 if job.device.type == "cpu" else 0.1)
    exact = flops / _flops_per_second(job.device, torch.float32)
    fast = flops / _flops_per_second(job.device, torch.bfloat16) if job.bf16 else exact
    return exact, 2 * fast + (0 if job.settings.rank else exact)


def _flops_per_second(device: torch.device, dtype: torch.dtype) -> float:
    size = 768 if device.type == "cpu" else 4096
    matrix, seconds = torch.ones(size, size, device=device, dtype=dtype), []
    for _ in range(5):
        started = time.perf_counter()
        float((matrix @ matrix)[0, 0])
        seconds.append(time.perf_counter() - started)
    return 2 * size**3 / min(seconds)
