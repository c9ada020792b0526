"""A run's checks on itself. All train on generated text alone, so they cost no privacy and may decide."""

import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors.numpy import load_file, save_file

from leakgauge import progress
from leakgauge.auditing import canaries, statistics
from leakgauge.auditing.attacks import attack_scores
from leakgauge.auditing.combined import transferred
from leakgauge.auditing.detection import ATTACK_ALPHA, detect
from leakgauge.auditing.findings import CanaryFindings, Claim, PositiveControl
from leakgauge.auditing.sample import Sample
from leakgauge.data.clinical import clinical_records
from leakgauge.errors import LeakgaugeError, first_line
from leakgauge.methods.scoring import read_passes, unreleased
from leakgauge.methods.setup import Setup
from leakgauge.methods.tuning import fit_model, save_tuned
from leakgauge.models.adapters import load_tuned
from leakgauge.models.classifier import head_inputs
from leakgauge.models.draw import Decoding
from leakgauge.models.encode import Example, encode
from leakgauge.models.generate import sample as generate
from leakgauge.models.score import record_losses, score_pair
from leakgauge.models.stats import Passes
from leakgauge.models.tasks import CLASSIFY, head_of, replace_head
from leakgauge.privacy.gauges import Scores
from leakgauge.privacy.guarantee import Rung
from leakgauge.privacy.noised import Declared
from leakgauge.privacy.plan import Plan
from leakgauge.privacy.randomness import SecretStream
from leakgauge.session.folder import Key, RunFolder
from leakgauge.training.gradients.selfcheck import PROBES
from leakgauge.training.recipe import Ordinary, Recipe

_CONTROL_RECORDS, _CONTROL_TOKENS = 192, 24
_CONTROL_PLAN = Ordinary(batch_size=12, steps=24, seed=0)  # three epochs of the members
CONTROL_RATES = (None, 0.003, 0.02)  # the default, then bolder ones for a model that is slow to memorise


@dataclass(frozen=True)
class Control:
    result: Declared[PositiveControl]
    attack: Callable[[Passes, Sample], Scores]  # fitted on the control alone, so the gate may use it

    def gate_scores(self, passes: Passes, sample: Sample) -> dict[str, Scores]:
        """Only attacks that score a unit without looking at any other."""
        return attack_scores(passes, sample) | {"transferred": self.attack(passes, sample)}


def refuse_mixing(config: Any) -> None:
    """In these mixtures of experts, what one record teaches would depend on the others in its batch."""
    settings = config.get_text_config().to_dict()
    mixing = [name for name, value in settings.items() if "capacity" in name and value]
    mixing += ["output_router_logits"] * bool(
        settings.get("output_router_logits") and settings.get("router_aux_loss_coef")
    )
    if mixing:
        raise LeakgaugeError(
            f"this model's setting {mixing[0]} limits or balances its experts' load, which lets "
            "records affect "
            "each other and voids the guarantee. Nothing was spent. Turn it off in the model's config.json"
        )


def rehearse(folder: RunFolder, setup: Setup, gated: bool) -> None:
    """One private step on public text, and what will be done with the model. So a model that cannot be
    loaded, trained, stored or read is refused before the ledger is charged.
    """
    options, tokenizer = setup.options, setup.base.tokenizer

    def build(stage: Path) -> None:
        examples, plan = setup.examples(PROBES), Plan(1, 1, 1, 0.1, len(PROBES))
        recipe = Recipe(plan, options.learning_rate, options.rank, 0)
        save_tuned(folder, stage, setup, [[example] for example in examples], recipe, "in rehearsal")
        if gated:
            model = load_tuned(setup.base, stage / "model", setup.device)
            if setup.base.task is CLASSIFY:
                head_inputs(model, examples[-1:])
            else:
                score_pair(model, None, examples[-1:], "", for_gauges=True)
                generate(model, tokenizer, [examples[0].ids[:1].tolist()], 1, Decoding(), 0)
            del model
            _train_on_canaries(stage, setup, plan, 100)
        shutil.rmtree(stage / "model")

    key: Key = {**setup.key, "training": (options.rank, setup.max_length, setup.device.type), "gated": gated}
    with progress.silenced(), before_spending(setup):
        folder.stage("rehearsal", key, build)


