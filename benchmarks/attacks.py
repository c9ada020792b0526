"""The combined attack beside every single one, on ordinary fine-tunes.

    python benchmarks/attacks.py DATA_FOLDER

Each setting is `leakgauge.train` without privacy, at the default rate, then `leakgauge.audit`. It runs for
one epoch in full and three with LoRA, so that the attacks are neither at chance nor perfect.
The model is small and records are cut to 32 tokens, so that two cores can afford it. Finished work is kept
under --out, so the script resumes. The combined attack was designed on `--data persuasion wikitext`.
"""

import argparse
import logging
from pathlib import Path

import numpy as np
from tabulate import tabulate

import leakgauge
from leakgauge.data.clinical import clinical_records
from leakgauge.data.shapes import load_records
from leakgauge.reporting.wording import interval

FILES = {
    "agnews": ("agnews_test.jsonl", "text"),
    "mts": ("mts_dialog/MTS-Dialog-TrainingSet.csv", "dialogue"),
    "persuasion": ("persuasion_by_user.jsonl", "text"),
    "wikitext": ("wikitext2_test.jsonl", "text"),
}
EPOCHS = {"full": 1, "lora": 3}
LENGTH = {"max_length": 32, "max_chunks": 1}


def audit(args, name, tune):
    if name == "demo":
        texts = clinical_records(2 * args.records, 0)
    else:
        texts = load_records(args.folder / FILES[name][0], FILES[name][1:]).records
    texts = [texts[index] for index in np.random.default_rng(0).permutation(len(texts))[: 2 * args.records]]
    members, others, out = texts[::2], texts[1::2], args.out / f"{name}-{tune}"
    options = {
        "tune": tune,
        "batch_size": 12,
        "steps": EPOCHS[tune] * len(members) // 12,
        "out": out,
        **LENGTH,
    }
    model = leakgauge.train(members, model=args.model, no_privacy=True, **options).model
    return leakgauge.audit(model, members, others, base=args.model, quick=True, out=out, **LENGTH).attacks


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--data", nargs="+", default=["agnews", "mts", "demo"], choices=[*FILES, "demo"])
    parser.add_argument("--tunes", nargs="+", default=["full", "lora"])
    parser.add_argument("--model", default="EleutherAI/pythia-70m")
    parser.add_argument("--records", type=int, default=600, help="a side")
    parser.add_argument("--out", type=Path, default=Path("build/attacks"))
    args = parser.parse_args()
    logging.getLogger("leakgauge").setLevel(logging.WARNING)
    aucs, rates, found = [], [], []
    for name in args.data:
        for tune in args.tunes:
            attacks = audit(args, name, tune)
            ours = attacks.pop("combined")
            found.append((ours.tpr_at_1pct.value, attacks["ez_mia"].tpr_at_1pct.value))
            for rows, key in ((aucs, "auc"), (rates, "tpr_at_1pct")):
                best = max(attacks, key=lambda single: getattr(attacks[single], key).value)
                cells = (interval(getattr(a, key), ".2f") for a in (ours, attacks["ez_mia"], attacks[best]))
                rows.append((f"{name}, {tune}", *cells, best))
    for rows, title in ((aucs, "AUC"), (rates, "True positives at 1% false")):
        print(tabulate(rows, (title, "Combined", "EZ-MIA", "Best single", ""), "github"), end="\n\n")
    ours, theirs = np.mean(found, axis=0)
    print(f"Mean true positives at 1% false: {ours:.3f} against EZ-MIA's {theirs:.3f}, {ours / theirs:.2f}x.")


if __name__ == "__main__":
    main()
