"""Commands in processes of their own, which can be killed. `benchmarks/kills.py` uses it too."""

import json
import multiprocessing
import os
import signal
import sys
import time
from pathlib import Path

import cloudpickle
import torch

from leakgauge import cli
from leakgauge.data.clinical import clinical_records
from leakgauge.training import loop

EPSILON = 8
# Forked from a server that has made the slow imports. This process has threads, so it must not fork.
_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(
    [
        "leakgauge.workflow.synthesize",
        "leakgauge.reporting.charts",
        "leakgauge.training.sharded",
        "peft",
        "transformers.models.llama.modeling_llama",
    ]
)


def job(command, model, folder):
    """A command line for a tiny job that passes, with its data and its ledger in `folder`."""
    data = Path(folder, "notes.txt")
    data.parent.mkdir(exist_ok=True)
    data.write_text("\n".join(text[:80] for text in clinical_records(800, 0)))
    options = (
        f"--epsilon {EPSILON} --tune full --steps 8 --batch-size 64 --learning-rate 0.02 --max-length 12"
    )
    if command != "train":
        options += (
            " --max-chunks 1 --holdout 0.5 --probes 0 --canary-count 100 --max-advantage 0.5 --min-gain 0"
        )
    if command == "synthesize":
        options += " --count 40 --encoder none"
    return [command, str(data), "--model", str(model), "--out", str(Path(folder, "out")), *options.split()]


def start(argv, prepare=lambda: None, checkpoint_seconds=60):
    folder = Path(argv[1]).parent

    def main():
        os.environ["XDG_STATE_HOME"] = str(folder.resolve())
        sys.stdout = sys.stderr = (folder / "log").open("a", buffering=1)
        loop._CHECKPOINT_SECONDS = checkpoint_seconds
        prepare()
        sys.exit(cli.main(argv))

    return spawn(main)


def spawn(function):
    process = _CONTEXT.Process(target=_call, args=[cloudpickle.dumps(function)])
    process.start()
    return process


def _call(pickled):
    torch.set_num_threads(1)
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job inherits it as ignored
    cloudpickle.loads(pickled)()


def finish(process):
    process.join(300)
    process.kill()
    return process.exitcode


def stop(argv, seconds, number):
    """Whether the command was still running."""
    process = start(argv, checkpoint_seconds=0.02)
    time.sleep(seconds)
    if process.is_alive():
        os.kill(process.pid, number)
    return finish(process) != 0


def charges(folder):
    path = Path(folder, "leakgauge", "ledger.json")
    entries = json.loads(path.read_text())["entries"] if path.exists() else []
    return [(entry["ticket"], entry["epsilon"]) for entry in entries]


def check_recovery(argv, prepare=lambda: None):
    """The same command finishes, with a sound release, a ledger that only grew and epsilon as planned."""
    folder = Path(argv[1]).parent
    before, release = charges(folder), folder / "out" / "release"
    assert not release.exists() or cli.main(["verify", str(release)]) == 0
    assert finish(start(argv, prepare)) == 0, (folder / "log").read_text()[-2000:]
    after = charges(folder)
    assert after[: len(before)] == before, "the ledger shrank"
    assert 0.99 * EPSILON < sum(epsilon for _, epsilon in after) <= EPSILON * (1 + 1e-9), "off the plan"
    assert cli.main(["verify", str(release)]) == 0
