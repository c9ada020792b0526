"""The trials behind the default steps, rate and clip norm. They want a GPU.

    python benchmarks/recipe.py DATA_FOLDER --files clinc sst2 --epochs 1 2 4 --steps 0.5 1 2 --rates 1 2

--steps, --rates and --clips are multiples of the defaults. Each line has the fall in loss, in nats a token,
on 1,000 held-out records and on general text. Epsilon 0 stands for ordinary training.
"""

import argparse
import json
import logging
import math
import tempfile
from concurrent.futures import ProcessPoolExecutor, as_completed
from functools import cache
from itertools import product
from multiprocessing import get_context
from pathlib import Path

import numpy as np
import torch

from leakgauge.data.general import general_text
from leakgauge.data.shapes import load_records
from leakgauge.methods.setup import open_setup
from leakgauge.methods.tuning import fit_model
from leakgauge.models.encode import encode
from leakgauge.models.score import score
from leakgauge.options import MODEL, Tuning
from leakgauge.privacy.accounting import calibrate
from leakgauge.privacy.plan import Plan
from leakgauge.training import defaults
from leakgauge.training.recipe import Ordinary, Recipe
from leakgauge.training.tolerance import default_rate
from leakgauge.training.weights import make_trainable

FILES = {  # with the columns, and the records to train on
    "clinc": ("clinc_train.jsonl", (), 10_000),
    "sst2": ("sst2_train.jsonl", (), 10_000),
    "persuasion": ("persuasion_by_user.jsonl", ("text",), 10_000),
    "agnews": ("agnews_test.jsonl", (), 3000),
    "e2e": ("e2e_train.jsonl", (), 3000),
    "mts": ("mts_dialog/MTS-Dialog-TrainingSet.csv", ("section_text",), 900),
}


@cache
def prepared(model, folder, name):
    logging.getLogger("leakgauge").setLevel(logging.ERROR)
    setup, (file, columns, size) = _setup(model), FILES[name]
    records = list(dict.fromkeys(load_records(Path(folder, file), columns).records))
    shuffled = [records[index] for index in np.random.default_rng(0).permutation(len(records))]
    train, *tests = (
        encode(part, setup.base.tokenizer, 512)
        for part in (shuffled[:size], shuffled[size:][:1000], general_text())
    )
    return setup, train, tests, losses(setup.load_base(), tests)


@cache
def _setup(model):
    torch.set_num_threads(1)
    return open_setup(Tuning(model=model, precision="bf16" if torch.cuda.is_available() else "fp32"))


def losses(model, tests):
    return np.array([-score(model, examples).log_prob.mean() for examples in tests])


def trial(model, folder, name, epsilon, epochs, more_steps, more_rate, more_clip):
    setup, train, tests, before = prepared(model, folder, name)
    size, steps = defaults.schedule(len(train), len(train), None, None, epochs or None)
    size, steps = min(size / more_steps, len(train)), math.ceil(steps * more_steps)
    plan = Ordinary(16, math.ceil(size * steps / 16), 0)
    if epsilon:
        noise = calibrate(epsilon, 1e-7, size / len(train), steps)
        plan = Plan(size / len(train), noise, steps, more_clip * defaults.clip_norm(None, 1), size)
    rate = more_rate * default_rate(make_trainable(setup.load_base(), 8, 0), setup.base.tokenizer, plan)
    with tempfile.TemporaryDirectory() as stage:
        tuned = fit_model(
            Path(stage), setup, setup.load_base(), [[e] for e in train], Recipe(plan, rate, 8, 0), ""
        )
    gain, general = (before - losses(tuned.merge_and_unload(), tests)).round(3).tolist()
    given = {
        "file": name,
        "epsilon": epsilon,
        "epochs": round(size * steps / len(train), 1),
        "steps": plan.steps,
    }
    return given | {"multiples": [more_steps, more_rate, more_clip], "gain": gain, "general": general}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data")
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--workers", type=int, default=1)
    parser.add_argument("--files", nargs="+", default=list(FILES), choices=list(FILES))
    lists = {"epsilons": [0, 8], "epochs": [0], "steps": [1], "rates": [1], "clips": [1]}
    for name, default in lists.items():
        parser.add_argument(f"--{name}", nargs="+", type=float, default=default)
    args = parser.parse_args()
    grid = product(args.files, *(getattr(args, name) for name in lists))
    with ProcessPoolExecutor(args.workers, get_context("spawn")) as pool:
        for done in as_completed([pool.submit(trial, args.model, args.data, *cell) for cell in grid]):
            print(json.dumps(done.result()), flush=True)


if __name__ == "__main__":
    main()
