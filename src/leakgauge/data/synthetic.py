"""Synthetic records in the shape of the real file."""

import json
import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import zip_longest
from pathlib import Path
from typing import Any

import numpy as np

from leakgauge.data.cells import cell, cells_of
from leakgauge.data.labelled import Labelled, unflatten
from leakgauge.data.records import Shape
from leakgauge.data.shapes import Data
from leakgauge.data.table import Format, column_key
from leakgauge.data.write import write_rows


@dataclass(frozen=True)
class Layout:
    """What counts as public of a file."""

    format: Format
    shape: Shape
    columns: tuple[str, ...]
    label: str | None
    numeric_labels: bool
    names: dict[str, str]  # those columns' keys and spellings, in the file's order
    released: tuple[str, ...] = ()


def layout_of(data: Data, label: str | None, declared: Sequence[str]) -> Layout:
    key = label and column_key(label)
    numeric = (
        key is not None
        and all(_number(each) is not None for each in declared)
        and all(
            isinstance(cell(row, key, False), int | float | np.number | np.bool_ | None) for row in data.rows
        )
    )
    names = {own: name for own, name in data.names.items() if own in (*data.columns, key, *data.released)}
    return Layout(data.format, data.shape, data.columns, key, numeric, names, data.released)


def write_synthetic(
    corpus: Sequence[Labelled], layout: Layout, folder: Path, others: Sequence[Sequence[Any]] = ()
) -> Path:
    """`others` holds each record's cells in the released columns."""
    rows = []
    for each, own in zip_longest(corpus, others):
        record = unflatten(each.text, layout.shape)
        assert record is not None  # blank samples were drawn again
        cells = dict(zip(layout.columns, cells_of(record, layout.columns), strict=True))
        cells |= dict(zip(layout.released, own or (), strict=True))
        if layout.label:
            cells[layout.label] = _number(each.label) if layout.numeric_labels else each.label
        rows.append({name: cells[key] for key, name in layout.names.items()})
    return write_rows(folder / "synthetic", rows, layout.format)


def _number(label: str) -> Any:
    try:
        value = json.loads(label.lower())
    except ValueError:
        return None
    return value if isinstance(value, int | float) and math.isfinite(value) else None
