"""`plant`: a copy of the data with canaries in it, and the record of which were included."""

import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import compress
from pathlib import Path
from typing import Any, cast

import numpy as np
import torch

from leakgauge import storage
from leakgauge.auditing import canaries
from leakgauge.auditing.canaries import Canary, Kind
from leakgauge.data.cells import cell, cells_of
from leakgauge.data.records import Record, Shape
from leakgauge.data.shapes import Data
from leakgauge.data.table import column_key
from leakgauge.errors import LeakgaugeError, UsageError
from leakgauge.models.base import Base, open_base
from leakgauge.models.load import add_tokens, load_base
from leakgauge.options import Planting
from leakgauge.privacy.randomness import SecretStream
from leakgauge.reporting.results import PlantResult
from leakgauge.session.folder import open_run
from leakgauge.workflow.audits.game import game_inputs, new_game, outline, read_game

# New coins would orphan any model that was trained on the old ones.
_TAKEN = "{} holds canaries for other data or options; choose another --out"


@dataclass(frozen=True)
class Planted:
    kind: Kind
    shape: Shape
    repeats: int
    users: bool  # each canary is a user of its own
    canaries: list[Canary]
    included: list[bool]
    inputs: str  # a digest of all that was asked for
    format_version: int = storage.FORMAT_VERSION


def read_planted(root: Path) -> tuple[Planted, Path]:
    """The record, and the folder that holds it."""
    path = root / "private" / "planted" / "canaries.json"
    if not path.is_file():
        raise LeakgaugeError(f"{root} is not a folder that `leakgauge plant` wrote")
    return storage.read_versioned(path, Planted), path.parent


def plant_canaries(data: Data, options: Planting, out: Path) -> PlantResult:
    asked = options.canary_kind
    kind = cast(Kind, asked if asked != "auto" else "rare" if options.rank else "new")
    if kind == "new" and options.rank:
        raise UsageError("LoRA leaves the embeddings frozen, so it cannot learn new tokens; give --tune full")
    base = open_base(options.model)
    made, first = (
        canaries.make_canaries(kind, options.canary_count, base.tokenizer, options.seed),
        len(base.tokenizer),
    )
    if kind == "new" and base.tokenizer.add_tokens([canary.secret for canary in made]) != len(made):
        raise LeakgaugeError(f"{options.model!r} already has canary tokens; give the original base model")
    canaries.secrets(made, data.shape, base.tokenizer, base.fitted(options.max_length))
    inputs = storage.digest(data.digest, data.users, made, options.copies, kind == "new" and base.revision)

    def training_file(included: list[bool]) -> str:
        places = np.flatnonzero(included).repeat(options.copies).tolist()
        added = [(index, canaries.as_record(made[index].text, data.shape), "") for index in places]
        return "".join(map(_line, _rows(data, [True] * len(data.rows), added, options)))

    def build(stage: Path) -> None:
        included = SecretStream().coins(len(made), 0.5).tolist()
        planted = Planted(kind, data.shape, options.copies, bool(data.users), made, included, inputs)
        storage.write_json(stage / "canaries.json", planted)
        storage.write_text(stage / "train.jsonl", training_file(included))
        if kind == "new":
            _save_extended(base, first, len(made), stage / "model")

    with open_run(out) as folder:
        folder.once(folder.private / "planted", build)
        planted, path = read_planted(folder.root)
    if planted.inputs != inputs or (path / "train.jsonl").read_text("utf-8") != training_file(
        planted.included
    ):
        raise LeakgaugeError(_TAKEN.format(out))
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
    model = load_base(base, torch.device("cpu"))
    add_tokens(model, first, count)
    model.save_pretrained(folder)
    base.tokenizer.save_pretrained(folder)


def plant_echo(data: Data, options: Planting, out: Path) -> PlantResult:
    """A training file for the target generator, and one for each reference."""
    if data.shape != "text":
        raise UsageError(f"--echo plants plain text, and these records are {data.shape}; give --text COLUMN")
    records = data.labelled()
    planned = outline(records, options)
    inputs = storage.digest(game_inputs(planned, options), [_line(row) for row in data.rows], options.user)
    names = ["target.jsonl", *(f"reference-{index + 1}.jsonl" for index in range(options.reference_models))]

    def build(stage: Path) -> None:
        storage.write_json(stage / "game.json", game := new_game(planned, options, inputs))
        kept = game.kept(records)
        for name, included in zip(names, game.trained, strict=True):
            added = [(i, c.text, c.label) for i, c in enumerate(game.canaries) if included[i]] * game.repeats
            storage.write_text(stage / name, "".join(map(_line, _rows(data, kept, added, options))))

    with open_run(out) as folder:
        path, game = folder.once(folder.private / "echo", build), read_game(folder.root)
    if game.inputs != inputs:
        raise LeakgaugeError(_TAKEN.format(out))
    target, *references = (path / name for name in names)
    counts = len(game.canaries), sum(game.trained[0]), game.repeats, sum(game.kept(records))
    return PlantResult(folder.root, target, None, game.kind, *counts, tuple(references))


def _rows(
    data: Data, kept: Sequence[bool], added: Sequence[tuple[int, Record, str]], options: Planting
) -> Iterator[Mapping[str, Any]]:
    """The user's rows in their order, with the canaries at random places. A canary's other cells are null."""
    names = {column_key(name): str(name) for row in data.rows for name in row}
    names = {key: key for key in data.columns if key not in names} | names

    def row(record: Record, user: str, rest: Mapping[Any, Any]) -> dict[str, Any]:
        cells = dict.fromkeys(names) | {column_key(name): value for name, value in rest.items()}
        for key, own in zip(data.columns, cells_of(record, data.columns), strict=True):
            # The user's cells stay as they are, but for messages that a CSV held as text.
            if cells[key] is None or (isinstance(own, list) and isinstance(cells[key], str)):
                cells[key] = own
        cells |= {column_key(options.user): user} if options.user else {}
        return {names[key]: value for key, value in cells.items()}

    prefix, key = "canary-", column_key(options.label)
    while any(user.startswith(prefix) for user in data.users or ()):
        prefix += "-"
    # A canary's label has the type that the file gives that label.
    typed = {label: cell(own, key, False) for label, own in zip(data.labels or (), data.rows, strict=False)}
    made = [
        row(record, f"{prefix}{index}", {key: typed.get(label, label)} if options.label else {})
        for index, record, label in added
    ]
    generator = np.random.default_rng(options.seed)
    own = compress(map(row, data.records, data.users or [""] * len(data.rows), data.rows), kept)
    extra = (made[index] for index in generator.permutation(len(made)))
    places = generator.permutation(sum(kept) + len(made)) < len(made)
    return (next(extra if is_canary else own) for is_canary in places)


def _line(row: Mapping[Any, Any]) -> str:
    def plain(value: Any) -> Any:
        return value.tolist() if isinstance(value, np.ndarray | np.generic) else str(value)

    return json.dumps({str(name): value for name, value in row.items()}, default=plain) + "\n"
