"""Held-out loss of ELS and ULS under equal compute, and the automatic choice beside a sweep over caps.

    python benchmarks/user_utility.py DATA_FOLDER --rounds 2

Each trial is a call of `leakgauge.train` on three quarters of the users, with default rate and clip norm.
The counts are declared public, so that all trials get the same expected number of records. The loss is the
mean over held-out users of up to two records each. The model is small and records are cut to 24 tokens, so
that two cores can afford the grid. Finished trials are kept in --cache, so the script resumes.
"""

import argparse
import json
import logging
import os
import tempfile
from collections import Counter, defaultdict
from functools import cache
from pathlib import Path

import numpy as np
from tabulate import tabulate

import leakgauge
from leakgauge.commands.config import resolve
from leakgauge.methods.design import budget_of, design_training
from leakgauge.models.adapters import load_tuned
from leakgauge.models.base import open_base
from leakgauge.models.encode import encode
from leakgauge.models.load import choose_device, load_model
from leakgauge.models.score import score
from leakgauge.options import Spending
from leakgauge.privacy.census import exact_census
from leakgauge.privacy.queries import noised_census

OPTIONS = {
    "model": "EleutherAI/pythia-70m",
    "user": "user",
    "max_length": 24,
    "max_chunks": 1,
    "steps": 8,
    "batch_size": 256,
}
EPSILONS, SWEPT_EPSILON = (4, 1, 16), 4
CAPS = {"els": (1, 4, 32), "uls": (1, 2, 4, 8, 32)}


@cache
def split(path):
    """Training users and held-out users, each a list of rows."""
    users = defaultdict(list)
    for row in map(json.loads, path.read_text(encoding="utf-8").splitlines()):
        users[row["user"]].append(row)
    generator = np.random.default_rng(0)
    shuffled = [generator.permutation(users[name]).tolist() for name in generator.permutation(list(users))]
    return shuffled[len(users) // 4 :], [rows[:2] for rows in shuffled[: len(users) // 4]]


def user_losses(path, trained=None):
    base, device, (_, held_out) = open_base(OPTIONS["model"]), choose_device("auto"), split(path)
    model = load_tuned(base, trained, device) if trained else load_model(base.name, device)
    texts = [row["text"].strip() for rows in held_out for row in rows]
    losses = score(model, encode(texts, base.tokenizer, OPTIONS["max_length"])).loss
    owner = np.repeat(np.arange(len(held_out)), [len(rows) for rows in held_out])
    return np.bincount(owner, losses) / np.bincount(owner)


def chosen(path, epsilon, method, public=True):
    """The method and cap that leakgauge takes."""
    settings = resolve(Spending, OPTIONS | {"epsilon": epsilon, "method": method, "public_count": public})
    sizes = [len(rows) for rows in split(path)[0]]
    census = exact_census(sizes) if public else noised_census(sizes, budget_of(settings).count)
    plan = design_training(settings, census).guarantee.rungs[0].plan
    return plan.method, plan.cap


def train(path, epsilon, method, cap):
    with tempfile.TemporaryDirectory() as folder:
        os.environ["XDG_STATE_HOME"] = folder  # these trials stay out of the user's ledger
        rows = [row for rows in split(path)[0] for row in rows]
        options = {"epsilon": epsilon, "method": method, "records_per_user": cap, "public_count": True}
        return user_losses(path, leakgauge.train(rows, out=f"{folder}/run", **OPTIONS, **options).model)


def trials(path, rounds, store):
    """For each (epsilon, method, cap), every round's loss for each held-out user."""
    settings = [(epsilon, *chosen(path, epsilon, method)) for epsilon in EPSILONS for method in CAPS]
    settings += [(SWEPT_EPSILON, method, cap) for method, caps in CAPS.items() for cap in caps]
    done = defaultdict(list)
    for name, *setting, losses in map(json.loads, store.read_text().splitlines()):
        if name == path.name:
            done[tuple(setting)].append(losses)
    for finished in range(rounds):
        for setting in settings:
            if len(done[setting]) <= finished:
                done[setting].append(train(path, *setting).round(4).tolist())
                with store.open("a") as file:
                    print(json.dumps([path.name, *setting, done[setting][-1]]), file=file)
    return {setting: np.array(done[setting]) for setting in settings}


def show(path, losses):
    base = user_losses(path)
    gains = {setting: base - rounds for setting, rounds in losses.items()}

    def cell(setting):
        gain = gains[setting].mean(0)
        margin = 1.96 * gain.std(ddof=1) / np.sqrt(len(gain))
        return f"{losses[setting].mean():.3f} (gain {gain.mean():.3f} ± {margin:.3f}, cap {setting[2]})"

    print(f"{path.name}: {len(base)} held-out users, base loss {base.mean():.3f}")
    rows = [(e, *(cell((e, *chosen(path, e, method))) for method in CAPS)) for e in sorted(EPSILONS)]
    print(tabulate(rows, ("epsilon", "ELS", "ULS"), "github"), end="\n\n")

    swept = {setting[1:]: gain for setting, gain in sorted(gains.items()) if setting[0] == SWEPT_EPSILON}
    best, auto = max(gain.mean() for gain in swept.values()), chosen(path, SWEPT_EPSILON, "auto")
    rows = [
        (
            *key,
            f"{gain.mean():.3f}",
            gain.mean(1).round(3),
            f"{gain.mean() / best:.0%}",
            "auto" * (key == auto),
        )
        for key, gain in swept.items()
    ]
    print(tabulate(rows, ("method", "cap", "gain", "each round", "of the best", ""), "github"))
    picks = Counter(chosen(path, SWEPT_EPSILON, "auto", public=False) for _ in range(40))

    def between(method, cap):
        caps, means = zip(*((c, g.mean()) for (m, c), g in swept.items() if m == method), strict=True)
        return np.interp(np.log(cap), np.log(caps), means)

    share = np.average([between(*pick) for pick in picks], weights=list(picks.values())) / best
    print(f"From noised counts, auto takes {dict(picks)}: {share:.0%} of the best, by interpolation.\n")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--files", nargs="+", default=["shakespeare", "persuasion"])
    parser.add_argument("--rounds", type=int, default=1, help="trainings of each setting, with fresh noise")
    parser.add_argument("--cache", type=Path, default=Path("build/user_utility.jsonl"))
    args = parser.parse_args()
    logging.getLogger("leakgauge").setLevel(logging.WARNING)
    args.cache.parent.mkdir(exist_ok=True)
    args.cache.touch()
    for name in args.files:
        path = args.folder / f"{name}_by_user.jsonl"
        show(path, trials(path, args.rounds, args.cache))


if __name__ == "__main__":
    main()
