"""Measured lower bounds on epsilon where the proved epsilon is 4, and what a tenth of the noise shows.

    python benchmarks/canaries.py check cut
    python benchmarks/canaries.py plant --data DATA_FOLDER/sst2_dev.jsonl

`check` is the canary check of `run`. `cut` is the same with a trainer whose noise is a tenth of its plan's.
`plant` goes through `plant`, `train` and `audit`, with real records beside the canaries.
"""

import argparse
import logging
import os
import tempfile
from pathlib import Path
from unittest import mock

from tabulate import tabulate

import leakgauge
from leakgauge.data.shapes import load_records
from leakgauge.methods.checks import canary_check
from leakgauge.methods.setup import open_setup
from leakgauge.options import Synthesis
from leakgauge.privacy import accounting
from leakgauge.privacy.guarantee import Rung
from leakgauge.privacy.plan import Plan
from leakgauge.privacy.randomness import SecretStream
from leakgauge.reporting.wording import interval
from leakgauge.session.folder import open_run

EPSILON, DELTA = 4, 1e-5


def check(args, out):
    noise = accounting.calibrate(EPSILON, DELTA, args.rate, args.steps)
    plan = Plan(args.rate, noise, args.steps, 0.1, args.rate * args.count / 2)
    setup = open_setup(Synthesis(model=args.model, canary_count=args.count, max_length=64))
    with open_run(out / "run") as folder:
        return canary_check(
            folder, setup, Rung(plan, accounting.proved_bounds([plan.event], DELTA)), args.count
        ).value


def cut(args, out):
    real = SecretStream.normals
    with mock.patch.object(SecretStream, "normals", lambda *given: real(*given) / 10):
        return check(args, out)


def plant(args, out):
    records = load_records(args.data).records[: args.records]
    planted = leakgauge.plant(
        records, model=args.model, tune="full", canary_count=args.count, out=out / "plant"
    )
    options = {"epsilon": EPSILON, "delta": DELTA, "public_count": True, "tune": "full", "steps": args.steps}
    batch_size = round(args.rate * (planted.records + planted.included))
    leakgauge.train(planted.train, model=planted.model, batch_size=batch_size, out=out / "run", **options)
    return leakgauge.audit(out / "run", canaries=planted.canaries, out=out / "audit").canaries


def main():
    trials = {trial.__name__: trial for trial in (check, cut, plant)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("trials", nargs="+", choices=trials)
    parser.add_argument("--model", default="distilbert/distilgpt2")
    parser.add_argument("--data")
    parser.add_argument("--records", type=int, default=100, help="real ones, for `plant`")
    parser.add_argument("--count", type=int, default=1000, help="canaries")
    parser.add_argument("--rate", type=float, default=0.15)
    parser.add_argument("--steps", type=int, default=16)
    args, rows = parser.parse_args(), []
    logging.getLogger("leakgauge").setLevel(logging.WARNING)
    for name in args.trials:
        with tempfile.TemporaryDirectory() as out:
            os.environ["XDG_STATE_HOME"] = out  # these trials stay out of the user's ledger
            found = trials[name](args, Path(out))
        bounds = found.claim.epsilon, found.epsilon.at_least, found.epsilon.by_curve
        rows.append((name, found.count, args.rate, args.steps, interval(found.auc), *bounds, found.refuted))
    headers = ("trial", "canaries", "rate", "steps", "AUC", "proved", "at least", "by curve", "refuted")
    print(tabulate(rows, headers, "github", floatfmt=".2f"))


if __name__ == "__main__":
    main()
