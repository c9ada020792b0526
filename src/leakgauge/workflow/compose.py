"""From the private session to gated synthetic text. Only noised answers and public text come back from it."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain
from pathlib import Path

import numpy as np

from leakgauge import progress
from leakgauge.auditing import gates
from leakgauge.auditing.findings import PositiveControl
from leakgauge.auditing.gates import Readings
from leakgauge.data.general import general_text
from leakgauge.data.labelled import Labelled
from leakgauge.data.synthetic import Layout
from leakgauge.methods import checks
from leakgauge.methods import queries as model_queries
from leakgauge.methods.design import Design
from leakgauge.methods.scoring import Tuned
from leakgauge.methods.synthesis import attacks, judge, queries, statistics, table, writer
from leakgauge.methods.synthesis.design import WORDING, blurs_of, design_text
from leakgauge.methods.synthesis.meaning import lexicon_of
from leakgauge.methods.synthesis.statistics import Reader, Row
from leakgauge.methods.synthesis.voice import Voice
from leakgauge.methods.synthesis.writer import Generator
from leakgauge.models.draw import Decoding
from leakgauge.options import Synthesis
from leakgauge.privacy.census import BINS, Census
from leakgauge.privacy.noised import Declared, Noised
from leakgauge.privacy.plan import Event, Spend
from leakgauge.release.contents import Text
from leakgauge.release.evidence import Accuracies, Synthetic, TextEvaluation
from leakgauge.release.summary import whole_advantage
from leakgauge.session.folder import Key
from leakgauge.session.private import Charge
from leakgauge.training.recipe import Trained
from leakgauge.workflow.audits.text_tools import Tools
from leakgauge.workflow.decide import Decision, begin, descend
from leakgauge.workflow.labels import check_labels_possible, chosen_labels
from leakgauge.workflow.prepare import Job, census, scheduled

_SHOWN = 8


@dataclass(frozen=True)
class Composed:
    decision: Decision
    generator: Generator  # that wrote the text
    text: Text


def compose(job: Job, options: Synthesis, layout: Layout, tools: Tools) -> Composed:
    session, setup, folder = job.session, job.setup, job.session.folder
    voice = Voice(setup.base.tokenizer, options.template, setup.max_length, options.tunes)
    lexicon = lexicon_of(voice.word_starts, len(voice.tokenizer), tools.embed) if tools.embed else None
    reader = Reader(voice.tokens, len(voice.tokenizer), tools.embed, lexicon)
    generator_of = partial(
        Generator, setup, voice, reader, layout.shape, Decoding(options.temperature, options.top_p)
    )
    control = checks.positive_control(folder, setup) if options.tunes else None
    detected = Declared(_weakest([attacks.positive_control(), *([control.result.value] if control else [])]))
    _rehearse(job, options, reader, generator_of)
    with session.ledger.lock():  # no other run takes the room that the census was charged with
        counts = census(session, options).value
        charge = _charge(job, options, counts, tools)
        decision = begin(job, options, charge, control)
    design, count = decision.design, options.count or round(counts.records(BINS[-1]))
    labels = (
        chosen_labels(session, options, charge, design).value if options.label else {"": float(counts.units)}
    )
    found = session.spend(queries.blurred(charge, reader, labels, counts)).value
    for name, column in zip(options.columns, found.levels[0].domain.columns, strict=True):
        if column.size == 1:
            progress.log.warning(
                "No value of %r is common enough to be released, so that column is blank.", name
            )
    advantages = session.spend(queries.advantages(charge, reader, found)).value
    level = _least_blur(advantages, design, options.max_advantage)
    without_data = judge.text_without_data(folder, setup, options.template, list(labels))
    made: list[tuple[Generator, Noised[queries.Judged]]] = []

    def gauge(rung: int, model: Noised[Trained] | None) -> Noised[Readings]:
        tuned, advantage = Tuned.of(model.value) if model else None, advantages[level]
        if model and control:
            own = model_queries.advantage(folder, setup, charge, rung, model.value, control)
            advantage = max(advantage, session.spend(own).value)
        key: Key = {"statistics": (found.digest, level), "model": tuned.digest if tuned else None}
        generator = generator_of(found.levels[level], tuned, key)

        def text() -> list[Labelled]:
            return generator.written(folder, count, options.seed).records

        judged = session.spend(queries.judged(charge, rung, key, text, without_data, labels, reader))
        made.append((generator, judged))
        return judged.then(lambda each: Readings(advantage, each.gain))

    decision = descend(
        job, options, charge, replace(decision, release=replace(decision.release, control=detected)), gauge
    )
    generator, judged = made[decision.release.examined]
    written, random = generator.written(folder, count, options.seed), np.random.default_rng(options.seed)
    columns = generator.statistics.domain.columns
    cells = [
        [column.cell(code, random) for column, code in zip(columns, row, strict=True)]
        for row in written.codes
    ]

    def evaluated(answer: queries.Judged) -> Text:
        blurs = blurs_of(design)
        evaluation = TextEvaluation(
            blurs[level],
            {
                f"{blur:g}": gates.advantage_of(own, design.gauges)
                for blur, own in zip(blurs, advantages, strict=True)
            },
            Accuracies(*answer.accuracies) if answer.accuracies else None,
            answer.records,
        )
        return replace(described(written.records, layout, options), cells=cells, evaluation=evaluation)

    text = judged.then(evaluated)
    return Composed(replace(decision, release=replace(decision.release, text=text)), generator, text.value)


def described(records: list[Labelled], layout: Layout, options: Synthesis) -> Text:
    labels = dict(sorted(Counter(record.label for record in records).items())) if options.label else {}
    file, shown = f"synthetic{layout.format.suffix}", tuple(records[:_SHOWN])
    return Text(
        records, layout, Synthetic(file, len(records), labels, options.temperature, options.top_p, shown)
    )


def _charge(job: Job, options: Synthesis, counts: Census, tools: Tools) -> Charge[Design]:
    design = design_text(scheduled(job, options, counts), counts, tools.embed is not None)
    # The gates judge one generator, so all that shapes it counts. Another seed or number of records is free.
    shaping: Key = {
        "--seed": None,
        "--labels": options.labels,
        "--columns": options.columns,
        "--encoder": tools.encoder,
        "--temperature": options.temperature,
        "--top-p": options.top_p,
        "--max-advantage": options.max_advantage,
        "whether a model is tuned": options.tunes,
    }
    charge = model_queries.models_charge(options, design, shaping)
    check_labels_possible(job.session, options, charge, counts)
    return charge


def _least_blur(readings: list[float], design: Design, limit: float) -> int:
    """The first that meets the limit, or else the last. One that contradicts the proof comes before all."""
    estimates, proved = (
        [gates.advantage_of(each, design.gauges) for each in readings],
        whole_advantage(design.guarantee),
    )
    faulty = (level for level, each in enumerate(estimates) if each.low > proved)
    passing = (level for level, each in enumerate(estimates) if min(each.high, proved) <= limit)
    return next(chain(faulty, passing), len(readings) - 1)


def _weakest(controls: list[PositiveControl]) -> PositiveControl:
    return min(controls, key=lambda control: (control.detected, control.auc.value))


def _rehearse(job: Job, options: Synthesis, reader: Reader, generator_of: Callable[..., Generator]) -> None:
    """On public text, so that what cannot work fails before the charge."""

    def build(stage: Path) -> None:
        units, spends = (
            [[Row(Labelled(text))] for text in general_text()],
            {name: Spend(name, Event(1, 1, 1)) for name in WORDING},
        )
        (found,) = statistics.read_statistics(units, {"": len(units)}, len(units), reader, spends, [1])
        writer.rehearse(generator_of(found, None, {}))
        statistics.save([found], stage)

    if options.columns:
        table.library()
    setup = job.setup
    with progress.silenced(), checks.before_spending(setup):
        job.session.folder.stage(
            "rehearsal", {**setup.key, "writing": (setup.max_length, setup.device.type)}, build
        )
