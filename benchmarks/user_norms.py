"""How much shorter a user's average gradient is than one record's, on public text.

    python benchmarks/user_norms.py DATA_FOLDER

If two gradients of one user have correlation rho, the average of G of them has the norm
L(G) = L(1) · √(rho + (1 - rho) / G). Each cell is rho, from the median norms at G = 1 and 8 over 16 users,
with LoRA at the pretrained weights. Records are cut to 24 tokens.
"""

import argparse
import csv
import json
from collections import defaultdict
from pathlib import Path

import numpy as np
import torch
from tabulate import tabulate

from leakgauge.models.base import open_base
from leakgauge.models.encode import encode
from leakgauge.models.load import choose_device, load_model
from leakgauge.training.gradients.source import Gradients
from leakgauge.training.recipe import SelfCheck
from leakgauge.training.weights import make_trainable

MODELS = ("distilbert/distilgpt2", "HuggingFaceTB/SmolLM2-135M", "EleutherAI/pythia-70m")
USERS, RECORDS = 16, 8


def corpora(folder):
    """Each is a list of users, and each user a list of texts."""

    def rows(name):
        return list(map(json.loads, (folder / name).read_text(encoding="utf-8").splitlines()))

    def grouped(name, user, text):
        users = defaultdict(list)
        for row in rows(name):
            users[row[user]].append(row[text])
        return list(users.values())

    with (folder / "mts_dialog/MTS-Dialog-TrainingSet.csv").open(newline="", encoding="utf-8") as file:
        dialogues = [row["dialogue"].splitlines() for row in csv.DictReader(file)]
    return {
        "WikiText, a paragraph's sentences": [r["text"].split(" . ") for r in rows("wikitext2_valid.jsonl")],
        "Dolly, an answer's sentences": [
            r["messages"][1]["content"].split(". ") for r in rows("dolly_chat.jsonl")
        ],
        "MTS-Dialog, a dialogue's turns": dialogues,
        "E2E, a prompt's references": grouped("e2e_test.jsonl", "prompt", "completion"),
        "Shakespeare": grouped("shakespeare_by_user.jsonl", "user", "text"),
        "Persuasion": grouped("persuasion_by_user.jsonl", "user", "text"),
    }


def correlation(trainable, tokenizer, users):
    generator = np.random.default_rng(0)
    users = [texts for texts in users if len(texts) >= RECORDS]
    drawn = [generator.choice(users[i], RECORDS, False) for i in generator.choice(len(users), USERS, False)]
    gradients = Gradients(
        trainable,
        [encode(t.tolist(), tokenizer, 24) for t in drawn],
        SelfCheck("fast", "fp32"),
        private=False,
    )
    numbers = np.arange(USERS * RECORDS).reshape(USERS, RECORDS)
    one, many = (
        float(torch.cat([batch.norms() for batch in gradients(draws)]).median())
        for draws in (numbers[:, :3].reshape(-1, 1), numbers)
    )
    return (RECORDS * (many / one) ** 2 - 1) / (RECORDS - 1)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path)
    texts = corpora(parser.parse_args().folder)
    table = {"a user is": list(texts)}
    for name in MODELS:
        trainable = make_trainable(load_model(name, choose_device("auto")), 8, 0)
        tokenizer = open_base(name).tokenizer
        table[name.split("/")[1]] = [correlation(trainable, tokenizer, users) for users in texts.values()]
    print(tabulate(table, "keys", "github", floatfmt=".2f"))


if __name__ == "__main__":
    main()
