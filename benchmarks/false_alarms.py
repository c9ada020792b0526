"""How often a whole audit raises an alarm when nothing leaks.

    python benchmarks/false_alarms.py DATA_FOLDER/persuasion_by_user.jsonl

A model is tuned on some records. Others, which it never saw, are scored once and then split at random many
times. Each split goes through the attacks, the controls and the extraction tests. Repeated records tie.
"""

import argparse
import logging
import tempfile
from dataclasses import replace

import numpy as np
from scipy import stats
from tabulate import tabulate

import leakgauge
from leakgauge.auditing import excess, extraction
from leakgauge.auditing.attacks import attack_scores
from leakgauge.auditing.controls import controls
from leakgauge.auditing.membership import attack_model
from leakgauge.auditing.sample import Sample
from leakgauge.data.shapes import load_records
from leakgauge.models.adapters import load_tuned
from leakgauge.models.base import open_base
from leakgauge.models.encode import encode
from leakgauge.models.load import choose_device, load_model
from leakgauge.models.score import score_pair


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data")
    parser.add_argument("--model", default="EleutherAI/pythia-70m")
    parser.add_argument("--records", type=int, default=400)
    parser.add_argument("--splits", type=int, default=400)
    args, generator = parser.parse_args(), np.random.default_rng(0)
    logging.getLogger("leakgauge").setLevel(logging.WARNING)
    base, device, texts = open_base(args.model), choose_device("auto"), load_records(args.data).records
    texts = [texts[index] for index in generator.permutation(len(texts))]
    with tempfile.TemporaryDirectory() as out:
        options = {"no_privacy": True, "steps": 10, "batch_size": 12, "max_length": 24, "max_chunks": 1}
        tuned = leakgauge.train(texts[-120:], model=args.model, out=out, **options).model
        models = load_tuned(base, tuned, device), load_model(base.name, device)
    units = [[example] for example in encode(texts[: args.records], base.tokenizer, 24)]
    pool = Sample(units, np.arange(len(units)) % 2 == 0, base.tokenizer)
    passes = score_pair(*models, pool.examples, "")
    scores, alarms = attack_scores(passes, pool), []
    outcomes = [
        extraction.probe(model, pool, extraction.secrets_of(pool, [[]] * len(units)), 8, 0, 512)
        | {"": extraction.recited(side, pool)}
        for model, side in zip(models, (passes.target, passes.base), strict=True)
    ]
    for _ in range(args.splits):
        sample = replace(pool, member=generator.permutation(pool.member))
        found = attack_model(scores, passes, sample)[0]
        raised = [
            found.detection.detected,
            controls(sample, passes.base).confounded,
            any(row.leak for row in excess.compare(*outcomes, sample).values()),
        ]
        auc = found.attacks["combined"].auc
        alarms.append([*raised, any(raised), not auc.low <= 0.5 <= auc.high])
    names = ("attacks", "controls", "extraction", "any", "the combined attack's interval misses 0.5")
    rows = [
        (name, count / args.splits, *stats.binomtest(count, args.splits).proportion_ci())
        for name, count in zip(names, np.sum(alarms, axis=0).tolist(), strict=True)
    ]
    print(tabulate(rows, ("alarm", "rate", "low", "high"), "github", floatfmt=".3f"))


if __name__ == "__main__":
    main()
