"""Kills tiny jobs at random moments, and checks that the same command then finishes within its plan.

python benchmarks/kills.py
"""

import argparse
import contextlib
import io
import os
import random
import signal
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
import crashes
import tiny


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--kills", type=int, default=100)
    parser.add_argument("--signal", default="SIGKILL", choices=["SIGKILL", "SIGINT"])
    args, draw, seconds, kills = parser.parse_args(), random.Random(0), {}, Counter()
    with tempfile.TemporaryDirectory() as name, contextlib.redirect_stdout(io.StringIO()):
        root = Path(name)
        tiny.model("llama").save_pretrained(root / "model")
        tiny.tokenizer().save_pretrained(root / "model")
        os.environ["XDG_STATE_HOME"] = name
        for command in ("run", "synthesize"):
            crashes.finish(crashes.start(crashes.job(command, root / "model", root / "imports")))
            started = time.perf_counter()
            crashes.check_recovery(crashes.job(command, root / "model", root / command))
            seconds[command] = time.perf_counter() - started
        while kills.total() < args.kills:
            command = draw.choice(list(seconds))
            argv = crashes.job(command, root / "model", tempfile.mkdtemp(dir=root))
            kills[command] += crashes.stop(
                argv, draw.uniform(0, seconds[command]), signal.Signals[args.signal]
            )
            crashes.check_recovery(argv)
    print(f"{dict(kills)} stopped by {args.signal}; each finished on retry, and no ledger shrank or overran.")


if __name__ == "__main__":
    main()
