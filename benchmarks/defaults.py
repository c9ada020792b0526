"""The experiments behind the default optimizer, learning rate, clip norm, batch size and steps.

    python benchmarks/defaults.py DATA_FOLDER optimizer rate tolerance clip steps epochs ordinary

Each cell is the fall in loss from the base model, in nats a token: on 100 held-out records, then on
general text. Records are cut to 24 tokens so that two cores can afford the grid. Finished trials are
kept in --cache, so the script resumes.
"""

import argparse
import csv
import json
import logging
from dataclasses import asdict, dataclass, replace
from functools import cache
from itertools import product
from pathlib import Path
from unittest import mock

import numpy as np
import torch
from tabulate import tabulate

from leakgauge.data.general import general_text
from leakgauge.models.base import open_base
from leakgauge.models.encode import encode
from leakgauge.models.load import choose_device, load_model
from leakgauge.models.score import score
from leakgauge.privacy.accounting import calibrate
from leakgauge.privacy.plan import Plan
from leakgauge.training import loop
from leakgauge.training.defaults import learning_rate, most_noise
from leakgauge.training.gradients.source import Gradients
from leakgauge.training.recipe import Ordinary, SelfCheck
from leakgauge.training.tolerance import default_rate
from leakgauge.training.weights import make_trainable

MODELS = {
    "smol": "HuggingFaceTB/SmolLM2-135M",
    "gpt": "distilbert/distilgpt2",
    "pythia": "EleutherAI/pythia-70m",
}
FILES = {
    "mts": "mts_dialog/MTS-Dialog-TrainingSet.csv",
    "agnews": "agnews_test.jsonl",
}
HELD_OUT = 100


@dataclass(frozen=True)
class Trial:
    model: str
    tune: str
    data: str
    noise: float  # 0 is ordinary training
    rate: float
    steps: int = 16
    batch: int = 24
    clip: float = 0.1
    records: int = 1000
    adam: bool = False

    @property
    def plan(self):
        if not self.noise:
            return Ordinary(self.batch, self.steps, 0)
        return Plan(self.batch / self.records, self.noise, self.steps, self.clip, self.batch)


def accounted(data, steps, batch, epsilon, records=384, clip=0.1):
    """The noise that epsilon needs, and the default rate (DistilGPT-2's tolerance is the cap)."""
    trial = Trial(
        "gpt", "lora", data, calibrate(epsilon, 1e-7, batch / records, steps), 0, steps, batch, clip, records
    )
    return replace(trial, rate=float(f"{learning_rate(trial.plan, True, most_noise(True)):.2g}"))


def multiple(trial, factor):
    """At a multiple of the default rate."""
    return replace(trial, rate=float(f"{factor * usual_rate(trial):.2g}"))


@cache
def usual_rate(trial):
    name = MODELS[trial.model]
    trainable = make_trainable(
        load_model(name, choose_device("auto")), 8 if trial.tune == "lora" else None, 0
    )
    return default_rate(trainable, open_base(name).tokenizer, trial.plan)


def optimizer_sweep():
    for model, tune, data in (("gpt", "lora", "agnews"), ("smol", "lora", "mts"), ("pythia", "full", "mts")):
        trial = Trial(model, tune, data, 0.3, 0, 6, 48)
        yield f"{model} {tune}", 1, multiple(trial, 1)
        yield from ((f"{model} {tune}, Adam", f, replace(multiple(trial, f), adam=True)) for f in (1, 2))


def rate_sweep():
    # The noise stands for the data's size and the budget together: only √steps · batch / noise matters.
    for data, (noise, rate) in product(FILES, product((0.45, 0.1), (5e-3, 1e-2, 2e-2))):
        yield f"gpt lora, noise {noise}", rate, Trial("gpt", "lora", data, noise, rate)
    for rate in (2.5e-3, 5e-3, 1e-2):
        yield "gpt lora, noise 1.6", rate, Trial("gpt", "lora", "mts", 1.6, rate)
    for rate in (5e-3, 1e-2, 2e-2):
        yield "smol lora, noise 0.45", rate, Trial("smol", "lora", "agnews", 0.45, rate)
    for rate in (5e-4, 1e-3, 2e-3):
        yield "gpt full, noise 0.45", rate, Trial("gpt", "full", "mts", 0.45, rate)


