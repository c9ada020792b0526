"""`synthesize`: a run, then text from the model that passed, then an audit of that text."""

from collections import Counter
from collections.abc import Mapping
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
from leakgauge.errors import LeakgaugeError
from leakgauge.methods import checks, design, generation, queries, tuning
from leakgauge.methods.scoring import Tuned
from leakgauge.models.classify import tuned_classifier
from leakgauge.models.embed import load_encoder
from leakgauge.options import Synthesis
from leakgauge.privacy.census import BINS
from leakgauge.release.contents import Text
from leakgauge.release.evidence import Synthetic
from leakgauge.reporting import verdicts
from leakgauge.reporting.run_results import Quoted, SynthesisResult
from leakgauge.training.recipe import Recipe, Trained
from leakgauge.workflow.audits import echo
from leakgauge.workflow.audits.text import audit_members
from leakgauge.workflow.audits.text_tools import Tools, open_tools
from leakgauge.workflow.decide import decide
from leakgauge.workflow.examine import both_passes, examine, trial_of
from leakgauge.workflow.prepare import Job, census, open_job
from leakgauge.workflow.publish import publish
from leakgauge.workflow.reports import write_reports

_SHOWN = 8
Reported = tuple[SynthesisResult, Quoted]


def run_text(data: Data, options: Synthesis, out: Path) -> SynthesisResult:
    with open_job(data, options, out) as job:
        tools = open_tools(job.session.folder, options, by_default=True)
        if options.classifier:  # so that a wrong name is refused before the charge
            load_encoder(options.classifier, job.setup.device)
        layout, control = (
            layout_of(data, options.label, options.labels),
            checks.positive_control(tools.folder, job.setup),
        )
        result, quoted = (_ordinary if options.no_privacy else _private)(job, options, layout, control, tools)
        write_reports(result, quoted)
    return result


def _private(job: Job, options: Synthesis, layout: Layout, control: checks.Control, tools: Tools) -> Reported:
    session, query = job.session, queries.labels(options)
    with session.ledger.lock():
        total = options.count or round(census(session, options).value.records(BINS[-1]))
        counts = session.spend(query).value if query else {"": 1.0}
    if query and not counts:
        raise LeakgaugeError(
            f"no label is common enough to be selected privately, which takes about "
            f"{query.charge.plan.threshold:,.0f} {options.unit}s each; if the labels are no secret, list "
            "them with --labels"
        )
    wanted, decision = generation.shares(counts, total), decide(job, options, control)
    examined = decision.release.examined
    text = decision.release.models[examined].then(partial(_written, job, options, layout, wanted))
    decision = replace(decision, release=replace(decision.release, text=text))
    run, exposed = examine(job, options, decision, publish(session.folder, decision.release))
    recipe = decision.design.recipes[examined]
    result, quoted = _audited(job, options, text.value, run.release, recipe, wanted, tools)
    summary = (*run.summary, *verdicts.text_lines(result))
    result = replace(
        result, verdict=run.verdict, summary=summary, guarantee=run.guarantee, trials=run.trials, run=run
    )
    return result, replace(quoted, by_model=exposed)


def _ordinary(
    job: Job, options: Synthesis, layout: Layout, control: checks.Control, tools: Tools
) -> Reported:
    session, folder, exact = job.session, job.session.folder, job.session.public_census().value
    session.hold_out(*design.split_rates(options, exact.units), exact.median)
    records = session.confidential()
    counts, sample = Counter(records.data.labels or [""]), records.sample
    declared = {label: float(counts[label]) for label in options.labels or sorted(counts)}
    wanted = generation.shares(declared, options.count or records.summary.usable)
    recipe = design.ordinary_recipe(options, sum(map(len, records.training)))
    trained = tuning.tuned(folder, job.setup, records.training, recipe, "no privacy")
    trial, _ = trial_of("no privacy", sample, control, *both_passes(job, trained, sample))
    result, quoted = _audited(
        job, options, _written(job, options, layout, wanted, trained), None, None, wanted, tools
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
    trials = (replace(trial, training=tuning.read_log(trained.folder.parent)),)
    return replace(result, verdict=worst.verdict, summary=summary, trials=trials), quoted


def _written(job: Job, options: Synthesis, layout: Layout, wanted: dict[str, int], trained: Trained) -> Text:
    corpus = generation.corpus(
        job.session.folder, job.setup, options, Tuned.of(trained), wanted, layout.shape
    )
    file, labels = f"synthetic{layout.format.suffix}", wanted if options.label else {}
    described = Synthetic(
        file, len(corpus), labels, options.temperature, options.top_p, tuple(corpus[:_SHOWN])
    )
    return Text(corpus, layout, described)


def _audited(
    job: Job,
    options: Synthesis,
    text: Text,
    release: Path | None,
    recipe: Recipe | None,
    wanted: Mapping[str, int],
    tools: Tools,
) -> Reported:
    folder, records, corpus = tools.folder, job.session.confidential(), text.records
    key = {"text": storage.digest(corpus, text.layout, list(text.layout.names))}
    file = (
        release or folder.stage("synthetic", key, partial(write_synthetic, corpus, text.layout))
    ) / text.described.file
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
    useful = utility(corpus, trained, held_out, tuned or linear_classifier, tools.embed)
    played = (
        echo.play(job.setup, options, records.training, trained, recipe, wanted, tools)
        if options.echo
        else None
    )
    report = folder.private / "report.html"
    return SynthesisResult(
        "inconclusive", (), None, report, release, (), file, len(corpus), audit, played, useful, None
    ), Quoted(exposed, text.described.samples)
