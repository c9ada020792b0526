"""The Echo game, played with the run's own training. Its models hold canaries cut from private records and
are not charged, so neither they nor their text leave `private/`.
"""

from collections import Counter
from collections.abc import Mapping, Sequence
from itertools import compress

import numpy as np

from leakgauge.auditing.text.canaries import likelihoods
from leakgauge.data.labelled import Labelled
from leakgauge.methods import design, generation, tuning
from leakgauge.methods.scoring import Tuned
from leakgauge.methods.setup import Setup
from leakgauge.models.adapters import load_tuned
from leakgauge.models.encode import Example, Units, encode, fingerprint
from leakgauge.options import Synthesis
from leakgauge.privacy.gauges import Scores
from leakgauge.reporting.audit_result import AuditResult
from leakgauge.session.folder import RunFolder
from leakgauge.training.recipe import Recipe
from leakgauge.workflow.audits.game import ARTIFICIAL_LABEL, Game, game_inputs, new_game, outline
from leakgauge.workflow.audits.text import audit_game
from leakgauge.workflow.audits.text_tools import Tools


def play(
    setup: Setup,
    options: Synthesis,
    units: Units,
    records: Sequence[Labelled],
    recipe: Recipe | None,
    wanted: Mapping[str, int],
    tools: Tools,
) -> AuditResult:
    """`records` are those of the units, in order. Without a recipe, training is ordinary."""
    folder, planned = tools.folder, outline(records, options)
    inputs = game_inputs(planned, options)
    game = folder.value("game", {"inputs": inputs}, Game, lambda: new_game(planned, options, inputs))
    prompted = [canary.prompted(options.template) for canary in game.canaries]
    canaries = encode(prompted, setup.base.tokenizer, setup.max_length, options.max_chunks)
    kept = iter(game.kept(records))
    base = [left for unit in units if (left := [example for example in unit if next(kept)])]
    shares = Counter(wanted)
    if options.canary_label == "artificial":  # as in the paper, that class is prompted for too
        shares[ARTIFICIAL_LABEL] += round(shares.total() * len(canaries) * game.repeats / 2 / len(records))
    counts, corpora, signals = generation.shares(shares, sum(wanted.values())), [], []
    for index, included in enumerate(game.trained):
        copies = [[canary] * game.repeats for canary in compress(canaries, included)]
        # Under a user-level guarantee, a canary with all its repeats is one user.
        training = [*base, *(copies if options.user else ([copy] for unit in copies for copy in unit))]
        own = recipe or design.ordinary_recipe(options, sum(map(len, training)))
        model = Tuned.of(
            tuning.tuned(folder, setup, training, own, f"reference {index}" if index else "the Echo target")
        )
        corpus = generation.corpus(folder, setup, options, model, counts, "text", index + 1)
        corpora.append([record.text for record in corpus])
        signals.append(model_signal(folder, setup, model, canaries))
    return audit_game("the Echo target's text", game, corpora, tools, signals)


def model_signal(folder: RunFolder, setup: Setup, tuned: Tuned, canaries: Sequence[Example]) -> Scores:
    def compute() -> list[float]:
        return list(likelihoods(load_tuned(setup.base, tuned.name, setup.device), canaries).tolist())

    key = {"base": setup.base.identity, "model": tuned.digest, "canaries": fingerprint([canaries])}
    return np.array(folder.value("likelihoods", key, list[float], compute))
