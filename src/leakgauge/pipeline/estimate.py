"""A rough running time, from the model's size and this machine's rate of matrix products."""

import time

import torch
import transformers

from leakgauge.pipeline.prepare import Job
from leakgauge.privacy.plan import Plan
from leakgauge.reporting.results import Design
from leakgauge.training.recipe import Recipe


def estimate_seconds(job: Job, design: Design) -> tuple[float, float]:
    """If the first rung passes, and if all are trained. No weights are downloaded."""
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(job.base.config, trust_remote_code=False)
    weights = sum(p.numel() for p in model.parameters())
    if not getattr(job.base.config, "tie_word_embeddings", False):
        weights -= model.get_input_embeddings().weight.numel()  # a lookup, not a product
    # Whole steps reach about this share of the rate; a GPU spends most of its time between products.
    efficiency = 0.65 if job.device.type == "cpu" else 0.1
    record_flops = 2 * weights * job.summary.tokens / len(job.examples) / efficiency
    exact = record_flops / _flops_per_second(job.device, torch.float32)
    fast = record_flops / _flops_per_second(job.device, torch.bfloat16) if job.bf16 else exact
    scoring = exact * len(job.examples) * (design.holdout + (1 - design.holdout) * design.audit_rate)

    def trial(recipe: Recipe) -> float:
        plan = recipe.plan
        visits = plan.steps * (plan.divisor if isinstance(plan, Plan) else plan.batch_size)
        return float(scoring + visits * (2 * fast + (0 if recipe.lora_r else exact)))

    fixed = scoring + (trial(design.baseline) if design.baseline else 0)
    most = fixed + sum(map(trial, design.recipes))
    return most if job.settings.sweep else fixed + trial(design.recipes[0]), most


def _flops_per_second(device: torch.device, dtype: torch.dtype) -> float:
    size = 768 if device.type == "cpu" else 4096
    matrix, seconds = torch.ones(size, size, device=device, dtype=dtype), []
    for _ in range(5):
        started = time.perf_counter()
        float((matrix @ matrix)[0, 0])
        seconds.append(time.perf_counter() - started)
    return 2 * size**3 / min(seconds)
