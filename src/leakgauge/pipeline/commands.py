"""The commands that take data. PyTorch is imported only once the options and the data are accepted."""

import gc
import os
import shlex
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from leakgauge import store
from leakgauge.data.columns import is_usual_name
from leakgauge.data.general import general_text
from leakgauge.data.read import Hints, Source
from leakgauge.data.shapes import Data, load_records
from leakgauge.data.table import column_key
from leakgauge.data.write import MAX_SHEET_ROWS
from leakgauge.errors import LeakgaugeError, UsageError
from leakgauge.ledger import Ledger
from leakgauge.lm.encode import Example, encode
from leakgauge.pipeline import design
from leakgauge.pipeline.game import Outline, outline
from leakgauge.pipeline.policy import fix_policy
from leakgauge.pipeline.report import versions, write_plan, write_reports
from leakgauge.privacy.census import LEAST_UNITS, exact_census
from leakgauge.progress import log
from leakgauge.reporting import dossier
from leakgauge.reporting.evidence import Product
from leakgauge.reporting.paper import compare_with_paper
from leakgauge.reporting.results import (
    AuditResult,
    PlanResult,
    PlantResult,
    RunResult,
    SynthesisResult,
    TrainResult,
)
from leakgauge.settings import Settings, resolve

if TYPE_CHECKING:
    from leakgauge.pipeline.prepare import Job


def run(data: Source, **options: Any) -> RunResult:
    """Train, attack, gauge and adjust; then report, and release the model that passes."""
    return _run(data, resolve("run", options))


def demo(**options: Any) -> RunResult:
    """The LLM-CEG experiment on generated clinical records."""
    from leakgauge.data.clinical import clinical_records

    settings = resolve("demo", options)
    return _run(clinical_records(settings.records, settings.seed), settings, with_paper=True)


def synthesize(data: Source, **options: Any) -> SynthesisResult:
    """Run, then write synthetic records from the model that passes, and audit that text."""
    settings = resolve("synthesize", options)
    records, out = _load(data, settings), _out_folder(data, settings, "-synthetic")
    _check_synthesis(records, settings)
    job, general = _prepare_run(_prepare(records, settings, None if settings.no_privacy else out, text=True))
    from leakgauge.pipeline import synthesis

    with store.open_run(out) as folder:
        job.announce()
        result, quoted = synthesis.synthesize(folder, job, records, general)
        write_reports(result, quoted)
    return result


def plan(data: Source, **options: Any) -> PlanResult:
    """What `run` would do or, given one of its options, `synthesize`. It uses the exact counts and spends
    nothing. With `out`, it stores the policy there and writes a page for an impact assessment.
    """
    settings = resolve("plan", options)
    records = _load(data, settings)
    game = _check_synthesis(records, settings) if settings.synthesizes else None
    job = _prepare(records, settings, None, settings.synthesizes)
    from leakgauge.pipeline.estimate import estimate

    result = estimate(job, design.design_run(settings, exact_census(job.sizes)), game)
    product: Product = "synthetic text" if settings.synthesizes else "model"
    result = replace(result, policy_digest=store.digest(dossier.policy_of(settings, product, gated=True)))
    if not settings.out:
        return result
    with store.open_run(settings.out) as folder:
        made = dossier.implementation(job.base.name, job.base.revision, [], versions())
        evidence = dossier.assemble(
            "planned", (), result.guarantee, fix_policy(folder, settings, product, "plan"), made
        )
        return write_plan(folder, result, evidence)


def train(data: Source, **options: Any) -> TrainResult:
    """One model on all the records, with no audit."""
    settings = resolve("train", options)
    out = _out_folder(data, settings)
    job = _prepare(_load(data, settings), settings, None if settings.no_privacy else out)
    from leakgauge.pipeline.single import train_one

    with store.open_run(out) as folder:
        job.announce()
        return train_one(folder, job)


def audit(
    model: str | os.PathLike[str],
    members: Source | None = None,
    non_members: Source | None = None,
    **options: Any,
) -> AuditResult:
    """Attack a model that was trained anywhere. Give its members and non-members, or `canaries`."""
    settings, name = resolve("audit", options), os.fspath(model)
    out = settings.out or Path("leakgauge-audit")
    if settings.canaries and members is None and non_members is None:
        from leakgauge.pipeline.audit import audit_canaries

        return audit_canaries(name, settings.canaries, settings, out)
    if settings.canaries or members is None or non_members is None:
        raise UsageError("give both --members and --non-members, or else --canaries")
    if any(options.get(claim) is not None for claim in ("epsilon", "noise_multiplier")):
        raise UsageError(
            "only --canaries can test a claim, since the bound needs a fair coin for each record"
        )
    inside, outside = _load(members, settings), _load(non_members, settings)
    from leakgauge.pipeline.audit import audit_members

    return audit_members(name, inside, outside, settings, out)


