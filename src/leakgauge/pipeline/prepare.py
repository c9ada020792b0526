"""Everything that can be refused cheaply happens here, before any long work."""

import hashlib
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import torch

from leakgauge.data.shapes import Data
from leakgauge.errors import LeakgaugeError
from leakgauge.ledger import Ledger
from leakgauge.lm.encode import Example, encode
from leakgauge.lm.load import Base, choose_device, has_bf16, open_base
from leakgauge.progress import log
from leakgauge.reporting import wording
from leakgauge.reporting.results import DataSummary
from leakgauge.settings import Settings

Units = Sequence[Sequence[Example]]  # the records of each privacy unit


@dataclass(frozen=True)
class Job:
    settings: Settings
    base: Base
    device: torch.device
    max_length: int
    units: Units
    summary: DataSummary
    ledger: Ledger

    @property
    def bf16(self) -> bool:
        precision = self.settings.precision
        return has_bf16(self.device) if precision == "auto" else precision == "bf16"

    @property
    def sizes(self) -> list[int]:
        return [len(records) for records in self.units]

    @cached_property
    def fingerprint(self) -> str:
        return fingerprint(self.units)

    @property
    def model_inputs(self) -> tuple[str, ...]:
        """What a trained model depends on, beside its records and its recipe."""
        return self.base.name, self.base.revision, self.settings.precision

    def announce(self) -> None:
        for line in wording.data_lines(self.summary):
            log.info(line)


def prepare(data: Data, settings: Settings, ledger: Ledger) -> Job:
    device = choose_device(settings.device)
    base = open_base(settings.model)
    max_length = min(settings.max_length, base.context or settings.max_length)
    encoded = encode(data.records, base.tokenizer, max_length, settings.max_chunks)
    examples = [example for example in encoded if len(example.ids)]
    if not examples:
        raise LeakgaugeError("no scored token is left in any record; raise --max-length or --max-chunks")
    if max(int(example.ids.max()) for example in examples) >= base.config.get_text_config().vocab_size:
        raise LeakgaugeError(f"the tokenizer of {settings.model!r} has more tokens than its model")
    units = _by_user(encoded, data.users) if data.users else [[example] for example in examples]
    summary = DataSummary(
        len(encoded),
        len(set(data.users)) if data.users else None,
        data.shape,
        data.columns,
        len(examples),
        sum(len(example.ids) for example in examples),
        sum(example.cut > 0 for example in encoded),
        sum(example.cut for example in encoded),
        (*data.notes, *_length_notes(encoded, max_length, settings), *_unit_notes(units, settings)),
    )
    return Job(settings, base, device, max_length, units, summary, ledger)


def _by_user(examples: Sequence[Example], users: Sequence[str]) -> Units:
    """Records are shuffled by their own digests, so a cap takes a fair sample that no other user moves."""
    units: dict[str, list[tuple[bytes, Example]]] = defaultdict(list)
    for example, user in zip(examples, users, strict=True):
        if len(example.ids):
            units[user].append(
                (hashlib.sha256(len(units[user]).to_bytes(8) + example.ids.tobytes()).digest(), example)
            )
    return [[example for _, example in sorted(unit, key=lambda pair: pair[0])] for unit in units.values()]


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
