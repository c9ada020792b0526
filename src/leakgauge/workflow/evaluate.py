"""`--eval`: the model on a file of the user's own. The figures are exact, so they decide nothing."""

import numpy as np

from leakgauge.auditing import statistics
from leakgauge.data.labelled import flatten
from leakgauge.methods.classifier.scoring import logits_of
from leakgauge.methods.scoring import Tuned, passes_of
from leakgauge.models.encode import encode
from leakgauge.models.tasks import CLASSIFY, encode_labelled
from leakgauge.reporting.run_results import Evaluated
from leakgauge.training.recipe import Trained
from leakgauge.workflow.prepare import Job


def evaluate(job: Job, trained: Trained) -> Evaluated | None:
    if not (data := job.evaluation):
        return None
    folder, setup, base = job.session.folder, job.setup, job.setup.base
    if base.task is CLASSIFY:
        examples = encode_labelled(
            list(map(flatten, data.records)), [0] * len(data.records), base.tokenizer, setup.max_length
        )
        guesses = (logits_of(folder, setup, each, examples).argmax(1) for each in (None, Tuned.of(trained)))
        right = (
            int((np.array(base.labels, object)[each] == np.array(data.labels, object)).sum())
            for each in guesses
        )
        return Evaluated(
            len(examples), "accuracy", *(statistics.share(each, len(examples)) for each in right)
        )
    examples = [
        each
        for each in encode(data.records, base.tokenizer, setup.max_length, setup.options.max_chunks)
        if len(each.ids)
    ]
    if len(examples) < 2:
        return None
    passes = passes_of(folder, setup, Tuned.of(trained), examples, "--eval")
    return Evaluated(
        len(examples),
        "perplexity",
        *(statistics.perplexity(each.loss, each.counts) for each in (passes.base, passes.target)),
    )
