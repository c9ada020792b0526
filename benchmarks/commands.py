"""Whole commands for `speed.py`, through the command line and then through Python, each in a new folder."""

import json
import logging
import os
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import leakgauge
from leakgauge.data.shapes import load_records
from leakgauge.options import flag

# A child's peak starts at its parent's, so a small process stands between.
_PEAK = """import resource, subprocess, sys
assert subprocess.call(sys.argv[1:], stdout=subprocess.DEVNULL) in (0, 3, 4)
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)"""


def write(path, texts, count, users=0):
    """Distinct records, each the first half of one text and the second half of another."""
    draw, split = random.Random(path.name), [text.split() for text in texts]
    with path.open("w") as file:
        for index in range(count):
            a, b = draw.choices(split, k=2)
            row = {"text": " ".join(a[: len(a) // 2] + b[len(b) // 2 :])}
            print(json.dumps(row | ({"user": index % users} if users else {})), file=file)
    return path


def jobs(data, root, model):
    news, chats = (
        load_records(data / f"{name}.jsonl").records for name in ("agnews_test", "persuasion_by_user")
    )
    small, other = (write(root / f"{name}.jsonl", chats, 200) for name in "ab")
    quick, sides = {"model": model, "max_length": 32}, {"members": small, "non_members": other}
    yield "account", [], {"sampling_rate": 0.01, "steps": 1000, "delta": 1e-5, "epsilon": 3}
    for count in (1000, 100_000, 1_000_000):
        yield (
            "plan",
            [write(root / f"{count}.jsonl", chats, count, count // 10)],
            {"model": model, "user": "user"},
        )
    for count in (1000, 100_000):
        real = {side: write(root / f"{side}.jsonl", news, count // 20) for side in sides}
        yield "audit-text", [write(root / f"{count}-synthetic.jsonl", news, count)], real | {"out": "text"}
    yield "plant", [small], {"model": model, "out": "planted"}
    yield "train", [small], quick | {"out": "trained"}
    yield "audit", [Path("trained")], sides | {"max_length": 32, "quick": True, "out": "audit"}
    yield "verify", [Path("trained")], {}
    yield "run", [small], quick | {"probes": 4, "out": "run"}
    yield "report", [Path("run")], {}
    yield "synthesize", [small], quick | {"probes": 4, "out": "synthetic"}


def time_all(data, model):
    logging.getLogger("leakgauge").setLevel(logging.ERROR)
    data = data.resolve()
    with tempfile.TemporaryDirectory() as name:
        root = Path(name)
        os.environ["XDG_STATE_HOME"] = name
        for folder in ("shell", "python"):
            (root / folder).mkdir()
        os.chdir(root / "python")
        for command, paths, options in jobs(data, root, model):
            flags = [
                flag(name) if value is True else f"{flag(name)}={value}" for name, value in options.items()
            ]
            argv, started = (
                [sys.executable, "-m", "leakgauge", command, *paths, *flags, "--quiet"],
                time.time(),
            )
            peak = subprocess.check_output([sys.executable, "-c", _PEAK, *argv], cwd=root / "shell")
            middle = time.time()
            getattr(leakgauge, command.replace("-", "_"))(*paths, **options)
            print(
                f"{command} {' '.join(path.name for path in paths)}: {middle - started:.1f} s and "
                f"{int(peak) / 1024:,.0f} MiB; from Python, {time.time() - middle:.1f} s",
                flush=True,
            )
        os.chdir(data)