def audit_text(
    synthetic: Source,
    members: Source | None = None,
    non_members: Source | None = None,
    references: Sequence[Source] = (),
    **options: Any,
) -> AuditResult:
    """Attack synthetic text from any generator. Give its members and non-members; or `canaries`, the folder
    that `plant --echo` wrote, with the reference generators' text in order.
    """
    settings = resolve("audit-text", options)
    sides = [side for side in (members, non_members) if side is not None]
    if len(sides) != (0 if settings.canaries else 2) or (references and sides):
        raise UsageError("give both --members and --non-members, or else --canaries and its --references")
    if isinstance(references, str | os.PathLike):
        raise UsageError("references should be a list, with one entry for each reference generator")
    corpora, real = (
        [_load_synthetic(s, settings) for s in (synthetic, *references)],
        [_load(s, settings) for s in sides],
    )
    name = os.fspath(synthetic) if isinstance(synthetic, str | os.PathLike) else "the given records"
    out = settings.out or Path("leakgauge-audit-text")
    from leakgauge.pipeline import text_audit

    if settings.canaries:
        return text_audit.audit_planted(name, corpora, settings.canaries, settings, out)
    return text_audit.audit_files(name, corpora[0], real[0], real[1], settings, out)


def plant(data: Source, **options: Any) -> PlantResult:
    """Write a copy of the data with canaries in it, to train on anywhere and then `audit` or `audit_text`."""
    settings = resolve("plant", options)
    records = _load(data, settings)
    from leakgauge.pipeline.plant import plant_canaries, plant_echo

    return (plant_echo if settings.echo else plant_canaries)(
        records, settings, settings.out or Path("leakgauge-canaries")
    )


@contextmanager
def _without_collection() -> Iterator[None]:
    """Searching a large file's records for cycles, again and again, takes a quarter of the time."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()


@_without_collection()
def _load(data: Source, settings: Settings) -> Data:
    hints = Hints(settings.encoding, settings.sheet, not settings.no_header)
    return load_records(data, settings.columns, hints, settings.user, settings.label)


def _load_synthetic(data: Source, settings: Settings) -> Data:
    """Another program wrote it, so it may lack the real files' columns and encoding."""
    if not isinstance(data, str | os.PathLike):
        data = list(data) if isinstance(data, Iterator) else data  # it may be read twice
    try:
        return load_records(data, settings.columns, Hints(header=not settings.no_header))
    except LeakgaugeError:
        with suppress(LeakgaugeError):
            return load_records(data)
        return _load(data, settings.model_copy(update={"user": None}))


def _check_synthesis(data: Data, settings: Settings) -> Outline | None:
    if data.format.header and not settings.columns and not is_usual_name(name := data.columns[0]):
        raise UsageError(
            f"the column's name {name[:40]!r} would be released with the text, so it must not be a record; "
            f"give --text {shlex.quote(name[:40])} to confirm it, or --no-header"
        )
    if data.format.suffix == ".xlsx" and (settings.count or 0) > MAX_SHEET_ROWS:
        raise UsageError(f"a worksheet holds {MAX_SHEET_ROWS:,} records at most; lower --count")
    for label in sorted(set(settings.labels) - set(data.labels or ())):
        log.warning("No record has the label %r. Labels match exactly, in letter case too.", label)
    return outline(data.labelled(), settings) if settings.echo else None


def _run(data: Source, settings: Settings, with_paper: bool = False) -> RunResult:
    out = _out_folder(data, settings)
    job, general = _prepare_run(_prepare(_load(data, settings), settings, out))
    from leakgauge.pipeline import loop, release

    with store.open_run(out) as folder:
        job.announce()
        decision = loop.decide(folder, job, general, "model")
        model = decision.models[decision.examined]
        fingerprint = release.settle(folder, decision.evidence, model.digest, model.copy_into)
        result, exposed = loop.examine(folder, job, decision, fingerprint)
        if with_paper:
            result = replace(result, paper=compare_with_paper(result))
        write_reports(result, exposed)
    return result


def _prepare_run(job: "Job") -> tuple["Job", list[Example]]:
    """With the general text on which perplexity is measured."""
    if len(job.units) < LEAST_UNITS:
        raise LeakgaugeError(
            f"a run needs at least {LEAST_UNITS} {job.settings.unit}s, and there are {len(job.units)}"
        )
    passages = load_records(job.settings.general_text or general_text()).records
    general = [
        example for example in encode(passages, job.base.tokenizer, job.max_length) if len(example.ids)
    ]
    if len(general) < 2:
        raise LeakgaugeError("--general-text needs at least two records, one a line")
    return job, general


@_without_collection()
def _prepare(data: Data, settings: Settings, spends_in: Path | None, text: bool = False) -> "Job":
    """For `text`, the model learns to write whole records after their labels' prompts."""
    if data.person_column and not (settings.record_level or settings.no_privacy):
        name = data.person_column[:40]
        raise UsageError(
            f"the column {name!r} looks like a person's id, and some ids have several records. Give "
            f"--user {shlex.quote(name)} to protect whole people, or --record-level for single records only"
        )
    unit = f"user (column {column_key(settings.user)!r})" if settings.user else "record"
    ledger = Ledger(data.digest, settings.dataset, unit, settings.budget)
    if spends_in and not store.is_run_folder(spends_in):  # an earlier run may have paid
        ledger.check(settings.top_epsilon)
    if text:
        data = replace(data, records=[record.prompted(settings.template) for record in data.labelled()])
    from leakgauge.pipeline.prepare import prepare

    return prepare(data, settings, ledger)


def _out_folder(data: Source, settings: Settings, kind: str = "") -> Path:
    name = Path(os.path.abspath(data).removesuffix(".gz")).stem if isinstance(data, str | Path) else "run"  # noqa: PTH100
    return settings.out or Path(f"leakgauge-{name}{kind}")
