"""Everything that can be refused cheaply happens here, before any long work."""

import hashlib
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import torch

from leakgauge.data.identifiers import Identifier
from leakgauge.data.shapes import Data
from leakgauge.errors import LeakgaugeError
from leakgauge.ledger import Ledger
from leakgauge.lm.encode import Example, encode
from leakgauge.lm.load import Base, choose_device, has_bf16, load_model, open_base
from leakgauge.lm.types import Model
from leakgauge.progress import log
from leakgauge.reporting import wording
from leakgauge.reporting.results import DataSummary
from leakgauge.settings import Settings
from leakgauge.training.memory import room_on

Units = Sequence[Sequence[Example]]  # the records of each privacy unit


@dataclass(frozen=True)
class Setup:
    """What it takes to train or to score, whatever the records."""

    settings: Settings
    base: Base
    device: torch.device
    max_length: int
    room: int  # bytes of the device's memory

    @property
    def bf16(self) -> bool:
        precision = self.settings.precision
        return has_bf16(self.device) if precision == "auto" else precision == "bf16"

    @property
    def model_inputs(self) -> tuple[str, ...]:
        """What a trained model depends on, beside its records and its recipe."""
        return self.base.name, self.base.revision, self.settings.precision

    def load_base(self) -> Model:
        return load_model(self.base.name, self.device, self.base.revision)


@dataclass(frozen=True)
class Encoded:
    units: Units
    identifiers: list[list[Identifier]]  # each unit's, from the columns that --identifiers names
    summary: DataSummary
    rows: list[list[int]]  # the places of each unit's records in the data


@dataclass(frozen=True)
class Job(Setup, Encoded):
    ledger: Ledger

    @property
    def sizes(self) -> list[int]:
        return [len(records) for records in self.units]

    @cached_property
    def fingerprint(self) -> str:
        return fingerprint(self.units)

    def announce(self) -> None:
        for line in wording.data_lines(self.summary):
            log.info(line)


def open_setup(settings: Settings, base: Base | None = None) -> Setup:
    device, base = choose_device(settings.device), base or open_base(settings.model)
    return Setup(settings, base, device, base.fitted(settings.max_length), room_on(device))


def prepare(data: Data, settings: Settings, ledger: Ledger) -> Job:
    setup = open_setup(settings)
    found = encode_units(data, setup)
    summary = replace(found.summary, notes=(*found.summary.notes, *_unit_notes(found.units, settings)))
    return Job(**vars(setup), **vars(replace(found, summary=summary)), ledger=ledger)


def encode_units(data: Data, setup: Setup) -> Encoded:
    settings, base = setup.settings, setup.base
    named = data.identifiers(settings.identifiers)
    encoded = encode(data.records, base.tokenizer, setup.max_length, settings.max_chunks)
    usable = [index for index, example in enumerate(encoded) if len(example.ids)]
    if not usable:
        raise LeakgaugeError("no scored token is left in any record; raise --max-length or --max-chunks")
    if max(int(encoded[index].ids.max()) for index in usable) >= base.config.get_text_config().vocab_size:
        raise LeakgaugeError(f"the tokenizer of {base.name!r} has more tokens than its model")
    units = _by_user(encoded, usable, data.users) if data.users else [[index] for index in usable]
    summary = DataSummary(
        len(encoded),
        len(set(data.users)) if data.users else None,
        data.shape,
        data.columns,
        len(usable),
        sum(len(example.ids) for example in encoded),
        sum(example.cut > 0 for example in encoded),
        sum(example.cut for example in encoded),
        (*data.notes, *_length_notes(encoded, setup.max_length, settings), *_identifier_notes(data, named)),
    )
    return Encoded(
        [[encoded[index] for index in unit] for unit in units],
        [list(dict.fromkeys(identifier for index in unit for identifier in named[index])) for unit in units],
        summary,
        units,
    )


def _by_user(examples: Sequence[Example], usable: Sequence[int], users: Sequence[str]) -> list[list[int]]:
    """Records are shuffled by their own digests, so a cap takes a fair sample that no other user moves."""
    units: dict[str, list[tuple[bytes, int]]] = defaultdict(list)
    for index in usable:
        unit = units[users[index]]
        unit.append((hashlib.sha256(len(unit).to_bytes(8) + examples[index].ids.tobytes()).digest(), index))
    return [[index for _, index in sorted(unit)] for unit in units.values()]


def _length_notes(encoded: Sequence[Example], max_length: int, settings: Settings) -> Iterator[str]:
    if long := sum(len(example.ids) > max_length for example in encoded):
        yield f"{long:,} record(s) are longer than {max_length} tokens and are read in chunks."
    if lost := sum(example.cut for example in encoded):
        share = lost / (lost + sum(len(example.ids) for example in encoded))
        yield (
            f"--max-length {max_length} and --max-chunks {settings.max_chunks} cut "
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


def _unit_notes(units: Units, settings: Settings) -> Iterator[str]:
    texts = [text for records in units for text in {example.ids.tobytes() for example in records}]
    if repeats := len(texts) - len(set(texts)):
        other = "another user's" if settings.user else "another"
        yield (
            f"{repeats:,} record(s) repeat {other}. The guarantee covers one {settings.unit} at a time, "
            "and copies on both sides of a split weaken the attacks."
        )
    if settings.delta * len(units) >= 1 and not settings.no_privacy:
        yield f"Delta {settings.delta:g} is not below 1 / {settings.unit}s, which ruins the guarantee."


def fingerprint(units: Units) -> str:
    digest = hashlib.sha256()
    for records in units:
        digest.update(len(records).to_bytes(8))
        for example in records:
            sizes = len(example.ids), min(example.window or len(example.ids), len(example.ids))
            digest.update(repr(sizes).encode() + example.ids.tobytes() + example.scored.tobytes())
    return digest.hexdigest()
