"""`plan --tune-on`: settings from public text, in a file for --config."""

import math
from dataclasses import replace
from pathlib import Path

import yaml

from leakgauge import storage
from leakgauge.data.shapes import Data
from leakgauge.errors import LeakgaugeError, UsageError
from leakgauge.methods.classifier.queries import design_classifier
from leakgauge.methods.design import design_run
from leakgauge.methods.search import search
from leakgauge.methods.setup import open_setup
from leakgauge.options import Run
from leakgauge.privacy.census import Census
from leakgauge.reporting.plan_result import Search
from leakgauge.session.records import encode_units
from leakgauge.workflow.read import load_like

_LEAST_RECORDS = 100
_KEPT = ("model", "task", "tune", "lora_r", "target_modules", "quantize", "steps", "epochs", "batch_size")


def search_settings(data: Data, options: Run, public_file: Path) -> Search:
    if options.time:
        raise UsageError(
            "--tune-on does not go with --time, which follows the private records; give --epochs"
        )
    public = load_like(public_file, options)
    if len(set(public.record_digests) & set(data.record_digests)) > 0.05 * len(set(public.record_digests)):
        raise LeakgaugeError(
            f"{public_file} holds many of the private records, and settings that are chosen on those "
            "would leak "
            "them; give other text, which is no secret"
        )
    # All that the search knows of the private data.
    size, setup = (
        2 ** round(math.log2(max(len(set(data.people or data.row_digests)), 16))),
        open_setup(options),
    )
    records = encode_units(
        public, setup.base, setup.max_length, options.model_copy(update={"identifiers": ()})
    )
    if len(records.units) < _LEAST_RECORDS:
        raise LeakgaugeError(f"--tune-on needs at least {_LEAST_RECORDS} distinct records")
    if options.classifies:
        labels = tuple(sorted(set(public.labels or ()) - {""}))
        records, setup = records.numbered(labels), replace(setup, base=replace(setup.base, labels=labels))
    design = (design_classifier if options.classifies else design_run)(options, Census(size))
    tried = search(setup, design, [unit[0] for unit in records.units], size)
    best = min(tried, key=lambda each: math.inf if each.loss is None else each.loss)
    stated = options.model_dump(mode="json", include=set(options.given(*_KEPT)))
    settings = stated | {"learning_rate": best.learning_rate, "clip_norm": best.clip_norm}
    config = next(
        path
        for n in range(1, 10**6)
        if not (path := Path(f"leakgauge-settings{f'-{n}' * (n > 1)}.yaml")).exists()
    )
    storage.write_text(
        config, yaml.safe_dump({name.replace("_", "-"): value for name, value in settings.items()})
    )
    return Search(config, size, tuple(tried), best)
