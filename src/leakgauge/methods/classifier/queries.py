"""How a classifier divides its budget, and every question that it puts to the private records."""

from collections.abc import Mapping
from dataclasses import dataclass
from itertools import compress
from pathlib import Path

import numpy as np

from leakgauge.auditing.classifier import lone_scores, right_answers
from leakgauge.auditing.gates import Readings
from leakgauge.methods import design
from leakgauge.methods.classifier.scoring import guesses_without_data, logits_of
from leakgauge.methods.classifier.start import evened, write_head
from leakgauge.methods.design import Design
from leakgauge.methods.queries import valued
from leakgauge.methods.scoring import Tuned
from leakgauge.methods.setup import Setup
from leakgauge.methods.synthesis.design import RECORDS_READ
from leakgauge.methods.synthesis.features import Floats, Rows
from leakgauge.methods.synthesis.queries import spends_of
from leakgauge.options import Run
from leakgauge.privacy import queries
from leakgauge.privacy.census import Census
from leakgauge.session.folder import RunFolder
from leakgauge.session.private import Charge, Query
from leakgauge.session.records import Records
from leakgauge.training.recipe import Trained

# Of the squared signal. The class means take more, the fewer units each class has for its noise.
_SHARES, _MEANS_SHARES = {"labels": 0.04, "accuracy": 0.01, "mean embedding": 0.02}, (0.35, 0.85)
_UNITS_A_DEVIATION = 60  # of a class, beyond which less noise in its mean gains little
_USUAL_CLASSES = 30  # if they are not declared


@dataclass(frozen=True)
class Gauged:
    readings: Readings
    accuracies: list[float]  # of the model, of the commonest label and without data


def design_classifier(options: Run, census: Census) -> Design:
    """With no ladder unless one is given: what leaks is the class means, which all its models would share."""
    units = census.units * (1 - design.split_rates(options, census.units)[0])
    wanted = units / (len(options.labels) or _USUAL_CLASSES) / _UNITS_A_DEVIATION

    def shares(signal: float) -> dict[str, float]:
        return _SHARES | {"class means": float(np.clip((wanted * signal) ** -2, *_MEANS_SHARES))}

    return design.design_run(options, census, one_model=True, statistics=shares)


def head(
    charge: Charge[Design], setup: Setup, counts: Mapping[str, float], census: Census
) -> Query[Design, Path]:
    def draw(records: Records, plan: Design, stage: Path) -> None:
        def ask(name: str, rows: Rows) -> tuple[Floats, float]:
            noise = spends_of(plan)[name].event.noise_multiplier
            return queries.noised_sum(rows, noise), noise

        units = [records.units[unit][:RECORDS_READ] for unit in records.trained]
        size, even = (
            census.units * (1 - plan.holdout),
            evened(counts, spends_of(plan)["labels"].event.noise_multiplier),
        )
        write_head(stage / "head.safetensors", setup, units, even, max(round(size), 1), ask)

    return Query("head", charge, draw, lambda stage: stage / "head.safetensors", {"labels": counts})


def gauges(
    folder: RunFolder, setup: Setup, charge: Charge[Design], rung: int, trained: Trained, commonest: int
) -> Query[Design, Gauged]:
    def read(records: Records, plan: Design) -> Gauged:
        sample, unseen = records.sample, ~records.sample.member[records.sample.owner]
        logits, start = (
            logits_of(folder, setup, each, sample.examples) for each in (Tuned.of(trained), None)
        )
        attacks = map(sample.sides, lone_scores(logits, sample, start).values())
        named = np.zeros_like(sample.labels)
        named[unseen] = guesses_without_data(setup, list(compress(sample.examples, unseen)))
        rivals = (sample.by_unit((sample.labels == each).astype(np.float64)) for each in (commonest, named))
        right = np.stack([right_answers(logits, sample), *rivals])[:, ~sample.member]
        noise = spends_of(plan)["accuracy"].event.noise_multiplier
        return Gauged(
            Readings(
                queries.noised_advantage(attacks, plan.gauges),
                queries.noised_gain(right[0] - right[1:], plan.gauges),
            ),
            queries.noised_shares(right, plan.gauges.held_out_floor, noise),
        )

    return valued(f"gauges {rung}", charge, Gauged, read, {"model": trained.digest})
