"""`synthesize`: gated synthetic text, and then a confidential audit of it."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from itertools import compress
from pathlib import Path

from leakgauge import storage
from leakgauge.auditing.gates import Verdict
from leakgauge.auditing.text import members
from leakgauge.auditing.text.utility import linear_classifier, utility
from leakgauge.data.shapes import Data
from leakgauge.data.synthetic import Layout, layout_of, write_synthetic
from leakgauge.methods import checks, design, generation, tuning
from leakgauge.methods.scoring import Tuned
from leakgauge.methods.synthesis.columns import blanked
from leakgauge.models.embed import load_encoder
from leakgauge.models.utility_classifier import tuned_classifier
from leakgauge.options import Synthesis
from leakgauge.progress import log
from leakgauge.release.contents import Text
from leakgauge.reporting import verdicts
from leakgauge.reporting.run_results import Quoted, SynthesisResult
from leakgauge.workflow import echo
from leakgauge.workflow.audits import quality
from leakgauge.workflow.audits.text import audit_members
from leakgauge.workflow.audits.text_tools import Tools, open_tools
from leakgauge.workflow.compose import Composed, compose, described
from leakgauge.workflow.examine import both_passes, examine, trial_of
from leakgauge.workflow.prepare import Job, open_job, scheduled
from leakgauge.workflow.publish import publish
from leakgauge.workflow.reports import write_reports

Reported = tuple[SynthesisResult, Quoted]
_FEW_BLANKED = 0.05


def run_text(data: Data, options: Synthesis, out: Path) -> SynthesisResult:
    with open_job(data, options, out) as job:
        tools = open_tools(job.session.folder, options, by_default=True)
        for note in tools.notes:
            log.info(note)
        if options.classifier:  # so that a wrong name is refused before the charge
            load_encoder(options.classifier, job.setup.device)
        layout = layout_of(data, options.label, options.labels)
        result, quoted = (_ordinary if options.no_privacy else _private)(job, options, layout, tools)
        write_reports(result, quoted)
    return result


def _private(job: Job, options: Synthesis, layout: Layout, tools: Tools) -> Reported:
    composed = compose(job, options, layout, tools)
    run, exposed = examine(
        job, options, composed.decision, publish(job.session.folder, composed.decision.release)
    )
    result, quoted = _audited(
        job, options, composed.text, run.release, partial(echo.steered, job, options, composed), tools
    )
    summary = (*run.summary, *verdicts.text_lines(result), *_blanked_columns(job, options, composed))
    result = replace(
        result, verdict=run.verdict, summary=summary, guarantee=run.guarantee, trials=run.trials, run=run
    )
    return result, replace(quoted, by_model=exposed)


def _blanked_columns(job: Job, options: Synthesis, composed: Composed) -> Iterator[str]:
    cells = zip(*job.session.confidential().data.values or (), strict=True)
    for name, column, own in zip(
        options.columns, composed.generator.statistics.domain.columns, cells, strict=True
    ):
        if (share := blanked(column, own)) > _FEW_BLANKED:
            yield (
                f"In the column {name!r}, {share:.0%} of the filled cells became blanks: their values are "
                "too rare to release, or are not numbers or dates like the rest. Merge or respell them."
            )


def _ordinary(job: Job, options: Synthesis, layout: Layout, tools: Tools) -> Reported:
    session, folder, exact = job.session, job.session.folder, job.session.public_census().value
    control = checks.positive_control(folder, job.setup)
    session.hold_out(*design.split_rates(options, exact.units), exact.median)
    records = session.confidential()
    options = scheduled(job, options, records.exact_census)
    counts, sample = Counter(records.data.labels or [""]), records.sample
    declared = {label: float(counts[label]) for label in options.labels or sorted(counts)}
    wanted = generation.shares(declared, options.count or records.summary.usable)
    recipe = design.ordinary_recipe(options, sum(map(len, records.training)))
    trained = tuning.tuned(folder, job.setup, records.training, recipe, "no privacy")
    trial, _ = trial_of("no privacy", sample, control, *both_passes(job, trained, sample))
    corpus = generation.corpus(folder, job.setup, options, Tuned.of(trained), wanted, layout.shape)
    again = partial(echo.ordinary, job, options, wanted)
    result, quoted = _audited(job, options, described(corpus, layout, options), None, again, tools)
    if folder.release.exists():
        folder.withdraw()
    order: list[Verdict] = ["fail", "inconclusive", "pass"]
    worst = min(filter(None, [result.audit, result.echo]), key=lambda audit: order.index(audit.verdict))
    summary = (
        worst.summary[0],
        *verdicts.text_lines(result),
        "No guarantee covers this text, and nothing is released.",
    )
    trials = (replace(trial, training=tuning.read_log(trained.folder.parent)),)
    return replace(result, verdict=worst.verdict, summary=summary, trials=trials), quoted


def _audited(
    job: Job, options: Synthesis, text: Text, release: Path | None, method: echo.Method, tools: Tools
) -> Reported:
    folder, records, corpus = tools.folder, job.session.confidential(), text.records
    key = {"text": storage.digest(corpus, text.layout, list(text.layout.names), text.cells)}
    write = partial(write_synthetic, corpus, text.layout, others=text.cells)
    file = (release or folder.stage("synthetic", key, write)) / text.described.file
    real, member = records.data.labelled(), records.sample.member
    shown = [[real[row].text for row in records.rows[unit][: records.audit_cap]] for unit in records.audited]
    overlap = members.overlap_of(shown, member, [record.text for record in corpus])
    audit, exposed = audit_members(
        file.name, overlap, [records.identifiers[i] for i in records.audited], tools
    )
    trained, held_out = (
        [real[row] for unit in side for row in records.rows[unit]]
        for side in (records.trained, compress(records.audited, ~member))
    )
    tuned = options.classifier and partial(tuned_classifier, options.classifier, job.setup.device)
    embed, encoder = quality.outside_encoder(tools, options)
    useful = utility(
        corpus, trained, held_out, tuned or linear_classifier, embed, quality.outside_loss(options)
    )
    played = echo.play(job, options, method, tools) if options.echo else None
    report = folder.private / "report.html"
    return SynthesisResult(
        "inconclusive",
        (),
        None,
        report,
        release,
        (),
        file,
        len(corpus),
        audit,
        played,
        replace(useful, encoder=encoder),
        None,
    ), Quoted(exposed, text.described.samples)
