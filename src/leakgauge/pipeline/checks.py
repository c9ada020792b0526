"""A run's checks on itself. Both train on generated text alone, so they cost no privacy and may decide."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from safetensors.numpy import load_file, save_file

from leakgauge.auditing import canaries, statistics
from leakgauge.auditing.attacks import attack_scores
from leakgauge.auditing.combined import transferred
from leakgauge.auditing.detection import ATTACK_ALPHA, detect
from leakgauge.auditing.findings import CanaryFindings, Claim, PositiveControl
from leakgauge.auditing.sample import Sample
from leakgauge.data.clinical import clinical_records
from leakgauge.lm.encode import Example, encode
from leakgauge.lm.score import score
from leakgauge.lm.stats import Passes
from leakgauge.pipeline import stages
from leakgauge.pipeline.prepare import Setup
from leakgauge.privacy.budget import Rung
from leakgauge.privacy.gauges import Scores
from leakgauge.privacy.randomness import SecretStream
from leakgauge.store import RunFolder
from leakgauge.training.recipe import Ordinary, Recipe

_CONTROL_RECORDS, _CONTROL_TOKENS = 192, 24
_CONTROL_PLAN = Ordinary(batch_size=12, steps=24, seed=0)  # three epochs of the members
_CONTROL_RATES = (None, 0.003, 0.02)  # the default, then bolder ones for a model that is slow to memorise


@dataclass(frozen=True)
class Control:
    found: PositiveControl
    attack: Callable[[Passes, Sample], Scores]  # fitted on the control alone, so the gate may use it


def positive_control(folder: RunFolder, setup: Setup) -> Control:
    """The base model, tuned without privacy until it leaks. Attacks that miss this can show nothing."""
    length = min(_CONTROL_TOKENS, setup.max_length)
    units = [[e] for e in encode(clinical_records(_CONTROL_RECORDS, 2**63), setup.base.tokenizer, length)]
    sample = Sample(units, np.arange(len(units)) % 2 == 0, setup.base.tokenizer)
    for rate in _CONTROL_RATES:
        recipe = Recipe(_CONTROL_PLAN, rate, setup.settings.rank, 0)
        stage = stages.unreleased(folder, setup, "control", units[::2], recipe, {"records": sample.examples})
        passes = stages.read_passes(stage, "records")
        scores = attack_scores(passes, sample)
        if detected := detect(scores, sample.member, ATTACK_ALPHA, ()).detected:
            break
    best = max((statistics.auc(*sample.sides(s)) for s in scores.values()), key=lambda auc: auc.value)
    return Control(PositiveControl(detected, best), transferred(passes, sample))


def canary_check(folder: RunFolder, setup: Setup, rung: Rung) -> CanaryFindings:
    """Runs the rung's mechanism, through the same training code, on new-token canaries and nothing else.

    The model gets a blank head with a row for each canary, which trains even under LoRA. A canary's whole
    gradient then falls in its own row, the worst case for privacy. The model is dropped afterwards.
    """
    plan, count = rung.plan, setup.settings.canary_count
    # The rate only has to keep the model near its start, where a token's likelihood follows its gradient.
    recipe = Recipe(plan, 1e-4 / plan.steps**0.5, setup.settings.rank, 0)
    prompt = setup.base.tokenizer("is", add_special_tokens=False).input_ids[-1]
    examples = [Example(np.array([prompt, i], np.int32), np.array([False, True])) for i in range(count)]
    repeats = plan.cap if plan.method == "els" else min(plan.cap, 4)  # under ULS they average to one

    def build(stage: Path) -> None:
        included, model = SecretStream().coins(count, 0.5), setup.load_base()
        head = torch.nn.Linear(model.get_output_embeddings().in_features, count, False, setup.device)
        torch.nn.init.zeros_(head.weight)
        model.set_output_embeddings(head)
        units = [[examples[i]] * repeats for i in np.flatnonzero(included)]
        model = stages.fit_model(stage, setup, model, units, recipe, "on canaries", head=True)
        found = score(model, examples, "scoring canaries").log_prob
        save_file({"included": included, "log_prob": found}, stage / "canaries.safetensors")

    stored = load_file(
        folder.stage("canaries", (setup.model_inputs, recipe, count), build) / "canaries.safetensors"
    )
    claim = Claim(rung.proved.epsilon, rung.proved.delta, plan.event.group_size, plan.event)
    scores = stored["log_prob"].astype(np.float64)
    return canaries.findings("new", scores, scores, stored["included"], claim, claim.delta)
