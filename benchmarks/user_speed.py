"""ULS beside record-level training in tokens a second, on the same records in the same process.

    python benchmarks/user_speed.py DATA_FOLDER/persuasion_by_user.jsonl

Each step takes whole users' first G records until it has --batch-size of them. Both contenders run that step
(gradients, clipping, noise and the update), in alternating order, after one untimed step.
"""

import argparse
import time
from collections import defaultdict
from itertools import cycle

import numpy as np
from tabulate import tabulate

from leakgauge.data.shapes import load_records
from leakgauge.models.base import open_base
from leakgauge.models.batching import token_budget
from leakgauge.models.encode import encode
from leakgauge.models.load import choose_device, has_bf16, load_model
from leakgauge.privacy.mechanism import Mechanism
from leakgauge.privacy.plan import Plan
from leakgauge.training.gradients.selfcheck import PROBES, self_check
from leakgauge.training.gradients.source import Gradients
from leakgauge.training.optimizer import optimizer_for
from leakgauge.training.weights import make_trainable


def speeds(trainable, check, users, cap, args):
    total = trainable.attach_gradient()
    tokens, seconds, queue = defaultdict(int), defaultdict(float), cycle(users)
    for step in range(args.steps + 1):
        cohort = []
        while sum(map(len, cohort)) < (args.batch_size if step else 1):
            cohort.append(next(queue)[:cap])
        contenders = [(None, 1, [[record] for user in cohort for record in user]), ("uls", cap, cohort)]
        for method, size, units in contenders[:: 1 if step % 2 else -1]:
            gradients = Gradients(trainable, units, check)
            plan = Plan(1, 1, 1, 1, len(units), method, size)
            mechanism = Mechanism(plan, gradients.sizes)
            started = time.perf_counter()
            mechanism.step(gradients, total)
            optimizer_for(plan, trainable.spans, 1e-5).step()
            float(total[0])  # waits for a GPU
            if step:
                seconds[method] += time.perf_counter() - started
                tokens[method] += gradients.tokens
    return [tokens[method] / seconds[method] for method in (None, "uls")]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data")
    parser.add_argument("--model", default="distilbert/distilgpt2")
    parser.add_argument("--tunes", nargs="+", default=["lora", "full"])
    parser.add_argument("--caps", nargs="+", type=int, default=[4, 8, 32])
    parser.add_argument("--batch-size", type=int, default=64)
    parser.add_argument("--steps", type=int, default=2)
    args = parser.parse_args()
    device, tokenizer = choose_device("auto"), open_base(args.model).tokenizer
    data, by_user = load_records(args.data, user="user"), defaultdict(list)
    for user, example in zip(data.users, encode(data.records, tokenizer, 512, 8), strict=True):
        by_user[user].append(example)
    users = [by_user[name] for name in np.random.default_rng(0).permutation(list(by_user))]
    rows = []
    for tune in args.tunes:
        trainable = make_trainable(load_model(args.model, device), 8 if tune == "lora" else None, 0)
        check = self_check(
            trainable,
            encode(PROBES, tokenizer, 512),
            "faster" if has_bf16(device) else "fp32",
            512,
            token_budget(device),
        )
        for cap in args.caps:
            record, uls = speeds(trainable, check, users, cap, args)
            rows.append((tune, cap, f"{record:,.0f}", f"{uls:,.0f}", f"{uls / record:.0%}"))
    print(f"{args.model}, {device.type}, {check.path} path, {check.precision}")
    print(tabulate(rows, ("tune", "G", "record-level", "ULS", "share"), "github", disable_numparse=True))


if __name__ == "__main__":
    main()
