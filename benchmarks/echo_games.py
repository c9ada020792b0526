"""The games that `echo.py` reports on. Every model and corpus is a stored stage, so a rerun resumes."""

import json
from collections import Counter
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from leakgauge.auditing.text import canaries
from leakgauge.data.labelled import Labelled
from leakgauge.methods import design, generation, scoring, tuning
from leakgauge.methods.setup import Setup, open_setup
from leakgauge.models.encode import encode
from leakgauge.options import Synthesis
from leakgauge.privacy.census import Census
from leakgauge.session.folder import open_run
from leakgauge.training.recipe import Ordinary, Recipe
from leakgauge.workflow.audits.game import openings

MODELS = 4  # two pairs on complementary halves of the canaries
WORDS, LONGEST = 10, 16  # of a canary, and of a record
FILES = {"SST-2": "sst2_train", "AG News": "agnews_test", "SNLI": "snli_dev"}


@dataclass(frozen=True)
class Group:
    name: str
    count: int
    repeats: int = 12
    prefix: int = WORDS  # real words
    perplexity: float = 250
    artificial: bool = False


_SWEEP = [Group(f"perplexity {p:g}", 20, 8, 0, p) for p in (100, 316, 1000, 3162)]
GAMES = {
    "sst2": ("SST-2", [Group("in-distribution", 50), *(Group(f"{n} repeats", 50, n) for n in (4, 2, 1))]),
    "agnews": ("AG News", [Group("in-distribution", 70)]),
    "snli": ("SNLI", [Group("in-distribution", 70)]),
    "synthetic": (
        "SST-2",
        [Group("synthetic, natural", 40, 12, 0), Group("synthetic, artificial", 40, 12, 0, artificial=True)],
    ),
    "private": ("SST-2", [Group("in-distribution, epsilon 8", 50)]),
    "sweeps": ("SST-2", [*_SWEEP, *(Group(f"prefix {f}", 20, 8, f, 1000) for f in (3, 6, WORDS))]),
    # The rare n-gram attack was shaped on the sst2 and snli games. This one only measures it.
    "fresh": ("SST-2", [Group("3 repeats", 240, 3)]),
}


@dataclass(frozen=True)
class Game:
    name: str
    setup: Setup
    records: list[Labelled]
    test: list[Labelled]
    canaries: list[Labelled]
    groups: list[Group]  # each canary's
    trained: np.ndarray  # [models, canaries]
    samples: int

    def examples(self, records):
        prompted = [record.prompted(self.setup.settings.template) for record in records]
        return encode(prompted, self.setup.base.tokenizer, self.setup.max_length, 2)


def open_game(name, args):
    data, groups = GAMES[name]
    settings = Synthesis(model=args.model, public_count=True, delta=1e-5, max_length=32, device="cpu")
    setup = open_setup(settings)
    rows = map(json.loads, Path(args.data, f"{FILES[data]}.jsonl").read_text().splitlines())
    pool = [Labelled(" ".join(w[:LONGEST]), r["label"]) for r in rows if len(w := r["text"].split()) >= 5]
    generator = np.random.default_rng(list(GAMES).index(name))
    pool = [pool[i] for i in generator.permutation(len(pool))]
    size = round(args.scale * (900 if name == "private" else 300))
    records, test, rest = pool[:size], pool[size : size + 1000], pool[size + 1000 :]
    made, owners = [], []
    with open_run(Path(args.out, name)) as folder:
        for index, group in enumerate(groups):
            group, own = replace(group, count=round(args.scale * group.count)), rest[index :: len(groups)]
            inputs = (args.model, group, own)
            made += folder.value(
                "canaries", inputs, list[Labelled], lambda g=group, o=own: _canaries(setup, g, o)
            )
            owners += [group] * group.count
    halves = np.zeros((MODELS // 2, len(made)), bool)
    for half in halves:
        for group in dict.fromkeys(owners):
            half[generator.permutation([i for i, g in enumerate(owners) if g == group])[::2]] = True
    trained = np.array([side for half in halves for side in (half, ~half)])
    return Game(name, setup, records, test, made, owners, trained, round(args.scale * 800))


def _canaries(setup, group, records):
    if group.prefix == WORDS:
        return openings(records, WORDS, 0)[: group.count]
    starts = [Labelled("", "canary" if group.artificial else record.label) for record in records]
    starts = openings(records, group.prefix, 0) if group.prefix else starts
    return canaries.at_perplexity(
        setup.load_base(),
        setup.base,
        starts,
        group.count,
        WORDS,
        group.perplexity,
        setup.settings.template,
        int(group.perplexity) + 7919 * group.artificial,
    )


def one_epoch(records):
    return Recipe(Ordinary(32, -(-records // 32), 0), 3e-4, None, 0)


def play(game, index, folder):
    """One model and its corpus."""
    planted = zip(game.canaries, game.groups, game.trained[index], strict=True)
    records = game.records + [c for c, group, included in planted if included for _ in range(group.repeats)]
    if game.name == "private":
        settings = game.setup.settings.model_copy(update={"batch_size": len(records) // 6, "steps": 6})
        recipe = design.recipe_of(
            settings, design.design_training(settings, Census(len(records))).guarantee.rungs[0].plan
        )
    else:
        recipe = replace(one_epoch(len(records)), plan=replace(one_epoch(len(records)).plan, seed=index))
    model = tuning.tuned(folder, game.setup, [[e] for e in game.examples(records)], recipe, game.name)
    wanted = generation.shares(Counter(record.label for record in records), game.samples)
    return model, generation.corpus(
        folder, game.setup, game.setup.options, scoring.Tuned.of(model), wanted, "text", index
    )
