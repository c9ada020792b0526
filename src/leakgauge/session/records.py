"""Records as privacy units: their tokens, their sides of the split, and what the user is told of them."""

import hashlib
from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal

import numpy as np

from leakgauge.auditing.sample import Sample
from leakgauge.data.identifiers import Identifier
from leakgauge.data.labelled import flatten
from leakgauge.data.shapes import Data, DataSummary
from leakgauge.errors import LeakgaugeError
from leakgauge.models.base import Base
from leakgauge.models.encode import Example, Units, encode
from leakgauge.models.tasks import CLASSIFY, encode_labelled, labelled_example
from leakgauge.models.types import Tokenizer
from leakgauge.options import Judging, Tuning
from leakgauge.privacy.census import Census, exact_census
from leakgauge.privacy.queries import Split

# distinct: copies count once. copies: all stay, in one unit. rows: each row counts, as in format 1.
Grouping = Literal["distinct", "copies", "rows"]


@dataclass(frozen=True)
class Records:
    data: Data
    units: Units
    rows: list[list[int]]  # the places of each unit's records in the data
    identifiers: list[list[Identifier]]  # each unit's, from the columns that --identifiers names
    summary: DataSummary
    tokenizer: Tokenizer
    split: Split | None = None  # without one, every unit is trained on
    audit_cap: int = 1  # on the records of each unit that the attacks read
    classified: bool = False

    @property
    def sizes(self) -> list[int]:
        return [len(records) for records in self.units]

    @property
    def lengths(self) -> list[float]:
        """The tokens that a model reads of each unit's mean record."""
        return [sum(len(record.inputs) for record in records) / len(records) for records in self.units]

    @property
    def exact_census(self) -> Census:
        """For a plan, and for training without privacy."""
        return replace(exact_census(self.sizes), tokens=float(np.average(self.lengths, weights=self.sizes)))

    @cached_property
    def trained(self) -> list[int]:
        return np.flatnonzero(~self.split.held_out).tolist() if self.split else list(range(len(self.units)))

    @property
    def training(self) -> Units:
        """Without the records whose label is not released."""
        units = ([record for record in self.units[unit] if record.ids[-1] >= 0] for unit in self.trained)
        return [records for records in units if records]

    def numbered(self, labels: Sequence[str]) -> "Records":
        """A classifier's records, each with its label's place among these, or -1."""
        codes, own = {label: code for code, label in enumerate(labels)}, self.data.labels or []
        units = [
            [
                labelled_example(e.inputs.tolist(), codes.get(own[row], -1), e.cut)
                for e, row in zip(*unit, strict=True)
            ]
            for unit in zip(self.units, self.rows, strict=True)
        ]
        return replace(self, units=units, classified=True)

    @cached_property
    def audited(self) -> list[int]:
        return np.flatnonzero(self.split.held_out | self.split.audited).tolist() if self.split else []

    @cached_property
    def sample(self) -> Sample:
        assert self.split
        units = [self.units[unit][: self.audit_cap] for unit in self.audited]
        member = self.split.audited[self.audited]
        return Sample(units, member, self.tokenizer, "user" if self.data.users else "record", self.classified)


