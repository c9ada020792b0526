"""The Echo game, played with the run's own method. Its models and statistics hold canaries cut from private
records and are not charged, so neither they nor their text leave `private/`.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import compress
from pathlib import Path

import numpy as np

from leakgauge import storage
from leakgauge.auditing.text.canaries import likelihoods
from leakgauge.data.labelled import Labelled
from leakgauge.data.values import Value
from leakgauge.methods import design, generation, tuning
from leakgauge.methods.scoring import Tuned
from leakgauge.methods.setup import Setup
from leakgauge.methods.synthesis import statistics
from leakgauge.methods.synthesis.design import RECORDS_READ
from leakgauge.methods.synthesis.queries import spends_of, units_of
from leakgauge.methods.synthesis.statistics import Row
from leakgauge.models.adapters import load_tuned
from leakgauge.models.encode import Example, Units, encode, fingerprint
from leakgauge.options import Synthesis
from leakgauge.privacy.gauges import Scores
from leakgauge.reporting.audit_result import AuditResult
from leakgauge.session.folder import Key, RunFolder, seal_digest
from leakgauge.training.recipe import Recipe
from leakgauge.workflow.audits.game import ARTIFICIAL_LABEL, Game, game_inputs, new_game, outline
from leakgauge.workflow.audits.text import audit_game
from leakgauge.workflow.audits.text_tools import Tools
from leakgauge.workflow.compose import Composed
from leakgauge.workflow.prepare import Job


@dataclass(frozen=True)
class Player:
    """One generator's data: the target's, or a reference's."""

    index: int
    examples: Units
    rows: statistics.Units
    canary_share: float  # of the records, if canaries have a label of their own


Method = Callable[[Player], tuple[list[Labelled], Tuned | None]]


def play(job: Job, options: Synthesis, method: Method, tools: Tools) -> AuditResult:
    folder, setup, private = tools.folder, job.setup, job.session.confidential()
    rows = units_of(private, private.trained, None)
    records = [row.record for unit in rows for row in unit]
    # The whole file was checked before the charge, but some of it has since been held out.
    planned = outline(records, options, or_fewer=True)
    inputs = game_inputs(planned, options)
    game = folder.value("game", {"inputs": inputs}, Game, lambda: new_game(planned, options, inputs))
    prompted = [canary.prompted(options.template) for canary in game.canaries]
    canaries = encode(prompted, setup.base.tokenizer, setup.max_length, options.max_chunks)
    blanks = [Value(None)] * len(options.columns)

    def planted[T](units: Sequence[Sequence[T]], own: Sequence[T], included: Sequence[bool]) -> list[list[T]]:
        kept, copies = (
            iter(game.kept(records)),
            [[canary] * game.repeats for canary in compress(own, included)],
        )
        base = [left for unit in units if (left := [record for record in unit if next(kept)])]
        # Under a user-level guarantee, a canary with all its repeats is one user.
        return [*base, *(copies if options.user else ([copy] for unit in copies for copy in unit))]

    # As in the paper, an artificial class is prompted for too.
    share = (options.canary_label == "artificial") * len(canaries) * game.repeats / 2 / len(records)
    corpora, signals = [], []
    for index, included in enumerate(game.trained):
        own_rows = planted(rows, [Row(canary, blanks) for canary in game.canaries], included)
        corpus, model = method(Player(index, planted(private.training, canaries, included), own_rows, share))
        corpora.append([record.text for record in corpus])
        signals += [model_signal(folder, setup, model, canaries)] if model else []
    return audit_game("the Echo target's text", game, corpora, tools, signals)


def ordinary(
    job: Job, options: Synthesis, wanted: Mapping[str, int], player: Player
) -> tuple[list[Labelled], Tuned]:
    model = _tuned(job, player, design.ordinary_recipe(options, sum(map(len, player.examples))))
    counts = generation.shares(_with_canaries(wanted, player), sum(wanted.values()))
    return generation.corpus(
        job.session.folder, job.setup, options, model, counts, "text", player.index + 1
    ), model


def steered(
    job: Job, options: Synthesis, composed: Composed, player: Player
) -> tuple[list[Labelled], Tuned | None]:
    """With fresh statistics at the noise and the blur that the released text had."""
    folder, planned, generator, text = (
        job.session.folder,
        composed.decision.design,
        composed.generator,
        composed.text,
    )
    assert text.evaluation
    model = (
        _tuned(job, player, planned.recipes[composed.decision.release.examined]) if planned.recipes else None
    )
    labels, blur = _with_canaries(generator.statistics.domain.labels, player), text.evaluation.blur
    units = [unit[:RECORDS_READ] for unit in player.rows]

    def read(stage: Path) -> None:
        found = statistics.read_statistics(
            units, labels, len(units), generator.reader, spends_of(planned), [blur]
        )
        statistics.save(found, stage)

    stage = folder.stage(
        "echo", {**generator.key, "player": player.index, "rows": storage.digest(units)}, read
    )
    key: Key = {"statistics": seal_digest(stage), "model": model.digest if model else None}
    own = replace(generator, statistics=statistics.load(stage)[0], tuned=model, shape="text", key=key)
    return own.written(folder, len(text.records), options.seed + player.index + 1).records, model


def _tuned(job: Job, player: Player, recipe: Recipe) -> Tuned:
    name = f"reference {player.index}" if player.index else "the Echo target"
    return Tuned.of(tuning.tuned(job.session.folder, job.setup, player.examples, recipe, name))


def _with_canaries(labels: Mapping[str, float], player: Player) -> dict[str, float]:
    added = labels.get(ARTIFICIAL_LABEL, 0) + player.canary_share * sum(labels.values())
    return dict(labels) | ({ARTIFICIAL_LABEL: added} if added else {})


def model_signal(folder: RunFolder, setup: Setup, tuned: Tuned, canaries: Sequence[Example]) -> Scores:
    def compute() -> list[float]:
        return list(likelihoods(load_tuned(setup.base, tuned.name, setup.device), canaries).tolist())

    key = {"base": setup.base.identity, "model": tuned.digest, "canaries": fingerprint([canaries])}
    return np.array(folder.value("likelihoods", key, list[float], compute))
