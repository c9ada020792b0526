"""Every job beside its peers, and then every command, in one run.

    python benchmarks/speed.py DATA_FOLDER

Each contender runs in a process of its own, on the same records, after a short untimed start. A training
step is timed whole: gradients, clipping, noise and the update. Opake is timed if it is installed.
Without --grid, only the first model reads every file, and only the first case has every private peer.
"""

import argparse
import logging
import multiprocessing
import resource
import time
import warnings
from concurrent.futures import ProcessPoolExecutor
from functools import cache
from itertools import product
from pathlib import Path

import leakgauge  # noqa: F401  # isort: skip  # first, so that the peers get huge pages too
import commands
import numpy as np
import readers
import torch
import trainers
import transformers
from trainers import device

from leakgauge.data.shapes import load_records
from leakgauge.models.base import open_base
from leakgauge.models.encode import encode
from leakgauge.models.load import has_bf16

MODELS = ("distilbert/distilgpt2", "HuggingFaceTB/SmolLM2-135M", "EleutherAI/pythia-70m")
DATA = {
    "agnews": ("agnews_test.jsonl", ()),
    "sst2": ("sst2_train.jsonl", ()),
    "mts": ("mts_dialog/MTS-Dialog-TrainingSet.csv", ("dialogue",)),
    "e2e": ("e2e_train.jsonl", ()),
}
_TRAINERS = (
    trainers.leakgauge,
    trainers.opacus_hooks,
    trainers.opacus_ghost,
    trainers.opake,
    trainers.ordinary,
)
JOBS = {  # the contenders, and the products with each weight that a token needs
    "full": (_TRAINERS, 3),
    "lora": (_TRAINERS, 2),
    "scoring": ((readers.leakgauge_scoring, readers.plain_loop), 2),
    "generation": ((readers.leakgauge_sampling, readers.generate), 1),
}
BATCH, SAMPLES = 32, 256


def measure(contender, job, model, data, bf16, args):
    """Tokens a second, the share of them that reach the head, and peak MiB."""
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    logging.getLogger("leakgauge").setLevel(logging.ERROR)
    tokenizer, records = (
        open_base(model).tokenizer,
        load_records(Path(args.data, DATA[data][0]), DATA[data][1]).records,
    )
    examples = encode(
        [records[i] for i in np.random.default_rng(0).permutation(len(records))[:1200]], tokenizer, 512
    )
    work, tokens, scored, seconds = contender(model, 8 if job == "lora" else None, bf16), 0, 0, 0
    work(sorted(examples[-8:], key=lambda example: len(example.ids))[2:4])
    size = SAMPLES if job == "generation" else args.long_batch if data == "mts" else BATCH
    for start in range(0, len(examples), size):
        batch, started = examples[start : start + size], time.perf_counter()
        texts = work(batch)
        float(torch.zeros(1, device=device()))  # waits for a GPU
        seconds += time.perf_counter() - started
        written = sum(map(len, tokenizer(texts, add_special_tokens=False).input_ids)) if texts else 0
        tokens += written or sum(len(example.inputs) for example in batch)
        scored += written or sum(len(example.targets) for example in batch)
        if tokens >= args.tokens:
            break
    resident = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    return tokens / seconds, scored / tokens, torch.cuda.max_memory_allocated() / 2**20 or resident


def alone(function, *args):
    context = multiprocessing.get_context("forkserver")  # which imports the libraries once
    context.set_forkserver_preload(["__main__", "peft", "opacus"])
    with ProcessPoolExecutor(1, context) as pool:
        return pool.submit(function, *args).result()


def product_rate(bf16):
    a, b = (
        torch.randn(2048, 2048, device=device(), dtype=torch.bfloat16 if bf16 else torch.float32)
        for _ in "ab"
    )
    seconds = []
    for _ in range(10):
        started = time.perf_counter()
        float((a @ b)[0, 0])
        seconds.append(time.perf_counter() - started)
    return 2 * 2048**3 / min(seconds)


@cache
def matrices(name):
    """The weights in the blocks' matrices, and in the head."""
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(open_base(name).config)
    layers = (layer for layer in model.base_model.modules() if not isinstance(layer, torch.nn.Embedding))
    weights = [weight for layer in layers for weight in layer.parameters(recurse=False) if weight.dim() == 2]
    return sum(weight.numel() for weight in weights), model.get_output_embeddings().weight.numel()


def compare(job, contenders, model, data, bf16, rate, args):
    """Prints a case, and returns the contenders with only the fastest of Opacus's modes and Opake."""
    (body, head), speeds = matrices(model), {}
    print(f"{job}, {model}, {data}")
    for contender in contenders:
        try:
            speeds[contender], scored, peak = alone(measure, contender, job, model, data, bf16, args)
        except Exception as error:  # a peer may be missing, refuse the model or run out of memory
            print(f"  {contender.__name__}: {type(error).__name__} {str(error)[:80]!r}")
            continue
        share = speeds[contender] * JOBS[job][1] * 2 * (body + scored * head) / rate
        print(
            f"  {contender.__name__}: {speeds[contender]:,.0f} tokens/s ({share:.0%}), {peak:,.0f} MiB",
            flush=True,
        )
    private = sorted(set(contenders) & set(_TRAINERS[1:-1]), key=lambda peer: speeds.get(peer, 0))
    return [contender for contender in contenders if contender not in private[:-1]]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data")
    parser.add_argument("--jobs", nargs="+", default=[*JOBS, "commands"], choices=[*JOBS, "commands"])
    parser.add_argument("--models", nargs="+", default=MODELS)
    parser.add_argument("--files", nargs="+", default=list(DATA), choices=list(DATA))
    parser.add_argument("--grid", action="store_true", help="every model, file and peer together")
    parser.add_argument("--tokens", type=int, default=1500, help="whole batches are timed until this many")
    parser.add_argument("--long-batch", type=int, default=BATCH, help="records in a batch of MTS-Dialog's")
    parser.add_argument("--best-peer", action="store_true", help="only Opacus's faster mode for each job")
    args = parser.parse_args()
    best = (
        {"full": [trainers.leakgauge, trainers.opacus_ghost], "lora": _TRAINERS[:2]} if args.best_peer else {}
    )
    for bf16 in (False, True)[: 1 + has_bf16(device())]:
        rate, left = alone(product_rate, bf16), dict(best)
        print(f"{device().type}, {'bf16' if bf16 else 'fp32'}: {rate / 1e9:,.0f} GFLOP/s, or 100%")
        for job, model, data in product([job for job in args.jobs if job in JOBS], args.models, args.files):
            if data == args.files[0] or (job != "generation" and (args.grid or model == args.models[0])):
                fastest = compare(job, left.get(job, JOBS[job][0]), model, data, bf16, rate, args)
                left |= {} if args.grid else {job: fastest}
    if "commands" in args.jobs:
        commands.time_all(Path(args.data), args.models[-1])


if __name__ == "__main__":
    main()
