"""All one- and two-pass attacks beside a plain transformers loop that only computes their statistics.

    python benchmarks/audit_speed.py DATA_FOLDER/agnews_test.jsonl

Each contender runs in a process of its own, on the same records and two copies of the model. The plain loop
takes length-sorted batches of 16, in bf16 where the hardware has it. Tokens are counted once for each model.
"""

import argparse
import multiprocessing
import resource
import time

import numpy as np
import torch
import transformers
from tabulate import tabulate

from leakgauge.auditing.attacks import attack_scores
from leakgauge.auditing.membership import examine
from leakgauge.auditing.sample import Sample
from leakgauge.data.shapes import load_records
from leakgauge.lm.encode import encode
from leakgauge.lm.load import choose_device, has_bf16, load_model, open_base
from leakgauge.lm.score import score_pair


def ours(name, device):
    models = [load_model(name, device) for _ in range(2)]

    def attack(sample):
        passes = score_pair(*models, sample.examples, "")
        examine(attack_scores(passes, sample), passes, sample)

    return attack


def plain(name, device):
    dtype = torch.bfloat16 if has_bf16(device) else torch.float32
    models = [
        transformers.AutoModelForCausalLM.from_pretrained(name, dtype=dtype).to(device) for _ in range(2)
    ]

    @torch.inference_mode()
    def attack(sample):
        rows, kept = sorted((torch.tensor(e.ids).long() for e in sample.examples), key=len), []
        for start in range(0, len(rows), 16):
            ids = torch.nn.utils.rnn.pad_sequence(rows[start : start + 16], batch_first=True).to(device)
            logs = [model(ids, use_cache=False).logits[:, :-1].float().log_softmax(-1) for model in models]
            for log_p in logs:
                p = log_p.exp()
                mean = (p * log_p).sum(-1)
                kept += [
                    log_p.gather(2, ids[:, 1:, None]),
                    log_p.argmax(-1),
                    mean,
                    (p * log_p**2).sum(-1) - mean**2,
                ]
            kept.append((p * (logs[1] - logs[0])).sum(-1).cpu())

    return attack


def measure(contender, args, records):
    tokenizer = open_base(args.model).tokenizer
    examples = encode(load_records(args.data).records[:records], tokenizer, 512)
    attack = contender(args.model, choose_device("auto"))

    def sample(size):
        return Sample([[example] for example in examples[:size]], np.arange(size) % 2 == 0, tokenizer)

    attack(sample(4))
    started = time.perf_counter()
    attack(sample(records))
    speed = 2 * sum(len(example.ids) for example in examples) / (time.perf_counter() - started)
    return f"{speed:,.0f}", f"{resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024:,.0f}"


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data")
    parser.add_argument("--model", default="distilbert/distilgpt2")
    parser.add_argument("--records", type=int, default=96)
    args, rows = parser.parse_args(), []
    for contender, records in ((plain, args.records), (ours, args.records), (ours, 4 * args.records)):
        with multiprocessing.get_context("spawn").Pool(1) as pool:
            rows.append((contender.__name__, records, *pool.apply(measure, (contender, args, records))))
    print(tabulate(rows, ("", "records", "tokens a second", "peak MiB"), "github", disable_numparse=True))


if __name__ == "__main__":
    main()
