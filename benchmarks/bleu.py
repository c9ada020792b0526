"""BLEU on E2E after `leakgauge train` at epsilon 8. It needs sacrebleu.

    python benchmarks/bleu.py DATA_FOLDER [--records N] [--model MODEL]

Decoding is greedy. Each of the test set's prompts is scored against all its references, without letter case.
"""

import argparse
import os
import tempfile
from collections import defaultdict
from itertools import zip_longest
from pathlib import Path

import sacrebleu
from synthetic import rows_of

import leakgauge
from leakgauge.models.adapters import load_tuned
from leakgauge.models.base import open_base
from leakgauge.models.draw import Decoding
from leakgauge.models.generate import sample
from leakgauge.models.load import choose_device


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data")
    parser.add_argument("--records", type=int, default=8000)
    parser.add_argument("--model", default="distilbert/distilgpt2")
    args, references = parser.parse_args(), defaultdict(list)
    for row in rows_of(Path(args.data, "e2e_test.jsonl")):
        references[row["prompt"]].append(row["completion"].strip())
    base, rows = open_base(args.model), rows_of(Path(args.data, "e2e_train.jsonl"))[: args.records]
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["XDG_STATE_HOME"] = scratch
        trained = leakgauge.train(rows, model=args.model, out=Path(scratch, "run"), record_level=True)
        model = load_tuned(base, trained.model, choose_device("auto"))
    texts = sample(
        model, base.tokenizer, base.tokenizer(list(references)).input_ids, 64, Decoding(top_k=1), 0
    )
    print(trained, *texts[::100], sep="\n")
    print(sacrebleu.corpus_bleu(texts, list(zip_longest(*references.values())), lowercase=True))


if __name__ == "__main__":
    main()
