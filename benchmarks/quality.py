"""Test loss on E2E at epsilon 8 and equal wall-clock time: our defaults, and tuned Opacus at three rates.

    python benchmarks/quality.py DATA_FOLDER

Opacus gets our adapters, steps, clip norm and schedule, and the batch size that it can afford in the time
of our whole command. Its epsilon is all for training, while ours also pays for the count of records.
"""

import argparse
import os
import tempfile
import time
from pathlib import Path

import leakgauge  # isort: skip  # first, so that Opacus gets huge pages too
import numpy as np
import trainers
from opacus.accountants.utils import get_noise_multiplier

from leakgauge.data.shapes import load_records
from leakgauge.models.adapters import load_tuned
from leakgauge.models.base import open_base
from leakgauge.models.encode import encode
from leakgauge.models.load import has_bf16
from leakgauge.models.score import score

EPSILON, DELTA = 8, 1e-7


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data")
    parser.add_argument("--model", default="distilbert/distilgpt2")
    parser.add_argument("--records", type=int, default=400)
    args, generator, bf16 = parser.parse_args(), np.random.default_rng(0), has_bf16(trainers.device())
    base, (train, test) = (
        open_base(args.model),
        (load_records(Path(args.data, f"e2e_{n}.jsonl")) for n in ("train", "test")),
    )
    examples = encode(train.records[: args.records], base.tokenizer, 512)
    unseen = encode(
        [test.records[i] for i in generator.permutation(len(test.records))[:120]], base.tokenizer, 512
    )
    with tempfile.TemporaryDirectory() as folder:
        os.environ["XDG_STATE_HOME"], started = folder, time.time()
        result = leakgauge.train(train.rows[: args.records], model=args.model, out=Path(folder, "run"))
        seconds, recipe = time.time() - started, result.training.recipe
        ours = score(load_tuned(base, result.model, trainers.device()), unseen).loss
    plan = recipe.plan
    print(f"leakgauge: {plan.steps} steps of {plan.divisor:.0f}, {seconds:.0f} s, loss {ours.mean():.3f}")

    pilot = trainers.opacus_hooks(args.model, 8, bf16)
    pilot(examples[:8])
    started = time.time()
    pilot(examples[:96])
    batch = min(round(seconds / (time.time() - started) * 96 / plan.steps), len(examples))
    rate = batch / len(examples)
    noise = get_noise_multiplier(
        target_epsilon=EPSILON, target_delta=DELTA, sample_rate=rate, steps=plan.steps, accountant="prv"
    )
    for learning_rate in (recipe.learning_rate * factor for factor in (1, 2, 4)):
        step = trainers.opacus_hooks(args.model, 8, bf16, noise=noise, clip=plan.clip_norm, batch_size=batch)
        started = time.time()
        for done in range(plan.steps):
            step.optimizer.param_groups[0]["lr"] = learning_rate * (1 - done / plan.steps)
            step([example for example in examples if generator.random() < rate])
        seconds = time.time() - started
        gap = score(step.model.to_standard_module().merge_and_unload().eval(), unseen).loss - ours
        print(
            f"Opacus at {learning_rate:.2g}: batch {batch}, {seconds:.0f} s, loss {(ours + gap).mean():.3f}, "
            f"{gap.mean():+.3f} ± {1.96 * gap.std() / len(gap) ** 0.5:.3f} against ours"
        )


if __name__ == "__main__":
    main()