@contextmanager
def before_spending(setup: Setup) -> Iterator[None]:
    try:
        yield
    except (LeakgaugeError, OSError, MemoryError):
        raise
    except Exception as error:  # an architecture that we do not know can fail in any way
        raise LeakgaugeError(
            f"a trial on public text failed with this model (architecture {setup.base.config.model_type}), "
            f"so nothing was spent: {first_line(error)}"
        ) from error


def positive_control(folder: RunFolder, setup: Setup) -> Control:
    """The base model, tuned without privacy until it leaks. Attacks that miss this can show nothing."""
    length = min(_CONTROL_TOKENS, setup.max_length)
    units = [[e] for e in encode(clinical_records(_CONTROL_RECORDS, 2**63), setup.base.tokenizer, length)]
    sample = Sample(units, np.arange(len(units)) % 2 == 0, setup.base.tokenizer)
    for rate in CONTROL_RATES:
        recipe = Recipe(_CONTROL_PLAN, rate, setup.options.rank, 0)
        stage = unreleased(folder, setup, "control", units[::2], recipe, {"records": sample.examples})
        passes = read_passes(stage)
        if (result := control_result(attack_scores(passes, sample), sample)).detected:
            break
    return Control(Declared(result), transferred(passes, sample))


def control_result(scores: dict[str, Scores], sample: Sample) -> PositiveControl:
    best = max((statistics.auc(*sample.sides(s)) for s in scores.values()), key=lambda auc: auc.value)
    return PositiveControl(detect(scores, sample.member, ATTACK_ALPHA, ()).detected, best)


def canary_check(folder: RunFolder, setup: Setup, rung: Rung, count: int) -> Declared[CanaryFindings]:
    """Runs the rung's mechanism, through the same training code, on new-token canaries and nothing else."""
    plan = rung.plan
    key: Key = {**setup.key, "recipe": Recipe(plan, None, setup.options.rank, 0).key, "count": count}
    stage = folder.stage("canaries", key, lambda new: _train_on_canaries(new, setup, plan, count))
    stored = load_file(stage / "canaries.safetensors")
    claim = Claim(rung.proved.epsilon, rung.proved.delta, plan.event.group_size, plan.event)
    scores = stored["log_prob"].astype(np.float64)
    return Declared(canaries.findings("new", scores, scores, stored["included"], claim, claim.delta))


def _train_on_canaries(stage: Path, setup: Setup, plan: Plan, count: int) -> None:
    """The model gets a blank head with a row for each canary, which trains even under LoRA. A canary's whole
    gradient then falls in its own row, the worst case for privacy. The model is dropped afterwards.
    """
    # The rate only has to keep the model near its start, where a token's likelihood follows its gradient.
    recipe = Recipe(plan, 1e-4 / plan.steps**0.5, setup.options.rank, 0)
    prompt = setup.base.tokenizer("is", add_special_tokens=False).input_ids[-1]
    examples = [Example(np.array([prompt, i], np.int32), np.array([False, True])) for i in range(count)]
    repeats = plan.cap if plan.method == "els" else min(plan.cap, 4)  # under ULS they average to one
    included, model = SecretStream().coins(count, 0.5), setup.load_base()
    head = torch.nn.Linear(head_of(model).in_features, count, False, setup.device)
    torch.nn.init.zeros_(head.weight)
    replace_head(model, head)
    units = [[examples[i]] * repeats for i in np.flatnonzero(included)]
    model = fit_model(stage, setup, model, units, recipe, "on canaries", head=True)
    log_prob = -record_losses(model, examples, "scoring canaries")
    save_file({"included": included, "log_prob": log_prob}, stage / "canaries.safetensors")
