"""Epsilon against the cap, tight beside generic, and calibration time beside dp-accounting's default.

    python benchmarks/user_accounting.py

The peer is `calibrate_dp_mechanism` with `PLDAccountant` as they come, and then with a coarser grid and a
bracket set by hand. Each runs in a process of its own, and is stopped at --limit seconds.
"""

import argparse
import multiprocessing
import time
from functools import partial

import dp_accounting
from dp_accounting import dp_event
from dp_accounting.pld import PLDAccountant
from scipy import stats
from tabulate import tabulate

import leakgauge

RATE, STEPS, CAP = 0.01, 1000, 32
EPSILON, DELTA = 3, 1e-5


def event(noise):
    counts = list(range(CAP + 1))
    step = dp_event.MixtureOfGaussiansDpEvent(noise, counts, stats.binom.pmf(counts, CAP, RATE).tolist())
    return dp_event.SelfComposedDpEvent(step, STEPS)


def ours():
    found = leakgauge.account(sampling_rate=RATE, steps=STEPS, delta=DELTA, epsilon=EPSILON, group_size=CAP)
    return found.noise_multiplier


def default():
    return dp_accounting.calibrate_dp_mechanism(PLDAccountant, event, EPSILON, DELTA)


def tuned():
    accountant = partial(PLDAccountant, value_discretization_interval=1e-3)
    bracket = dp_accounting.ExplicitBracketInterval(10, 26)  # the top is CAP times one record's noise
    return dp_accounting.calibrate_dp_mechanism(accountant, event, EPSILON, DELTA, bracket, tol=1e-3)


def timed(calibrate):
    started = time.perf_counter()
    return f"{calibrate():.4f}", f"{time.perf_counter() - started:.2f}"


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--limit", type=float, default=120)
    limit, rows = parser.parse_args().limit, []
    for cap in (1, 2, 4, 8, 16, 32, 64):
        row = [cap]
        for noise in (2, 4):
            found = leakgauge.account(
                sampling_rate=RATE, noise_multiplier=noise, steps=STEPS, delta=1e-6, group_size=cap
            )
            row += [found.epsilon, found.generic_epsilon]
        rows.append(row)
    headers = ("cap", "tight, noise 2", "generic", "tight, noise 4", "generic")
    print(tabulate(rows, headers, "github", floatfmt=".2f", missingval="none"), end="\n\n")

    rows = []
    for calibrate in (ours, tuned, default):
        with multiprocessing.Pool(1) as pool:
            try:
                rows.append((calibrate.__name__, *pool.apply_async(timed, [calibrate]).get(limit)))
            except multiprocessing.TimeoutError:
                rows.append((calibrate.__name__, "none", f"over {limit:g}"))
    print(tabulate(rows, ("calibration", "noise multiplier", "seconds"), "github", disable_numparse=True))


if __name__ == "__main__":
    main()