def encode_units(
    data: Data,
    base: Base,
    max_length: int,
    options: Tuning,
    template: str | None = None,
    grouping: Grouping = "distinct",
    special: bool = False,
    encoded: Sequence[Example] = (),
) -> Records:
    """With a `template`, the model is to write whole records after their labels' prompts.

    `encoded` holds the records' tokens, if a user's script has made them already.
    """
    named = data.identifiers(options.identifiers if isinstance(options, Judging) else ())
    records = data.records if template is None else [each.prompted(template) for each in data.labelled()]
    if base.task is CLASSIFY:  # the labels get their numbers once it is known which are released
        encoded = encoded or encode_labelled(
            list(map(flatten, records)), [0] * len(records), base.tokenizer, max_length
        )
    encoded = encoded or encode(records, base.tokenizer, max_length, options.max_chunks, special)
    order: Iterable[int] = range(len(records))
    if grouping != "rows":  # so that the file's order does not matter
        order = sorted(order, key=data.row_digests.__getitem__)
    # A message's other fields tell copies apart only if the chat template prints them.
    used = filter(
        None,
        (
            data.record_digests,
            data.people,
            data.labels,
            data.values,
            [each.ids.tobytes() for each in encoded],
        ),
    )
    contents = list(zip(*used, strict=True))
    if grouping == "distinct":
        order = {contents[index]: index for index in order}.values()
    unlabelled = {i for i, label in enumerate(data.labels or ()) if not label and base.task is CLASSIFY}
    usable = [index for index in order if len(encoded[index].ids) and index not in unlabelled]
    if not usable:
        raise LeakgaugeError("no scored token is left in any record; raise --max-length or --max-chunks")
    if max(int(encoded[index].ids.max()) for index in usable) >= base.vocabulary:
        raise LeakgaugeError(f"the tokenizer of {base.name!r} has more tokens than its model")
    owners = data.people or (contents if grouping == "copies" else None)
    rows = _by_user(encoded, usable, owners) if owners else [[index] for index in usable]
    units = [[encoded[index] for index in unit] for unit in rows]
    notes = [
        *data.notes,
        *[f"{len(unlabelled):,} record(s) have no label and are not used."] * bool(unlabelled),
        *_length_notes(encoded, max_length, options.max_chunks),
        *_identifier_notes(data, named),
    ]
    summary = DataSummary(
        len(encoded),
        len(set(data.people)) if data.people else None,
        data.shape,
        data.columns,
        len(usable),
        sum(len(example.ids) for example in encoded),
        sum(example.cut > 0 for example in encoded),
        sum(example.cut for example in encoded),
        (
            *notes,
            *(_copy_notes(data, len(contents) - len(set(contents)), units) if grouping == "distinct" else ()),
        ),
    )
    identifiers = [list(dict.fromkeys(each for index in unit for each in named[index])) for unit in rows]
    return Records(data, units, rows, identifiers, summary, base.tokenizer)


def _by_user(
    examples: Sequence[Example], usable: Sequence[int], users: Sequence[Hashable]
) -> list[list[int]]:
    """Records are shuffled by their own digests, so a cap takes a fair sample that no other user moves."""
    units: dict[Hashable, list[tuple[bytes, int]]] = defaultdict(list)
    for index in usable:
        unit = units[users[index]]
        unit.append((hashlib.sha256(len(unit).to_bytes(8) + examples[index].ids.tobytes()).digest(), index))
    return [[index for _, index in sorted(unit)] for unit in units.values()]


def _length_notes(encoded: Sequence[Example], max_length: int, max_chunks: int) -> Iterator[str]:
    if long := sum(len(example.ids) > (example.window or len(example.ids)) for example in encoded):
        yield f"{long:,} record(s) are longer than {max_length} tokens and are read in chunks."
    if lost := sum(example.cut for example in encoded):
        share = lost / (lost + sum(len(example.ids) for example in encoded))
        yield (
            f"--max-length {max_length} and --max-chunks {max_chunks} cut "
            f"{sum(e.cut > 0 for e in encoded):,} of {len(encoded):,} records, "
            f"losing {lost:,} tokens ({share:.1%})."
        )
    if emptied := sum(not len(example.ids) for example in encoded):
        yield f"{emptied:,} record(s) have no scored token left and are not used."


def _identifier_notes(data: Data, named: Sequence[Sequence[Identifier]]) -> Iterator[str]:
    for column in zip(*named, strict=True):
        pairs = zip(column, data.records, strict=True)
        if not any(cell.value and cell.value.lower() in str(record).lower() for cell, record in pairs):
            yield f"No value of {column[0].kind!r} appears in its record's text, so none is attacked."


def _copy_notes(data: Data, copies: int, units: Units) -> Iterator[str]:
    if copies:
        yield f"{copies:,} record(s) are exact copies of others, and each text counts once."
    texts = [text for records in units for text in {example.ids.tobytes() for example in records}]
    if repeats := len(texts) - len(set(texts)):
        whose = "another user's" if data.users else "another, but for its label or its cut-off end"
        yield f"{repeats:,} record(s) read the same as {whose}. What several share is protected less."
