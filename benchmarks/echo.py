"""The Canary's Echo at a scale that two cores allow, beside the paper's figures for Mistral-7B.

    python benchmarks/echo.py DATA_FOLDER

Each of a game's four models is the target in turn, with the other pair as its references. An AUC is the
mean over those four turns; its 95% interval resamples canaries. A rerun resumes.
"""

import argparse
from collections import defaultdict
from pathlib import Path

import numpy as np
from echo_games import GAMES, MODELS, open_game, play
from scipy import stats
from tabulate import tabulate

from leakgauge.auditing.text import echo
from leakgauge.auditing.text.utility import linear_classifier, utility
from leakgauge.methods.scoring import Tuned
from leakgauge.session.folder import open_run
from leakgauge.workflow.audits.text import game_attacks
from leakgauge.workflow.audits.text_tools import open_tools
from leakgauge.workflow.echo import model_signal

ATTACKS = ("model", "2_gram", "jaccard", "embedding", "1_gram", "rare_ngrams", "fine_tuned")
PAPER = {  # model, 2-gram, Jaccard and embedding (Meeus et al. 2025)
    ("sst2", "in-distribution"): "0.91, 0.74, 0.60, 0.59",
    ("synthetic", "synthetic, natural"): "1.00, 0.62, 0.55, 0.53",
    ("synthetic", "synthetic, artificial"): "1.00, 0.68, 0.55, 0.54",
    ("agnews", "in-distribution"): "0.99, 0.68, 0.59, 0.57",
    ("snli", "in-distribution"): "0.89, 0.72, 0.64, 0.63",
}
DRAWS = 1000


def attack(game, folder):
    """Each attack's [targets, canaries] scores, and the first corpus."""
    models, corpora = zip(*(play(game, index, folder) for index in range(MODELS)), strict=True)
    settings = game.setup.settings.model_copy(
        update={"tune": "full", "fine_tune_attack": game.name == "fresh"}
    )
    tools, canaries = open_tools(folder, settings, by_default=True), game.examples(game.canaries)
    signals, scores = (
        [model_signal(folder, game.setup, Tuned.of(m), canaries) for m in models],
        defaultdict(list),
    )
    for target in range(MODELS):
        turn = [target, *(index for index in range(MODELS) if index // 2 != target // 2)]
        texts = [[record.text for record in corpora[index]] for index in turn]
        found = game_attacks([canary.text for canary in game.canaries], texts, game.trained[turn[1:]], tools)
        for name, values in (found | {"model": echo.calibrated([signals[index] for index in turn])}).items():
            scores[name].append(values)
    return {name: np.array(rows) for name, rows in scores.items()}, corpora[0]


def auc(scores, trained):
    inside, outside = trained.sum(1), (~trained).sum(1)
    ranks = (stats.rankdata(scores, axis=1) * trained).sum(1)
    return np.mean((ranks - inside * (inside + 1) / 2) / (inside * outside))


def shown(values):
    """The first value is the estimate, and the rest are resampled."""
    low, high = np.quantile(values[1:], [0.025, 0.975])
    return f"{values[0]:.2f} [{low:.2f}, {high:.2f}]"


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data")
    parser.add_argument("--games", nargs="+", default=list(GAMES), choices=list(GAMES))
    parser.add_argument("--model", default="distilbert/distilgpt2")
    parser.add_argument("--scale", type=float, default=1, help="of the records, canaries and samples")
    parser.add_argument("--out", default="build/echo")
    args, rows, notes, generator = parser.parse_args(), [], [], np.random.default_rng(0)
    for name in args.games:
        game = open_game(name, args)
        with open_run(Path(args.out, name)) as folder:
            scores, corpus = attack(game, folder)
        for group in dict.fromkeys(game.groups):
            own = np.flatnonzero([each == group for each in game.groups])
            draws = [own, *generator.choice(own, (DRAWS, len(own)))]
            aucs = {a: np.array([auc(s[:, d], game.trained[:, d]) for d in draws]) for a, s in scores.items()}
            cells = (shown(aucs[a]) if a in aucs else "" for a in ATTACKS)
            rows.append((name, group.name, len(own), *cells, PAPER.get((name, group.name))))
            for ours in ("rare_ngrams", "fine_tuned", "1_gram") if name == "fresh" else ():
                ratio = (aucs[ours] - 0.5) / (aucs["2_gram"] - 0.5)
                notes.append(f"{name}: {ours} has {shown(ratio)} times the 2-gram attack's AUC above 0.5")
        if name in ("sst2", "private"):
            notes.append(f"{name}: {utility(corpus, game.records, game.test, linear_classifier, None)}")
    print(tabulate(rows, ("game", "canaries", "count", *ATTACKS, "paper"), "github"), *notes, sep="\n")


if __name__ == "__main__":
    main()
