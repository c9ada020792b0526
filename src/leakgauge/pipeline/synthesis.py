"""`synthesize`: a run, then text from the model that passed, then an audit of that text."""

import json
import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from leakgauge.auditing.gates import Verdict
from leakgauge.auditing.text import members
from leakgauge.auditing.text.utility import linear_classifier, utility
from leakgauge.data.cells import cell, cells_of
from leakgauge.data.labelled import Labelled, unflatten
from leakgauge.data.shapes import Data
from leakgauge.data.table import column_key
from leakgauge.data.write import write_rows
from leakgauge.lm.classify import tuned_classifier
from leakgauge.lm.encode import Example
from leakgauge.pipeline import design, echo, generation, loop, release, spending, stages, text_audit
from leakgauge.pipeline.bench import Bench, open_bench
from leakgauge.pipeline.prepare import Job
from leakgauge.pipeline.text_tools import Tools, open_tools
from leakgauge.privacy.census import BINS, exact_census
from leakgauge.reporting import verdicts
from leakgauge.reporting.evidence import Synthetic
from leakgauge.reporting.results import Quoted, SynthesisResult
from leakgauge.settings import Settings
from leakgauge.store import RunFolder
from leakgauge.training.recipe import Recipe

_SHOWN = 8
Found = tuple[SynthesisResult, Quoted]


def synthesize(folder: RunFolder, job: Job, data: Data, general: list[Example]) -> Found:
    tools = open_tools(folder, job.settings, by_default=True)
    return (_ordinary if job.settings.no_privacy else _private)(job, data, general, tools)


def _private(job: Job, data: Data, general: list[Example], tools: Tools) -> Found:
    folder, settings = tools.folder, job.settings
    with job.ledger.lock():
        total = settings.count or round(spending.census(folder, job).records(BINS[-1]))
        counts = spending.labels(folder, job, _unit_labels(job, data)) if settings.label else {"": 1.0}
    wanted = generation.shares(counts, total)
    decision = loop.decide(folder, job, general, "synthetic text")
    model = decision.models[decision.examined]
    corpus = generation.corpus(folder, job, model.tuned, wanted, data.shape)
    write = partial(_write, corpus, data, settings)
    described = Synthetic(
        f"synthetic{data.format.suffix}",
        total,
        wanted if settings.label else {},
        settings.temperature,
        settings.top_p,
        tuple(corpus[:_SHOWN]),
    )
    evidence = decision.evidence
    evidence = replace(evidence, dissemination=replace(evidence.dissemination, synthetic=described))
    fingerprint = release.settle(folder, evidence, model.digest, write)
    # From here on the private records are read without noise, so nothing may touch the release.
    run, exposed = loop.examine(folder, job, replace(decision, evidence=evidence), fingerprint)
    file = run.release / described.file if run.release else _kept(folder, corpus, data, settings)
    recipe = decision.design.recipes[decision.examined]
    result, quoted = _audited(job, data, decision.bench, corpus, recipe, wanted, tools, file)
    summary = (*run.summary, *verdicts.text_lines(result))
    return replace(
        result,
        verdict=run.verdict,
        summary=summary,
        guarantee=run.guarantee,
        release=run.release,
        trials=run.trials,
        run=run,
    ), replace(quoted, by_model=exposed)


