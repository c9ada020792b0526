"""Training speed and peak memory beside Opacus and ordinary training, in one run.

    python benchmarks/speed.py DATA_FOLDER/agnews_test.jsonl

Every contender runs in a process of its own, on the same records, at the same precision, without
dropout, and takes one untimed step first. A step is timed whole: gradients, clipping, noise and Adam.
"Tuned" means length-sorted micro-batches of --micro records and transparent huge pages.
"""

import argparse
import json
import logging
import os
import resource
import statistics
import subprocess
import sys
import time
import warnings

import numpy as np
import torch
import transformers
from tabulate import tabulate
from torch.nn.utils.rnn import pad_sequence
from transformers.pytorch_utils import Conv1D

from leakgauge.data.shapes import load_records
from leakgauge.lm.encode import encode
from leakgauge.lm.load import choose_device, has_bf16, load_model, open_base
from leakgauge.privacy.mechanism import Mechanism
from leakgauge.privacy.plan import Plan
from leakgauge.training.gradients import Gradients
from leakgauge.training.selfcheck import PROBES, self_check
from leakgauge.training.weights import make_trainable

CONTENDERS = ("leakgauge", "opacus-tuned", "opacus-documented", "ordinary-tuned")
DEVICE = choose_device("auto")


def leakgauge_step(args, examples, probes):
    trainable = make_trainable(load_model(args.model, DEVICE), 8 if args.tune == "lora" else None, 0)
    check = self_check(trainable, probes, args.precision == "bf16", 512)
    if (check.path, check.precision) != ("fast", args.precision):
        raise SystemExit(f"not comparable: {check}")
    gradients, total = Gradients(trainable, [[e] for e in examples], check), trainable.attach_gradient()
    optimizer = torch.optim.Adam(list(trainable.spans), 1e-5, fused=True)
    # Rate 1 over the step's own records runs the real mechanism on the peers' batches.
    mechanism = Mechanism(
        Plan(1, 1, args.steps + 1, 1, args.batch_size), [1] * args.batch_size, check.cell_size
    )

    def step(indices):
        mechanism.step(lambda drawn: gradients([[indices[i]] for (i,) in drawn]), total)
        optimizer.step()

    return step


def suit_ghost_clipping(model):
    """Opacus refuses tied weights in ghost mode, and has a ghost rule for Linear but none for Conv1D."""
    model.get_output_embeddings().weight = torch.nn.Parameter(model.get_output_embeddings().weight.clone())
    for parent in list(model.modules()):
        for name, child in parent.named_children():
            if isinstance(child, Conv1D):
                linear = torch.nn.Linear(child.nx, child.nf)
                linear.weight.data, linear.bias = child.weight.T.contiguous(), child.bias
                setattr(parent, name, linear)


def peer_step(args, examples):
    private, ghost = "opacus" in args.one, "opacus" in args.one and args.tune == "full"
    model = transformers.AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32)
    if ghost:
        suit_ghost_clipping(model)
    model = make_trainable(model.to(DEVICE), 8 if args.tune == "lora" else None, 0).model.train()
    for module in model.modules():
        if isinstance(module, torch.nn.Dropout):
            module.p = 0.0
    optimizer = torch.optim.Adam([p for p in model.parameters() if p.requires_grad], 1e-5, fused=True)
    if private:
        from opacus import PrivacyEngine

        model, optimizer, *extra = PrivacyEngine().make_private(
            module=model,
            optimizer=optimizer,
            data_loader=torch.utils.data.DataLoader(torch.zeros(len(examples), 1, 1), args.batch_size),
            noise_multiplier=1,
            max_grad_norm=1,
            grad_sample_mode="ghost" if ghost else "hooks",
        )

    def backward(indices):
        rows = [torch.from_numpy(examples[i].ids).long() for i in indices]
        labels = pad_sequence(rows, batch_first=True, padding_value=-100).to(DEVICE)
        ids, targets = labels[:, :-1].clamp(min=0), labels[:, 1:]
        positions = torch.arange(ids.shape[1], device=DEVICE).repeat(len(ids), 1)
        with torch.autocast(DEVICE.type, torch.bfloat16, args.precision == "bf16"):
            logits = model(input_ids=ids, position_ids=positions, use_cache=False).logits
            if ghost:
                loss = extra[0](logits.flatten(0, 1), targets.flatten(), shape=logits.shape)
            else:
                losses = torch.nn.functional.cross_entropy(
                    logits.flatten(0, 1), targets.flatten(), reduction="none"
                )
                loss = (losses.view_as(targets).sum(1) / (targets >= 0).sum(1)).mean()
        del logits
        loss.backward()

    def step(indices):
        size = args.micro if "tuned" in args.one else len(indices)
        indices = sorted(indices, key=lambda i: -len(examples[i].ids))
        for start in range(0, len(indices), size):
            backward(indices[start : start + size])
            last = start + size >= len(indices)
            if private:  # what its BatchMemoryManager does
                optimizer.signal_skip_step(not last)
            if private or last:
                optimizer.step()
                optimizer.zero_grad(set_to_none=True)

    return step


