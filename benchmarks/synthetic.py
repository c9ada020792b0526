"""What synthetic text is worth: `leakgauge synthesize` from the command line, and a peer.

    python benchmarks/synthetic.py DATA_FOLDER CASE [--out FOLDER] [options of synthesize]
    python benchmarks/synthetic.py DATA_FOLDER CASE --peer EPOCHS [--model MODEL]

Accuracy is that of a linear SVM on TF-IDF words and word pairs, trained on the release and tested on real
records that the run never saw. The peer is private fine-tuning with Opacus, with the labels in the prompt.
"""

import argparse
import csv
import json
import os
import subprocess
import sys
import tempfile
import time
from collections import Counter
from itertools import combinations
from pathlib import Path

import numpy as np
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.pipeline import make_pipeline
from sklearn.svm import LinearSVC

COLUMNS = ("eatType", "food", "priceRange", "customer rating", "area", "familyFriendly")


def rows_of(path):
    with Path(path).open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file) if Path(path).suffix == ".csv" else map(json.loads, file))


def case(folder, name):
    """Records to release, records to test on, and the options."""
    if name == "mts":
        train, *tests = (
            [{"text": row["section_text"], "label": row["section_header"]} for row in rows_of(path)]
            for path in sorted(
                Path(folder, "mts_dialog").glob("*.csv"), key=lambda path: "Train" not in path.name
            )
        )
        return train, [row for test in tests for row in test], ["--max-advantage", "0.25", *declared(train)]
    if name == "table":
        return (
            rows_of(Path(folder, "e2e_table.csv")),
            [],
            ["--text", "description", "--columns", ",".join(COLUMNS)],
        )
    train = rows_of(Path(folder, "agnews_test.jsonl" if name == "agnews" else f"{name}_train.jsonl"))
    train = [train[index] for index in np.random.default_rng(0).permutation(len(train))]
    if name == "agnews":
        return train[:6000], train[6000:], []
    return train[:20_000], rows_of(Path(folder, f"{name}_test.jsonl")), []


def declared(rows):
    return ["--labels", ",".join(sorted({row["label"] for row in rows}))]


def accuracy(train, test):
    model = make_pipeline(TfidfVectorizer(ngram_range=(1, 2), sublinear_tf=True), LinearSVC(random_state=0))
    model.fit([row["text"] for row in train], [row["label"] for row in train])
    return model.score([row["text"] for row in test], [row["label"] for row in test])


def table_figures(made, real):
    def distance(pair):
        first, second = (Counter(tuple(row[name] for name in pair) for row in rows) for rows in (made, real))
        return sum(abs(first[key] / len(made) - second[key] / len(real)) for key in first | second) / 2

    def named(rows, column):
        return np.mean([row[column].lower() in row["description"].lower() for row in rows if row[column]])

    shares = [
        f"{column} named {named(made, column):.0%} (real {named(real, column):.0%})"
        for column in ("food", "area")
    ]
    variation = np.mean(list(map(distance, combinations(COLUMNS, 2))))
    return "; ".join([f"mean total variation {variation:.3f}", *shares])


def ours(train, options, out):
    with (path := Path(out, "records.jsonl" if "label" in train[0] else "records.csv")).open(
        "w", newline=""
    ) as file:
        if path.suffix == ".csv":
            csv.writer(file).writerows([train[0], *(row.values() for row in train)])
        else:
            file.writelines(json.dumps(row) + "\n" for row in train)
    label = ["--label", "label"] * ("label" in train[0])
    command = [
        sys.executable,
        "-m",
        "leakgauge",
        "synthesize",
        path,
        "--out",
        Path(out, "run"),
        *label,
        *options,
    ]
    subprocess.run(command, env=os.environ | {"XDG_STATE_HOME": str(Path(out, "state").resolve())})
    return rows_of(json.loads(Path(out, "run/private/report.json").read_text())["synthetic"])


def peer(train, model, epochs, epsilon=8, steps_an_epoch=6, length=96):
    """It spends all of epsilon on training, with every record and the exact labels' counts."""
    import trainers
    from opacus.accountants.utils import get_noise_multiplier

    from leakgauge.data.records import Completion
    from leakgauge.models.base import open_base
    from leakgauge.models.draw import Decoding
    from leakgauge.models.encode import encode
    from leakgauge.models.generate import sample

    tokenizer, generator, rate = open_base(model).tokenizer, np.random.default_rng(), 1 / steps_an_epoch
    examples = encode([Completion(f"{row['label']}:\n", row["text"]) for row in train], tokenizer, length)
    steps = epochs * steps_an_epoch
    noise = get_noise_multiplier(
        target_epsilon=epsilon, target_delta=1e-7, sample_rate=rate, steps=steps, accountant="prv"
    )
    step = trainers.opacus_hooks(model, 8, False, noise=noise, clip=0.1, batch_size=round(rate * len(train)))
    for done in range(steps):
        step.optimizer.param_groups[0]["lr"] = 0.04 / steps**0.5 * (1 - done / steps)
        step([example for example in examples if generator.random() < rate])
    prompts = [tokenizer(f"{row['label']}:\n").input_ids for row in train]
    texts = sample(
        step.model.to_standard_module().merge_and_unload().eval(),
        tokenizer,
        prompts,
        length,
        Decoding(1, 0.95),
        0,
    )
    return [row | {"text": text} for row, text in zip(train, texts, strict=True)]


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter, allow_abbrev=False
    )
    parser.add_argument("data")
    parser.add_argument("case", choices=["clinc", "agnews", "sst2", "mts", "table"])
    parser.add_argument("--out", default=tempfile.mkdtemp())
    parser.add_argument("--declare", action="store_true", help="give the labels with --labels")
    parser.add_argument("--peer", type=int, metavar="EPOCHS")
    (args, more), started = parser.parse_known_args(), time.time()
    train, test, options = case(args.data, args.case)
    Path(args.out).mkdir(parents=True, exist_ok=True)
    if args.peer:
        made = peer(train, more[-1] if more else "HuggingFaceTB/SmolLM2-135M", args.peer)
    else:
        made = ours(train, [*options, *(declared(train) if args.declare else []), *more], args.out)
    figures = (
        f"accuracy {accuracy(made, test):.3f}, real {accuracy(train, test):.3f}"
        if test
        else table_figures(made, train)
    )
    print(f"{args.case}: {figures}; {len(made):,} records in {(time.time() - started) / 60:.1f} minutes")


if __name__ == "__main__":
    main()
