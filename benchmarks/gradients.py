"""The fast path on real models, against transformers' own loss in float64, one record at a time.

    python benchmarks/gradients.py DATA_FOLDER/agnews_test.jsonl

gradient error   the worst record's distance from the reference, relative
autograd error   the same for plain float32 autograd, which shows what rounding alone does
norm excess      the most by which a gradient that is added exceeds its reported norm, relative
neighbour        the most that removing one record moves the clipped sum, in clip norms; the batch is
                 --batch-size records
"""

import argparse
import copy

import torch
from tabulate import tabulate

from leakgauge.data.shapes import load_records
from leakgauge.models.base import open_base
from leakgauge.models.encode import encode
from leakgauge.models.load import choose_device, has_bf16, load_model
from leakgauge.privacy.mechanism import clipped_sum
from leakgauge.training.gradients.fast import fast_gradients
from leakgauge.training.gradients.selfcheck import PROBES, self_check
from leakgauge.training.gradients.source import Gradients
from leakgauge.training.gradients.units import unit_of
from leakgauge.training.weights import make_trainable

MODELS = ("distilbert/distilgpt2", "HuggingFaceTB/SmolLM2-135M", "EleutherAI/pythia-70m")
DEVICE = choose_device("auto")


def reference(model, example):
    ids = torch.from_numpy(example.ids).long().to(DEVICE)
    loss = torch.nn.functional.cross_entropy(model(input_ids=ids[None]).logits[0, :-1], ids[1:])
    gradients = torch.autograd.grad(loss, [p for p in model.parameters() if p.requires_grad])
    return torch.cat([gradient.flatten() for gradient in gradients]).double()


def errors(trainable, examples, bf16):
    wide, total = copy.deepcopy(trainable.model).double(), trainable.new_gradient()
    fast, rows = fast_gradients(trainable, [unit_of([e]) for e in examples], bf16), []
    for example, norm, weights in zip(
        examples, fast.norms(), torch.eye(len(examples), device=DEVICE), strict=True
    ):
        fast.add_to(total.zero_(), weights)
        truth = reference(wide, example)
        distances = [
            (found - truth).norm() / truth.norm() for found in (total, reference(trainable.model, example))
        ]
        rows.append([*distances, total.double().norm() / norm - 1])
    return [f"{value:.1e}" for value in torch.tensor(rows).amax(0)]


def neighbour(trainable, examples, check, removals):
    def summed(indices):
        total = trainable.new_gradient()
        clipped_sum(Gradients(trainable, [examples], check)([[i] for i in indices]), 1e-3, total)
        return total.double() / 1e-3

    # The longest record goes first: without it, every micro-batch is cut anew.
    order = sorted(range(len(examples)), key=lambda i: -len(examples[i].ids))
    whole = summed(order)
    gone = order[:: -(-len(order) // removals)]
    return max(float((whole - summed([i for i in order if i != one])).norm()) for one in gone)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data")
    parser.add_argument("--models", nargs="+", default=MODELS)
    parser.add_argument("--precision", default="bf16" if has_bf16(DEVICE) else "fp32")
    parser.add_argument("--records", type=int, default=4, help="compared with the reference")
    parser.add_argument("--batch-size", type=int, default=12)
    parser.add_argument("--removals", type=int, default=1)
    args = parser.parse_args()
    records, rows = load_records(args.data).records[: max(args.batch_size, args.records)], []
    for name in args.models:
        tokenizer = open_base(name).tokenizer
        examples = encode(records, tokenizer, 512)
        for tune, rank in (("full", None), ("lora", 8)):
            trainable = make_trainable(load_model(name, DEVICE), rank, 0)
            torch.manual_seed(0)
            for key, parameter in trainable.model.named_parameters():
                if "lora_B" in key:  # at zero, A would have no gradient to compare
                    parameter.data.normal_(0, 0.01)
            check = self_check(trainable, encode(PROBES, tokenizer, 512), args.precision, 512, 512)
            found = errors(trainable, examples[: args.records], check.precision == "bf16")
            size = args.batch_size
            moved = neighbour(trainable, examples[:size], check, args.removals)
            rows.append((name, tune, f"{check.path} {check.precision}", *found, f"{moved:.4f} of {size}"))
    headers = ("model", "tune", "path", "gradient error", "autograd error", "norm excess", "neighbour")
    print(tabulate(rows, headers, "github", disable_numparse=True))


if __name__ == "__main__":
    main()
