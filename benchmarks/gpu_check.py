"""Everything that needs a GPU, in one command that downloads nothing.

    make gpu-check [ARGS="--out FOLDER"]

The tests that take a device, a whole run, training speed beside the peers, and an 8B model's memory. Models
have real architectures and random weights. Each result is appended to results.jsonl as it comes.
Without a GPU, or with --small, the same steps run at a tiny size.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

ROOT = Path(__file__).parents[1]
sys.path[:0] = [str(ROOT / "src"), str(ROOT / "tests")]
os.environ["PYTHONPATH"] = os.pathsep.join([str(ROOT / "src"), os.environ.get("PYTHONPATH", "")])
os.environ["HF_HUB_OFFLINE"] = "1"

import gpu_jobs  # noqa: E402
import torch  # noqa: E402

PARTS = ("tests", "run", "speed", "large")


def tests(small):
    chosen = "test_extreme_words" if small else "cuda"
    files = [path for path in (ROOT / "tests").glob("test_*.py") if "tiny.DEVICES" in path.read_text()]
    command = [sys.executable, "-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider", "-k", chosen]
    done = subprocess.run([*command, "-n", "0" if small else "10", *files], capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(done.stdout[-6000:] + done.stderr[-2000:])
    return {"outcome": done.stdout.splitlines()[-1]}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--out", type=Path, default=Path("gpu-check"))
    parser.add_argument("--parts", nargs="+", default=PARTS, choices=PARTS)
    parser.add_argument("--small", action="store_true", default=not torch.cuda.is_available())
    args, failures = parser.parse_args(), 0
    args.out.mkdir(parents=True, exist_ok=True)
    device = torch.cuda.get_device_name() if torch.cuda.is_available() else "cpu"
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["XDG_STATE_HOME"] = scratch
        jobs = {
            "tests": [(tests, args.small)],
            "run": [(gpu_jobs.whole_run, scratch, args.small)],
            "speed": [(gpu_jobs.speeds, scratch, *case) for case in gpu_jobs.cases(args.small)],
            "large": [(gpu_jobs.large_run, scratch, args.small)],
        }
        # A process for each job frees its memory. The server imports the libraries once, for all of them.
        context = get_context("forkserver")
        context.set_forkserver_preload(["gpu_jobs"])
        for part in args.parts:
            for job in jobs[part]:
                started = time.time()
                try:
                    with ProcessPoolExecutor(1, context) as pool:
                        result = pool.submit(*job).result()
                except Exception as error:  # the other jobs still have something to say
                    result, failures = {"error": f"{error!r}\n{error.__cause__}"}, failures + 1
                line = {"part": part, "device": device, "seconds": round(time.time() - started), **result}
                with (args.out / "results.jsonl").open("a") as file:
                    print(json.dumps(line), file=file)
                print(*(f"{name}: {value}" for name, value in line.items()), sep=" | ", flush=True)
    return bool(failures)


if __name__ == "__main__":
    sys.exit(main())
