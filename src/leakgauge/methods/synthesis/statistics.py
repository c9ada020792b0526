"""All the noised statistics that shape synthetic text: how they are read, and how they are stored."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from safetensors.numpy import load_file, save_file

from leakgauge import storage
from leakgauge.data.labelled import Labelled
from leakgauge.data.values import Value
from leakgauge.methods.synthesis import columns, table
from leakgauge.methods.synthesis.columns import Column
from leakgauge.methods.synthesis.features import Ask, Corpus, Floats, Ints, Rows
from leakgauge.methods.synthesis.meaning import Lexicon, Meaning, Vectors, read_meaning
from leakgauge.methods.synthesis.table import Marginal
from leakgauge.methods.synthesis.wording import Wording, read_wording
from leakgauge.privacy import queries
from leakgauge.privacy.plan import Spend

BLURRED = ("tokens by label", "token pairs", "lengths", "class means")
LABEL_BLUR = 1.5  # times the chance variation of a count, which is its root


@dataclass(frozen=True)
class Row:
    record: Labelled
    values: Sequence[Value] = ()  # in the released columns


Units = Sequence[Sequence[Row]]


@dataclass(frozen=True)
class Reader:
    """Reads each text alone."""

    tokens: Callable[[Sequence[str]], Sequence[Ints]]
    vocabulary: int
    embed: Callable[[Sequence[str]], Vectors] | None
    lexicon: Lexicon | None = None


@dataclass(frozen=True)
class Domain:
    """What a synthetic row may hold. Without labels there is one, which is blank."""

    labels: dict[str, float]  # with their noised counts
    columns: tuple[Column, ...] = ()
    marginals: tuple[Marginal, ...] = ()  # of the label, which is column 0, and the columns

    @property
    def sizes(self) -> list[int]:
        return [len(self.labels), *(column.size for column in self.columns)]

    def codes(self, rows: Sequence[Row]) -> Ints:
        """A label that is not released has -1."""
        known = {label: code for code, label in enumerate(self.labels)}
        codes = [
            [known.get(row.record.label, -1), *map(Column.code, self.columns, row.values)] for row in rows
        ]
        return np.array(codes, np.int64).reshape(len(rows), len(self.sizes))

    def words(self, codes: Sequence[int]) -> tuple[str, list[str]]:
        """A row's label, and those of its categories that are words."""
        cells = (column.categories[code:][:1] for column, code in zip(self.columns, codes[1:], strict=True))
        return list(self.labels)[codes[0]], [cell for own in cells for cell in own if isinstance(cell, str)]

    def conditions(self, codes: Ints) -> Ints:
        return np.asarray(np.where(codes < 0, -1, codes + np.cumsum([0, *self.sizes[:-1]])))

    def corpus(self, units: Units, reader: Reader) -> Corpus:
        rows = [row for unit in units for row in unit]
        owner = np.repeat(np.arange(len(units)), list(map(len, units)))
        return Corpus(
            reader.tokens([row.record.text for row in rows]), self.conditions(self.codes(rows)), owner
        )


@dataclass(frozen=True)
class Statistics:
    domain: Domain
    wording: Wording
    meaning: Meaning | None


def read_labels(units: Units, declared: Sequence[str], spend: Spend) -> dict[str, float]:
    """A unit votes with its first record. No other user affects the order of a user's records."""
    counts = queries.noised_keys((unit[0].record.label for unit in units), declared, spend)
    # Sharp shares are of no use, and where labels are alike in size they tell who was left out.
    sharp = np.array(list(counts.values()))
    rough = sharp + np.sqrt(sharp) * queries.blurred(np.zeros(len(sharp)), LABEL_BLUR)
    return dict(zip(counts, np.maximum(rough, sharp / 2).tolist(), strict=True))


def read_statistics(
    units: Units,
    labels: dict[str, float],
    size: int,
    reader: Reader,
    spends: Mapping[str, Spend],
    blurs: Sequence[float],
) -> list[Statistics]:
    """One reading, as each of the blurs leaves it. `size` is the noised number of the units."""
    answers: dict[str, Floats] = {}

    def asker(blur: float) -> Ask:
        def ask(name: str, rows: Rows) -> tuple[Floats, float]:
            noise = spends[name].event.noise_multiplier
            if name not in answers:  # what is asked depends on no blurred answer, so it is the same again
                answers[name] = queries.noised_sum(rows, noise)
            own = blur if name in BLURRED else 1
            return queries.blurred(answers[name], noise * math.sqrt(own**2 - 1)), noise * own

        return ask

    domain = _read_domain(units, Domain(labels), spends, asker(1)) if "columns" in spends else Domain(labels)
    corpus, counts, found = domain.corpus(units, reader), np.array(list(labels.values())), []
    embed = reader.embed if "mean embedding" in spends else None
    vectors = embed([row.record.text for unit in units for row in unit]) if embed else None
    for blur, ask in zip(blurs, map(asker, blurs), strict=True):
        meaning = (
            None
            if vectors is None
            else read_meaning(corpus, vectors, counts, size, ask, "class means" in spends)
        )
        topics = (reader.lexicon, meaning) if reader.lexicon and meaning else None
        wording = read_wording(corpus, sum(domain.sizes), len(labels), reader.vocabulary, topics, ask)
        marginals = tuple(marginal.blurred(blur) for marginal in domain.marginals)
        found.append(Statistics(replace(domain, marginals=marginals), wording, meaning))
    return found


def _read_domain(units: Units, domain: Domain, spends: Mapping[str, Spend], ask: Ask) -> Domain:
    rows, spend = [unit[0] for unit in units], spends["column values"]
    kept = queries.noised_keys((key for row in rows for key in columns.keys_of(row.values)), (), spend)
    count = spend.event.steps // columns.KEYS_A_CELL
    domain = replace(
        domain, columns=tuple(columns.read_columns([row.values for row in rows], count, kept, ask))
    )
    codes, noise = domain.codes(rows), spends["choice of pairs"].event.noise_multiplier
    return replace(
        domain, marginals=tuple(table.read_marginals(codes[codes[:, 0] >= 0], domain.sizes, ask, noise))
    )


def save(blurred: Sequence[Statistics], folder: Path) -> None:
    for index, each in enumerate(blurred):
        storage.write_json(folder / f"{index}.json", each.domain)
        arrays = vars(each.wording) | (vars(each.meaning) if each.meaning else {})
        save_file(
            {name: np.array(value, order="C") for name, value in arrays.items()},
            folder / f"{index}.safetensors",
        )


def load(folder: Path) -> list[Statistics]:
    def one(path: Path) -> Statistics:
        arrays: dict[str, Any] = load_file(path)
        meaning = Meaning(arrays.pop("centre"), arrays.pop("means")) if "means" in arrays else None
        return Statistics(storage.read_json(path.with_suffix(".json"), Domain), Wording(**arrays), meaning)

    return list(map(one, sorted(folder.glob("*.safetensors"))))
