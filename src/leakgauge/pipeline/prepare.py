"""Everything that can be refused cheaply happens here, before any long work."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from leakgauge.data.shapes import Data
from leakgauge.errors import LeakgaugeError
from leakgauge.lm.encode import Example, encode
from leakgauge.lm.load import Base, choose_device, has_bf16, open_base
from leakgauge.progress import log
from leakgauge.reporting import wording
from leakgauge.reporting.results import DataSummary
from leakgauge.settings import Settings


@dataclass(frozen=True)
class Job:
    settings: Settings
    base: Base
    device: torch.device
    max_length: int
    examples: list[Example]  # those with a scored token
    summary: DataSummary

    @property
    def bf16(self) -> bool:
        precision = self.settings.precision
        return has_bf16(self.device) if precision == "auto" else precision == "bf16"

    def announce(self) -> None:
        for line in wording.data_lines(self.summary):
            log.info(line)


def prepare(data: Data, settings: Settings) -> Job:
    device = choose_device(settings.device)
    base = open_base(settings.model)
    max_length = min(settings.max_length, base.context or settings.max_length)
    encoded = encode(data.records, base.tokenizer, max_length)
    examples = [example for example in encoded if len(example.ids)]
    if not examples:
        raise LeakgaugeError(f"no scored token is left within {max_length} tokens; raise --max-length")
    if max(int(example.ids.max()) for example in examples) >= base.config.get_text_config().vocab_size:
        raise LeakgaugeError(f"the tokenizer of {settings.model!r} has more tokens than its model")
    tokens, tokens_cut = sum(len(e.ids) for e in examples), sum(e.cut for e in encoded)
    records_cut, emptied = sum(e.cut > 0 for e in encoded), len(encoded) - len(examples)
    notes = list(data.notes)
    if records_cut:
        notes.append(
            f"--max-length {max_length} cut {records_cut:,} of {len(encoded):,} records, "
            f"losing {tokens_cut:,} tokens ({tokens_cut / (tokens + tokens_cut):.1%})."
        )
    if emptied:
        notes.append(f"{emptied:,} record(s) have no scored token left and are not used.")
    if repeats := len(examples) - len({example.ids.tobytes() for example in examples}):
        notes.append(
            f"{repeats:,} record(s) repeat another. The guarantee covers one copy at a time, "
            "and copies on both sides of a split weaken the attacks."
        )
    if settings.delta * len(examples) >= 1 and not settings.no_privacy:
        notes.append(f"Delta {settings.delta:g} is not below 1 / records, which weakens the guarantee badly.")
    summary = DataSummary(
        len(encoded),
        None,
        data.shape,
        data.columns,
        len(examples),
        tokens,
        records_cut,
        tokens_cut,
        tuple(notes),
    )
    return Job(settings, base, device, max_length, examples, summary)


def fingerprint(examples: Sequence[Example]) -> str:
    digest = hashlib.sha256()
    for example in examples:
        digest.update(len(example.ids).to_bytes(8) + example.ids.tobytes() + example.scored.tobytes())
    return digest.hexdigest()
