"""`plant`: a copy of the data with canaries in it, and the record of which were included."""

import json
from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch

from leakgauge import store
from leakgauge.auditing import canaries
from leakgauge.auditing.canaries import Canary, Kind
from leakgauge.data.records import Chat, Completion, Record, Shape
from leakgauge.data.shapes import Data
from leakgauge.data.table import column_key
from leakgauge.errors import LeakgaugeError, UsageError
from leakgauge.lm.load import Base, add_tokens, load_model, open_base
from leakgauge.privacy.randomness import SecretStream
from leakgauge.reporting.results import PlantResult
from leakgauge.settings import Settings


@dataclass(frozen=True)
class Planted:
    kind: Kind
    shape: Shape
    repeats: int
    users: bool  # each canary is a user of its own
    canaries: list[Canary]
    included: list[bool]
    inputs: str  # a digest of all that was asked for
    format_version: int = store.FORMAT_VERSION


def read_planted(root: Path) -> tuple[Planted, Path]:
    """The record, and the folder that holds it."""
    path = root / "private" / "planted" / "canaries.json"
    if not path.is_file():
        raise LeakgaugeError(f"{root} is not a folder that `leakgauge plant` wrote")
    planted = store.read_json(path, Planted)
    if planted.format_version != store.FORMAT_VERSION:
        raise LeakgaugeError(f"{root} was written by a newer leakgauge; upgrade to open it")
    return planted, path.parent


def plant_canaries(data: Data, settings: Settings, out: Path) -> PlantResult:
    kind = settings.canary_kind if settings.canary_kind != "auto" else "rare" if settings.rank else "new"
    if kind == "new" and settings.rank:
        raise UsageError("LoRA leaves the embeddings frozen, so it cannot learn new tokens; give --tune full")
    base = open_base(settings.model)
    made, first = (
        canaries.make_canaries(kind, settings.canary_count, base.tokenizer, settings.seed),
        len(base.tokenizer),
    )
    if kind == "new" and base.tokenizer.add_tokens([canary.secret for canary in made]) != len(made):
        raise LeakgaugeError(f"{settings.model!r} already has canary tokens; give the original base model")
    canaries.secrets(made, data.shape, base.tokenizer, base.fitted(settings.max_length))
    inputs = store.digest(data.digest, data.users, made, settings.repeats, kind == "new" and base.revision)

    def build(stage: Path) -> None:
        included = SecretStream().coins(len(made), 0.5).tolist()
        planted = Planted(kind, data.shape, settings.repeats, bool(data.users), made, included, inputs)
        store.write_json(stage / "canaries.json", planted)
        lines = (json.dumps(row, default=_plain) + "\n" for row in _rows(data, planted, settings))
        store.write_text(stage / "train.jsonl", "".join(lines))
        if kind == "new":
            _save_extended(base, first, len(made), stage / "model")

    with store.open_run(out) as folder:
        folder.once(folder.private / "planted", build)
        planted, path = read_planted(folder.root)
    if planted.inputs != inputs:  # new coins would orphan any model that was trained on the old ones
        raise LeakgaugeError(f"{out} holds canaries for other data or options; choose another --out")
    included, model = sum(planted.included), path / "model" if kind == "new" else None
    return PlantResult(
        folder.root,
        path / "train.jsonl",
        model,
        kind,
        len(made),
        included,
        planted.repeats,
        len(data.records),
    )


def _save_extended(base: Base, first: int, count: int, folder: Path) -> None:
    model = load_model(base.name, torch.device("cpu"), base.revision)
    add_tokens(model, first, count)
    model.save_pretrained(folder)
    base.tokenizer.save_pretrained(folder)


def _rows(data: Data, planted: Planted, settings: Settings) -> Iterator[Mapping[str, Any]]:
    """The user's rows in their order, with the canaries at random places. A canary's other cells are null."""
    names = {column_key(name): str(name) for row in data.rows for name in row}

    def row(record: Record, user: str, rest: Mapping[Any, Any]) -> dict[str, Any]:
        cells = dict.fromkeys(names) | {column_key(name): value for name, value in rest.items()}
        for key, cell in zip(data.columns, _cells(record, len(data.columns)), strict=True):
            # The user's cells stay as they are, but for messages that a CSV held as text.
            if cells[key] is None or (isinstance(cell, list) and isinstance(cells[key], str)):
                cells[key] = cell
        cells |= {column_key(settings.user): user} if settings.user else {}
        return {names[key]: value for key, value in cells.items()}

    prefix = "canary-"
    while any(user.startswith(prefix) for user in data.users or ()):
        prefix += "-"
    added = [
        row(canaries.as_record(planted.canaries[index].text, data.shape), f"{prefix}{index}", {})
        for index in np.flatnonzero(planted.included).repeat(planted.repeats)
    ]
    generator = np.random.default_rng(settings.seed)
    own = map(row, data.records, data.users or [""] * len(data.rows), data.rows)
    extra = (added[index] for index in generator.permutation(len(added)))
    places = generator.permutation(len(data.rows) + len(added)) < len(added)
    return (next(extra if is_canary else own) for is_canary in places)


def _plain(cell: Any) -> Any:
    return cell.tolist() if isinstance(cell, np.ndarray | np.generic) else str(cell)


def _cells(record: Record, columns: int) -> list[Any]:
    if isinstance(record, Chat):
        messages = [asdict(message) for message in record.messages]
        return [messages] if columns == 1 else [messages[: record.context], messages[record.context :]]
    return [record.prompt, record.completion] if isinstance(record, Completion) else [record]