def measure(args):
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    tokenizer, records = open_base(args.model).tokenizer, load_records(args.data).records
    order = np.random.default_rng(0).permutation(len(records))[: (args.steps + 1) * args.batch_size]
    examples = encode([records[i] for i in order], tokenizer, 512)
    if args.one == "leakgauge":
        step = leakgauge_step(args, examples, encode(PROBES, tokenizer, 512))
    else:
        step = peer_step(args, examples)
    seconds = []
    for start in range(0, len(examples), args.batch_size):
        started = time.perf_counter()
        step(range(start, start + args.batch_size))
        if DEVICE.type == "cuda":
            torch.cuda.synchronize()
        seconds.append(time.perf_counter() - started)
    tokens = sum(len(example.ids) for example in examples[args.batch_size :])
    resident = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    peak = torch.cuda.max_memory_allocated() if DEVICE.type == "cuda" else resident
    print(json.dumps([tokens / sum(seconds[1:]), peak / 2**20]))


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data")
    parser.add_argument("--model", default="distilbert/distilgpt2")
    parser.add_argument("--tunes", nargs="+", default=["full", "lora"])
    parser.add_argument("--contenders", nargs="+", default=CONTENDERS, choices=CONTENDERS)
    parser.add_argument("--precision", default="bf16" if has_bf16(DEVICE) else "fp32")
    parser.add_argument("--batch-size", type=int, default=32)
    parser.add_argument("--micro", type=int, default=8)
    parser.add_argument("--steps", type=int, default=3)
    parser.add_argument("--rounds", type=int, default=1, help="repeats, interleaved; the median is shown")
    parser.add_argument("--one", help=argparse.SUPPRESS)
    parser.add_argument("--tune", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.one:
        measure(args)
        return
    rows = []
    for tune in args.tunes:
        figures = {name: [] for name in args.contenders}
        for name in list(figures) * args.rounds:
            environment = os.environ | {"THP_MEM_ALLOC_ENABLE": str(int("documented" not in name))}
            command = [sys.executable, *sys.argv, "--one", name, "--tune", tune]
            output = subprocess.run(command, env=environment, stdout=subprocess.PIPE, check=True).stdout
            figures[name].append(json.loads(output))
        ours = statistics.median(speed for speed, _ in figures[args.contenders[0]])
        for name, rounds in figures.items():
            speeds, peaks = zip(*rounds, strict=True)
            speed = statistics.median(speeds)
            rows.append((tune, name, f"{speed:,.0f}", f"{ours / speed:.2f}", f"{max(peaks):,.0f}"))
    print(f"{args.model}, {DEVICE.type}, {args.precision}, {args.batch_size} records a step")
    print(
        tabulate(
            rows,
            ("tune", "contender", "tokens/s", "first / this", "peak MiB"),
            "github",
            disable_numparse=True,
        )
    )


if __name__ == "__main__":
    main()
