"""`audit` of a classifier, from its members and non-members with their labels."""

from dataclasses import replace
from pathlib import Path

import numpy as np
from peft import load_peft_weights

from leakgauge.auditing.classifier import attack_classifier
from leakgauge.auditing.controls import controls
from leakgauge.auditing.sample import Sample
from leakgauge.data.shapes import Data
from leakgauge.errors import LeakgaugeError, UsageError
from leakgauge.methods.classifier.scoring import logits_of
from leakgauge.options import ModelAudit, flag
from leakgauge.reporting.audit_result import AuditResult
from leakgauge.session.folder import open_run
from leakgauge.session.records import encode_units
from leakgauge.workflow.audits import conclusion
from leakgauge.workflow.audits.target import Target
from leakgauge.workflow.reports import write_reports


def audit_classifier(
    target: Target, members: Data, others: Data, options: ModelAudit, out: Path
) -> AuditResult:
    for name in ("reference_models", "identifiers", "prompt"):
        if getattr(options, name):
            raise UsageError(f"{flag(name)} is for language models, and this one is a classifier")
    conclusion.check_files(members, others)
    if (
        target.own.config.problem_type in ("regression", "multi_label_classification")
        or target.own.config.num_labels < 2
    ):
        raise LeakgaugeError(
            "this model gives a score or several labels; the attacks need one class a record"
        )
    setup = target.setup(options)
    labels = _labels(target, {*(members.labels or ()), *(others.labels or ())} - {""})
    setup = replace(setup, base=replace(setup.base, labels=tuple(labels)))
    inside, outside = (
        encode_units(d, target.own, setup.max_length, options).numbered(labels) for d in (members, others)
    )
    units = [*inside.units, *outside.units]
    sample = Sample(
        units, np.arange(len(units)) < len(inside.units), target.own.tokenizer, options.unit, True
    )
    conclusion.check_sample(sample, options.unit)
    notes = conclusion.file_notes(inside.summary.notes, outside.summary.notes, members.person_column)
    if unknown := int((sample.labels < 0).sum()):
        notes.append(f"{unknown:,} record(s) have a label that the model cannot give.")
    with open_run(out) as folder:
        logits = logits_of(folder, setup, target.tuned, sample.examples)
        if not np.isfinite(logits).all():
            raise LeakgaugeError("the model's predictions on these records are not finite")
        right = (logits.argmax(1) == sample.labels)[sample.member[sample.owner]].mean()
        if right < 1 / len(labels) - 0.1 or (len(labels) > 4 and right < 1.5 / len(labels)):
            raise LeakgaugeError(
                f"the model labels only {right:.0%} of its own members rightly, so the files' labels "
                "are most "
                "likely not numbered as in training; an audit of the wrong labels would miss a leak"
            )
        membership, exposed = attack_classifier(logits, sample)
        report, own = folder.private / "audit.html", target.own
        result = conclusion.conclude(
            "classifier",
            (own.name, None),
            membership,
            sample.member,
            sample.unit,
            options,
            report,
            notes,
            controls(sample, None),
            model=own.name,
            revision=own.revision,
        )
        write_reports(result, exposed)
    return result


def _labels(target: Target, given: set[str]) -> list[str]:
    """The model's classes in its own order, as the files spell them: by name or by number."""
    names = [str(name) for _, name in sorted(target.own.config.id2label.items())]
    if target.adapter:  # it stores its head, and no names
        heads = [
            w
            for key, w in load_peft_weights(target.own.name, "cpu").items()
            if w.dim() == 2 and "lora_" not in key
        ]
        names = [str(n) for n in range(min(map(len, heads), default=len(names)))]
    for spelled in (names, [str(number) for number in range(len(names))]):
        if given <= set(spelled) or (
            target.statement and given & set(spelled)
        ):  # a release drops rare labels
            return spelled
    raise LeakgaugeError(
        f"the model knows no label {min(given - set(names))[:40]!r}; its labels are "
        f"{', '.join(names[:8])}{', ...' * (len(names) > 8)}. Give them by those names, or by their "
        "numbers from 0"
    )
