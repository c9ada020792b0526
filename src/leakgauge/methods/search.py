"""A search for training settings on public records, under the noise that the private run would have."""

import math
import tempfile
from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path

import numpy as np

from leakgauge import progress
from leakgauge.methods.classifier.start import write_head
from leakgauge.methods.design import Design
from leakgauge.methods.setup import Setup
from leakgauge.methods.synthesis.features import Floats, Rows
from leakgauge.methods.tuning import fit_model
from leakgauge.models.encode import Example
from leakgauge.models.score import record_losses
from leakgauge.models.tasks import CLASSIFY
from leakgauge.privacy import queries
from leakgauge.privacy.plan import MIN_NOISE, Plan
from leakgauge.training.recipe import Searched
from leakgauge.training.tolerance import default_rate

_RECORDS_A_STEP, _TESTED = 48, 300
_MOST_DOUBLINGS = 3


def search(setup: Setup, design: Design, public: Sequence[Example], size: int) -> list[Searched]:
    """From the default, doubles or halves the rate while that helps, and then tries a larger clip norm.

    A step takes fewer records than the private run's, and less noise in proportion: its mean is as noisy.
    """
    order = np.random.default_rng(setup.options.seed).permutation(len(public)).tolist()
    tested = [public[index] for index in order[: min(_TESTED, len(public) // 4)]]
    units, real = [[public[index]] for index in order[len(tested) :]], design.guarantee.rungs[0].plan
    records = min(
        max(_RECORDS_A_STEP, MIN_NOISE * real.divisor / real.noise_multiplier), real.divisor, len(units)
    )
    noise = max(real.noise_multiplier * records / real.divisor, MIN_NOISE)
    plan, tried = Plan(records / len(units), noise, real.steps, real.clip_norm, records), list[Searched]()
    with tempfile.TemporaryDirectory() as scratch:
        if setup.base.task is CLASSIFY:
            setup = _with_head(Path(scratch), setup, design, units, size)
        usual = setup.options.learning_rate or default_rate(
            setup.trainable(setup.load_base()), setup.base.tokenizer, real
        )

        @cache
        def loss(doublings: int, clip_norm: float) -> float:
            rate = float(f"{usual * 2**doublings:.2g}")
            recipe = replace(design.recipes[0], plan=replace(plan, clip_norm=clip_norm), learning_rate=rate)
            model = fit_model(Path(scratch), setup, setup.load_base(), units, recipe, f"at rate {rate:g}")
            with progress.silenced():
                mean = float(record_losses(model, tested, "").mean())
            tried.append(Searched(rate, clip_norm, mean if math.isfinite(mean) else None))
            return mean if math.isfinite(mean) else math.inf

        best = 0
        for step in (1, -1):
            while abs(best) < _MOST_DOUBLINGS and loss(best, plan.clip_norm) > loss(
                best + step, plan.clip_norm
            ):
                best += step
        if not setup.options.given("clip_norm"):
            loss(best, 10 * plan.clip_norm)
    return tried


def _with_head(scratch: Path, setup: Setup, design: Design, units: list[list[Example]], size: int) -> Setup:
    noises = {spend.name: spend.event.noise_multiplier for spend in design.guarantee.spends}

    def ask(name: str, rows: Rows) -> tuple[Floats, float]:
        noise = noises[name] * len(units) / (size * (1 - design.holdout))
        return queries.noised_sum(rows, noise), noise

    counts = np.bincount([unit[0].ids[-1] for unit in units], minlength=len(setup.base.labels)).tolist()
    write_head(
        scratch / "head.safetensors",
        setup,
        units,
        dict(zip(setup.base.labels, counts, strict=True)),
        len(units),
        ask,
    )
    return replace(setup, base=replace(setup.base, head=scratch / "head.safetensors"))
