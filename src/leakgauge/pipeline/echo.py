"""The Echo game, played with the run's own training. Its models hold canaries cut from private records and
are not charged, so neither they nor their text leave `private/`.
"""

from collections import Counter
from collections.abc import Mapping, Sequence
from itertools import compress

import numpy as np

from leakgauge.auditing.text.canaries import likelihoods
from leakgauge.data.labelled import Labelled
from leakgauge.lm.encode import Example, encode
from leakgauge.lm.load import load_tuned
from leakgauge.pipeline import design, generation, stages
from leakgauge.pipeline.game import ARTIFICIAL_LABEL, Game, game_inputs, new_game, outline
from leakgauge.pipeline.prepare import Setup, Units, fingerprint
from leakgauge.pipeline.text_audit import audit_game
from leakgauge.pipeline.text_tools import Tools
from leakgauge.privacy.gauges import Scores
from leakgauge.reporting.results import AuditResult
from leakgauge.store import RunFolder
from leakgauge.training.recipe import Recipe


def play(
    setup: Setup,
    units: Units,
    records: Sequence[Labelled],
    recipe: Recipe | None,
    wanted: Mapping[str, int],
    tools: Tools,
) -> AuditResult:
    """`records` are those of the units, in order. Without a recipe, training is ordinary."""
    folder, settings = tools.folder, setup.settings
    planned = outline(records, settings)
    inputs = game_inputs(planned, settings)
    game = folder.value("game", inputs, Game, lambda: new_game(planned, settings, inputs))
    prompted = [canary.prompted(settings.template) for canary in game.canaries]
    canaries = encode(prompted, setup.base.tokenizer, setup.max_length, settings.max_chunks)
    kept = iter(game.kept(records))
    base = [left for unit in units if (left := [example for example in unit if next(kept)])]
    shares = Counter(wanted)
    if settings.canary_label == "artificial":  # as in the paper, that class is prompted for too
        shares[ARTIFICIAL_LABEL] += round(shares.total() * len(canaries) * game.repeats / 2 / len(records))
    counts, corpora, signals = generation.shares(shares, sum(wanted.values())), [], []
    for index, included in enumerate(game.trained):
        copies = [[canary] * game.repeats for canary in compress(canaries, included)]
        # Under a user-level guarantee, a canary with all its repeats is one user.
        training = [*base, *(copies if settings.user else ([copy] for unit in copies for copy in unit))]
        own = recipe or design.ordinary_recipe(settings, sum(map(len, training)))
        model = stages.train(
            folder, setup, training, own, f"reference {index}" if index else "the Echo target"
        )
        corpus = generation.corpus(folder, setup, model.tuned, counts, "text", index + 1)
        corpora.append([record.text for record in corpus])
        signals.append(model_signal(folder, setup, model.tuned, canaries))
    return audit_game("the Echo target's text", game, corpora, tools, signals)


def model_signal(folder: RunFolder, setup: Setup, tuned: stages.Tuned, canaries: Sequence[Example]) -> Scores:
    def compute() -> list[float]:
        return list(likelihoods(load_tuned(setup.base, tuned.name, setup.device), canaries).tolist())

    inputs = setup.base.revision, tuned.digest, fingerprint([canaries])
    return np.array(folder.value("likelihoods", inputs, list[float], compute))