def _ordinary(job: Job, data: Data, general: list[Example], tools: Tools) -> Found:
    folder, settings, census = tools.folder, job.settings, exact_census(job.sizes)
    counts = Counter(data.labels or [""])
    declared = {label: float(counts[label]) for label in settings.labels or sorted(counts)}
    wanted = generation.shares(declared, settings.count or job.summary.usable)
    bench = open_bench(folder, job, *design.split_rates(settings, census.units), census.median, general)
    recipe = design.ordinary_recipe(settings, sum(map(len, bench.training)))
    model = stages.train(folder, job, bench.training, recipe, "no privacy")
    trial = bench.trial("no privacy", stages.scores(folder, job, model.tuned, bench.corpora, "no privacy"))[0]
    corpus = generation.corpus(folder, job, model.tuned, wanted, data.shape)
    result, quoted = _audited(
        job, data, bench, corpus, None, wanted, tools, _kept(folder, corpus, data, settings)
    )
    if folder.release.exists():
        folder.withdraw()
    order: list[Verdict] = ["fail", "inconclusive", "pass"]
    worst = min(filter(None, [result.audit, result.echo]), key=lambda audit: order.index(audit.verdict))
    summary = (
        worst.summary[0],
        *verdicts.text_lines(result),
        "No guarantee covers this text, and nothing is released.",
    )
    return replace(
        result, verdict=worst.verdict, summary=summary, trials=(replace(trial, training=model.log),)
    ), quoted


def _unit_labels(job: Job, data: Data) -> list[str]:
    """One vote for each unit. A user's records are in a random order that no other user affects."""
    return [data.labels[rows[0]] for rows in job.rows] if data.labels else []


def _audited(
    job: Job,
    data: Data,
    bench: Bench,
    corpus: Sequence[Labelled],
    recipe: Recipe | None,
    wanted: Mapping[str, int],
    tools: Tools,
    file: Path,
) -> Found:
    settings, records, split = job.settings, data.labelled(), bench.split
    shown = [[records[row].text for row in job.rows[unit][: bench.cap]] for unit in bench.audited]
    found = members.overlap(shown, bench.sample.member, [record.text for record in corpus])
    audit, exposed = text_audit.audit_members(
        file.name, found, [job.identifiers[i] for i in bench.audited], tools
    )
    trained, held_out = (
        [records[row] for unit in np.flatnonzero(side) for row in job.rows[unit]]
        for side in (~split.held_out, split.held_out)
    )
    classify = (
        partial(tuned_classifier, settings.classifier, job.device)
        if settings.classifier
        else linear_classifier
    )
    useful = utility(corpus, trained, held_out, classify, tools.embed)
    played = echo.play(job, bench.training, trained, recipe, wanted, tools) if settings.echo else None
    report = tools.folder.private / "report.html"
    return SynthesisResult(
        "inconclusive", (), None, report, None, (), file, len(corpus), audit, played, useful, None
    ), Quoted(exposed, tuple(corpus[:_SHOWN]))


def _kept(folder: RunFolder, corpus: Sequence[Labelled], data: Data, settings: Settings) -> Path:
    """Text that is not released."""
    inputs = (
        corpus,
        data.format,
        list(data.names.items()),
        data.columns,
        settings.label,
        _numeric(data, settings),
    )
    return next(folder.stage("synthetic", inputs, partial(_write, corpus, data, settings)).iterdir())


def _write(corpus: Sequence[Labelled], data: Data, settings: Settings, folder: Path) -> None:
    """Of the data, only its layout is read: the format, the columns and the labels' type."""
    numeric, rows = _numeric(data, settings), []
    for each in corpus:
        record = unflatten(each.text, data.shape)
        assert record is not None  # blank samples were drawn again
        cells = dict(zip(data.columns, cells_of(record, data.columns), strict=True))
        if settings.label:
            cells[column_key(settings.label)] = _number(each.label) if numeric else each.label
        rows.append({name: cells[key] for key, name in data.names.items() if key in cells})
    write_rows(folder / "synthetic", rows, data.format)


def _numeric(data: Data, settings: Settings) -> bool:
    if not settings.label:
        return False
    values = (cell(row, column_key(settings.label), required=False) for row in data.rows)
    declared = all(_number(label) is not None for label in settings.labels)
    return declared and all(isinstance(value, int | float | np.number | np.bool_ | None) for value in values)


def _number(label: str) -> Any:
    try:
        value = json.loads(label.lower())
    except ValueError:
        return None
    return value if isinstance(value, int | float) and math.isfinite(value) else None
