"""Every question that a release of text puts to the private records."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from itertools import compress
from pathlib import Path

from leakgauge.data.labelled import Labelled
from leakgauge.methods.design import Design
from leakgauge.methods.queries import valued
from leakgauge.methods.synthesis import attacks, judge, statistics
from leakgauge.methods.synthesis.design import RECORDS_READ, blurs_of
from leakgauge.methods.synthesis.statistics import Reader, Row, Statistics, Units
from leakgauge.privacy import queries
from leakgauge.privacy.census import Census
from leakgauge.privacy.plan import Spend
from leakgauge.privacy.randomness import SecretStream
from leakgauge.session.folder import Key, seal_digest
from leakgauge.session.private import Charge, Query
from leakgauge.session.records import Records

_MOST_RECORDS = 100_000


@dataclass(frozen=True)
class Blurred:
    levels: list[Statistics]  # one for each blur
    digest: str


@dataclass(frozen=True)
class Judged:
    gain: float
    accuracies: list[float]  # as `judge.right_answers` orders them; none without labels
    records: int  # that the judge learned from


def units_of(records: Records, units: Iterable[int], cap: int | None = RECORDS_READ) -> Units:
    labelled, values = records.data.labelled(), records.data.values
    return [
        [Row(labelled[row], values[row] if values else ()) for row in records.rows[unit][:cap]]
        for unit in units
    ]


def spends_of(design: Design) -> dict[str, Spend]:
    return {spend.name: spend for spend in design.guarantee.spends}


def labels(charge: Charge[Design], declared: tuple[str, ...]) -> Query[Design, dict[str, float]]:
    """The labels that may be released, with their noised counts."""

    def read(records: Records, design: Design) -> dict[str, float]:
        return statistics.read_labels(
            units_of(records, records.trained, 1), declared, spends_of(design)["labels"]
        )

    return valued("labels", charge, dict[str, float], read)


def blurred(
    charge: Charge[Design], reader: Reader, counts: dict[str, float], census: Census
) -> Query[Design, Blurred]:
    def draw(records: Records, design: Design, stage: Path) -> None:
        # More records would take long to embed and add little. Each unit is read on its own coin.
        rate = min(_MOST_RECORDS / (census.records(RECORDS_READ) * (1 - design.holdout)), 1)
        units = units_of(records, compress(records.trained, SecretStream().coins(len(records.trained), rate)))
        size = max(round(rate * census.units * (1 - design.holdout)), 1)
        found = statistics.read_statistics(units, counts, size, reader, spends_of(design), blurs_of(design))
        statistics.save(found, stage)

    def read(stage: Path) -> Blurred:
        return Blurred(statistics.load(stage), seal_digest(stage))

    return Query("statistics", charge, draw, read, {"labels": counts})


def advantages(charge: Charge[Design], reader: Reader, found: Blurred) -> Query[Design, list[float]]:
    """Of the best attack on any statistic, at each blur."""

    def read(records: Records, design: Design) -> list[float]:
        units, sample = units_of(records, records.audited), records.sample
        attacked = (attacks.attack_scores(level, units, reader).values() for level in found.levels)
        return [queries.noised_advantage(map(sample.sides, scores), design.gauges) for scores in attacked]

    return valued("advantages", charge, list[float], read, {"statistics": found.digest})


def judged(
    charge: Charge[Design],
    rung: int,
    generator: Key,
    text: Callable[[], list[Labelled]],
    without_data: list[Labelled],
    counts: dict[str, float],
    reader: Reader,
) -> Query[Design, Judged]:
    """It is asked once of a generator, whatever the seed and the number of records."""

    def read(records: Records, design: Design) -> Judged:
        units, own = units_of(records, compress(records.audited, ~records.sample.member)), text()
        if len(counts) < 2:
            return Judged(
                queries.noised_gain(judge.loss_gains(own, without_data, units, reader), design.gauges),
                [],
                len(own),
            )
        right = judge.right_answers(own, without_data, max(counts, key=counts.__getitem__), units)
        noise = spends_of(design)["accuracy"].event.noise_multiplier
        accuracies = queries.noised_shares(right, design.gauges.held_out_floor, noise)
        return Judged(queries.noised_gain(right[0] - right[1:], design.gauges), accuracies, len(own))

    return valued(f"judge {rung}", charge, Judged, read, generator)
