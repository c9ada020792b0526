"""Reading: all that can be refused before PyTorch is imported."""

import gc
import os
import shlex
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from leakgauge.data.columns import is_usual_name
from leakgauge.data.containers import inner_name
from leakgauge.data.general import general_text
from leakgauge.data.read import Hints
from leakgauge.data.read import Source as Source
from leakgauge.data.shapes import Data, load_records
from leakgauge.data.table import column_key
from leakgauge.data.write import MAX_SHEET_ROWS
from leakgauge.errors import LeakgaugeError, UsageError
from leakgauge.options import Gated, Reading, Run, Spending, Synthesis
from leakgauge.progress import log
from leakgauge.workflow.audits.game import Outline, outline


@contextmanager
def without_collection() -> Iterator[None]:
    """Searching a large file's records for cycles, again and again, takes a quarter of the time."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()


@without_collection()
def load(data: Source, options: Reading, label: str | None = None) -> Data:
    hints = Hints(options.encoding, options.sheet, not options.no_header)
    return load_records(data, options.text_columns, hints, options.user, label)


def to_spend_on(source: Source, options: Spending, label: str | None = None) -> Data:
    data = load(source, options, label)
    if isinstance(options, Synthesis) and options.columns:
        data = data.releasing(options.columns, [column_key(name) for name in (options.user, label) if name])
    if options.classifies and len(set(getattr(options, "labels", ()) or data.labels or ()) - {""}) < 2:
        raise UsageError(f"a classifier needs at least two labels, and {label!r} or --labels has fewer")
    for name in (
        sorted(set(options.labels) - set(data.labels)) if isinstance(options, Run) and data.labels else ()
    ):
        log.warning("No record has the label %r. Labels match exactly, in letter case too.", name)
    if data.person_column and not (options.record_level or options.no_privacy):
        name = data.person_column[:40]
        raise UsageError(
            f"the column {name!r} looks like a person's id, and some ids have several records. Give "
            f"--user {shlex.quote(name)} to protect whole people, or --record-level for single records only"
        )
    return data


def load_synthetic(data: Source, options: Reading) -> Data:
    """Another program wrote it, so it may lack the real files' columns and encoding."""
    if not isinstance(data, str | os.PathLike):
        data = list(data) if isinstance(data, Iterator) else data  # it may be read twice
    try:
        return load_records(data, options.text_columns, Hints(header=not options.no_header))
    except LeakgaugeError:
        with suppress(LeakgaugeError):
            return load_records(data)
        return load(data, options.model_copy(update={"user": None}))


def load_general(options: Gated) -> Data:
    """It comes from elsewhere than the data, so it may be Unicode although the data is not."""
    source = options.general_text or general_text()
    with suppress(LeakgaugeError):
        return load_records(source)
    return load_records(source, hints=Hints(options.encoding))


def load_like(source: Path, options: Spending) -> Data:
    """Another file in the data's shape. It need not say whose its records are."""
    label = options.label if isinstance(options, Run) and options.classifies else None
    return load(source, options.model_copy(update={"user": None}), label)


def load_evaluation(options: Spending) -> Data | None:
    data = load_like(options.eval, options) if options.eval else None
    if data and len(data.records) < 2:
        raise LeakgaugeError("--eval needs at least two records")
    return data


def check_synthesis(data: Data, options: Synthesis) -> Outline | None:
    if data.format.header and not options.text_columns and not is_usual_name(name := data.columns[0]):
        raise UsageError(
            f"the column's name {name[:40]!r} would be released with the text, so it must not be a record; "
            f"give --text {shlex.quote(name[:40])} to confirm it, or --no-header"
        )
    if data.format.suffix == ".xlsx" and (options.count or 0) > MAX_SHEET_ROWS:
        raise UsageError(f"a worksheet holds {MAX_SHEET_ROWS:,} records at most; lower --count")
    return outline(data.labelled(), options) if options.echo else None


def out_folder(data: Source, options: Reading, kind: str = "") -> Path:
    name = inner_name(Path(os.path.abspath(data))).stem if isinstance(data, str | Path) else "run"  # noqa: PTH100
    return options.out or Path(f"leakgauge-{name}{kind}")
