"""How long a command takes, and the epochs that fit into --time. Only public text is ever timed."""

import math
import time
import timeit
from dataclasses import dataclass, replace

import torch

from leakgauge import progress
from leakgauge.data.general import general_text
from leakgauge.errors import LeakgaugeError
from leakgauge.methods import design
from leakgauge.methods.setup import Setup
from leakgauge.methods.synthesis.writer import pool_size
from leakgauge.methods.tuning import checked_gradients
from leakgauge.models.batching import token_budget
from leakgauge.models.load import empty_model
from leakgauge.models.score import record_losses
from leakgauge.models.tasks import CLASSIFY
from leakgauge.options import Gated, Spending, Synthesis
from leakgauge.privacy.budget import LADDER_RATIOS
from leakgauge.privacy.census import BINS, Census
from leakgauge.privacy.plan import Plan
from leakgauge.privacy.precision import full_precision
from leakgauge.session.folder import RunFolder
from leakgauge.training import defaults
from leakgauge.training.loop import fit

_CHECK_TOKENS = 12_000  # about what the positive control and the canaries cost, in tokens trained
_WRITING_TOKENS = 35_000  # and what the words' embeddings, the warm-up and the judges cost, in tokens scored
_LEAST_EPOCHS, _MOST_EPOCHS = 0.02, 100


@dataclass(frozen=True)
class Speed:
    """In seconds."""

    scoring: float  # a token
    training: float  # a token
    step: float  # beside its tokens: the noise, the update, and a batch that is part empty


@dataclass(frozen=True)
class Cost:
    """In seconds."""

    training: float  # of one model
    attacks: float  # on one model
    checks: float
    models: int  # if the first private one passes

    @property
    def total(self) -> float:
        return self.checks + self.models * (self.training + self.attacks)


def cost_of(options: Spending, census: Census, speed: Speed) -> Cost:
    assert census.tokens is not None
    gated = options if isinstance(options, Gated) else None
    holdout, audit_rate = design.split_rates(gated, census.units) if gated else (0, 0)
    trained = replace(census, units=max(round(census.units * (1 - holdout)), 1))
    records = design.sampled_records(options, trained)
    size, steps = defaults.schedule(trained.units, records, options.batch_size, options.steps, options.epochs)
    training = steps * (min(size, records) * census.tokens * speed.training + speed.step)
    if not gated:
        return Cost(training, 0, 0, 1)
    audited = design.sampled_records(options, census) * (holdout + (1 - holdout) * audit_rate)
    # A classifier's class means read every record once; a language model's probes generate text.
    extra = records * census.tokens if gated.classifies else 2 * 200 * gated.probes
    return Cost(
        training,
        2 * audited * census.tokens * speed.scoring,  # the base model reads along
        _CHECK_TOKENS * speed.training + extra * speed.scoring,
        (len(gated.ladder or LADDER_RATIOS) if gated.sweep else 1) + (not gated.no_baseline),
    )


def writing_seconds(options: Synthesis, census: Census, speed: Speed) -> float:
    """Of synthetic text, with its embeddings and its audit."""
    assert census.tokens is not None
    count = options.count or census.records(BINS[-1])
    spare = pool_size(round(count), census.tokens, bool(options.label) and not options.columns)
    return (_WRITING_TOKENS + 1.5 * spare * count * census.tokens) * speed.scoring


def within_time[T: Spending](options: T, census: Census, speed: Speed, text: bool) -> T:
    """With the epochs that --time allows."""
    assert options.time
    writing = writing_seconds(options, census, speed) if text and isinstance(options, Synthesis) else 0

    def seconds(epochs: float) -> float:
        return writing + cost_of(options.model_copy(update={"epochs": epochs}), census, speed).total

    low, high = _LEAST_EPOCHS, float(_MOST_EPOCHS)
    if seconds(low) > options.time:
        skip = ", or add --no-baseline" * (isinstance(options, Gated) and not options.no_baseline)
        raise LeakgaugeError(
            f"--time is too short: with next to no training, this command takes about "
            f"{math.ceil(seconds(low) / 60)} minute(s) here. Raise it{skip}"
        )
    while high > 1.02 * low:
        middle = math.sqrt(low * high)
        low, high = (middle, high) if seconds(middle) <= options.time else (low, middle)
    return options.model_copy(update={"epochs": float(f"{low:.2g}")})


def measured_speed(folder: RunFolder, setup: Setup) -> Speed:
    """Stored, so that a repeat of the command plans the same steps."""

    @full_precision()
    def measure() -> Speed:
        model, passages = setup.load_base(), setup.examples(general_text(), 33)
        examples = passages * math.ceil(2 * token_budget(setup.device) / sum(len(e.inputs) for e in passages))
        tokens = sum(len(example.inputs) for example in examples)
        scoring = min(timeit.repeat(lambda: record_losses(model, examples, ""), number=1, repeat=2)) / tokens
        trainable = setup.trainable(model)

        def step(records: int) -> float:
            gradients = checked_gradients(setup, trainable, [[e] for e in examples[:records]], True)
            started = time.perf_counter()
            fit(gradients, Plan(1, 1, 1, 0.1, records), 1e-6, "")
            return time.perf_counter() - started

        least = min(step(1), step(1))
        return Speed(scoring, max((step(len(examples)) - least) / tokens, scoring), least)

    with progress.silenced():
        key = {**setup.key, "training": (setup.options.rank, setup.max_length, setup.device.type)}
        return folder.value("speed", key, Speed, measure)


def estimated_speed(setup: Setup) -> Speed:
    """From the model's size and this machine's rate of matrix products. No weights are downloaded."""
    model = empty_model(setup.base)
    weights = sum(p.numel() for p in model.parameters())
    if setup.base.task is CLASSIFY or not getattr(setup.base.config, "tie_word_embeddings", False):
        weights -= model.get_input_embeddings().weight.numel()  # a lookup, not a product
    # Whole steps reach about this share of the rate; a GPU spends most of its time between products.
    flops = 2 * weights / (0.65 if setup.device.type == "cpu" else 0.1)
    exact = flops / _flops_per_second(setup.device, torch.float32)
    fast = flops / _flops_per_second(setup.device, torch.bfloat16) if setup.precision != "fp32" else exact
    training = 2 * fast + (0 if setup.options.rank else exact)
    return Speed(exact, training, training * token_budget(setup.device) / 8)


def _flops_per_second(device: torch.device, dtype: torch.dtype) -> float:
    size = 768 if device.type == "cpu" else 4096
    matrix = torch.ones(size, size, device=device, dtype=dtype)
    return 2 * size**3 / min(timeit.repeat(lambda: float((matrix @ matrix)[0, 0]), number=1, repeat=5))