def tolerance_sweep():
    """A fragile model, whose trials did not set the constants, at multiples of its default rate."""
    for tune, factor in product(("lora", "full"), (0.5, 1, 2, 4)):
        trial = Trial("pythia", tune, "mts", 0.45, 0)
        yield f"pythia {tune}, default {usual_rate(trial):.2g}", factor, multiple(trial, factor)


def clip_sweep():
    for clip in (0.1, 1, 10):
        yield "epsilon 4, one epoch", clip, accounted("mts", 16, 24, 4, clip=clip)


def steps_sweep():
    for data, steps in product(FILES, (2, 4, 16)):
        yield "epsilon 4, two epochs", steps, accounted(data, steps, 768 // steps, 4)


def epochs_sweep():
    for epochs in (1, 2, 4):
        yield "epsilon 4, 16 steps", epochs, accounted("mts", 16, 24 * epochs, 4)


def ordinary_sweep():
    for tune, rates in {"lora": (3e-4, 1e-3, 3e-3), "full": (1e-4, 3e-4, 1e-3)}.items():
        yield from ((f"gpt {tune}", rate, Trial("gpt", tune, "mts", 0, rate, 24, 16)) for rate in rates)


SWEEPS = {
    "optimizer": optimizer_sweep,
    "rate": rate_sweep,
    "tolerance": tolerance_sweep,
    "clip": clip_sweep,
    "steps": steps_sweep,
    "epochs": epochs_sweep,
    "ordinary": ordinary_sweep,
}


def losses(model, corpora):
    return np.array([-score(model, examples).log_prob.mean() for examples in corpora], float)


@cache
def prepared(folder, model, data):
    with (folder / FILES[data]).open(newline="", encoding="utf-8") as file:
        rows = csv.DictReader(file) if data == "mts" else map(json.loads, file)
        texts = [row.get("text", row.get("section_text")).strip() for row in rows]
    texts = [texts[i] for i in np.random.default_rng(0).permutation(len(texts))[:1100]]
    tokenizer = open_base(MODELS[model]).tokenizer
    examples = encode(texts, tokenizer, 24)
    corpora = examples[:HELD_OUT], encode(general_text(), tokenizer, 512)
    return examples[HELD_OUT:], corpora, losses(load_model(MODELS[model], choose_device("auto")), corpora)


def adam(_, weights, rate):
    return torch.optim.Adam(weights, rate, fused=True)


def measure(folder, trial):
    examples, corpora, before = prepared(folder, trial.model, trial.data)
    lora = trial.tune == "lora"
    trainable = make_trainable(load_model(MODELS[trial.model], choose_device("auto")), 8 if lora else None, 0)
    gradients = Gradients(
        trainable, [[e] for e in examples[: trial.records]], SelfCheck("fast", "fp32"), private=False
    )
    with mock.patch.object(loop, "optimizer_for", adam if trial.adam else loop.optimizer_for):
        loop.fit(gradients, trial.plan, trial.rate, "")
    gain, general = before - losses(trainable.model.merge_and_unload() if lora else trainable.model, corpora)
    return {"gain": round(gain, 3), "general": round(general, 3)}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("sweeps", nargs="+", choices=SWEEPS)
    parser.add_argument("--cache", type=Path, default=Path("build/defaults.jsonl"))
    args = parser.parse_args()
    logging.getLogger("leakgauge").setLevel(logging.WARNING)
    args.cache.parent.mkdir(exist_ok=True)
    args.cache.touch()
    done = {}
    for row in map(json.loads, args.cache.read_text().splitlines()):
        figures = {name: row.pop(name) for name in ("gain", "general")}
        done[Trial(**row)] = figures
    for name in args.sweeps:
        table = {}
        for setting, value, trial in SWEEPS[name]():
            if trial not in done:
                done[trial] = measure(args.folder, trial)
                with args.cache.open("a") as file:
                    print(json.dumps(asdict(trial) | done[trial]), file=file)
            row = table.setdefault((setting, value), {"setting": setting, name: f"{value:g}"})
            row[trial.data] = "{gain:.2f} / {general:.2f}".format(**done[trial])
        print(tabulate(table.values(), "keys", "github", disable_numparse=True), end="\n\n", flush=True)


if __name__ == "__main__":
    main()
