"""Writes the files of `0.4.0.tar.xz` into the present folder. Run it with leakgauge 0.4.0 installed."""

import csv
import json
import os
from contextlib import suppress
from pathlib import Path

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

import leakgauge
from leakgauge.data.clinical import clinical_records
from leakgauge.training import checkpoint, loop

os.environ["XDG_STATE_HOME"] = str(Path("state").resolve())
texts = [" ".join(text.split()[:7]) for text in clinical_records(400, 0)]
rows = [(f"P{index // 2}", "ab"[index % 2], text) for index, text in enumerate(texts + texts[:30])]
with Path("notes.csv").open("w", newline="") as file:
    csv.writer(file).writerows([("patient", "ward", "text"), *rows])

bpe = Tokenizer(models.BPE())
bpe.pre_tokenizer, bpe.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
alphabet = pre_tokenizers.ByteLevel.alphabet()
trainer = trainers.BpeTrainer(vocab_size=280, special_tokens=["<eos>"], initial_alphabet=alphabet)
bpe.train_from_iterator(clinical_records(50, 1), trainer)
transformers.PreTrainedTokenizerFast(tokenizer_object=bpe, eos_token="<eos>").save_pretrained("base")
sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
config = transformers.LlamaConfig(vocab_size=280, max_position_embeddings=64, initializer_range=0.1, **sizes)
torch.manual_seed(0)
transformers.LlamaForCausalLM(config).save_pretrained("base")

train = {"model": "base", "steps": 12, "batch_size": 128, "max_length": 8, "max_chunks": 1}
run = train | {"tune": "full", "learning_rate": 0.03, "holdout": 0.5, "probes": 0, "canary_count": 100}
run |= {"no_baseline": True, "max_advantage": 0.9}
commands = {
    "proved": ("run", run | {"record_level": True, "max_advantage": 0.2, "min_gain": 0}),
    "users": ("run", run | {"user": "patient", "ladder": [8, 2], "public_count": True}),
    "text": ("synthesize", run | {"record_level": True, "label": "ward", "count": 20, "encoder": "none"}),
    "trained": ("train", train | {"record_level": True, "epsilon": 2}),
    "interrupted": ("train", train | {"user": "patient", "epsilon": 2}),
}
Path("commands.json").write_text(json.dumps(commands, indent=1))


def save_and_stop(*arguments, save=checkpoint.save):
    save(*arguments)
    raise KeyboardInterrupt


for out, (command, options) in commands.items():
    if out == "interrupted":
        loop._CHECKPOINT_SECONDS, checkpoint.save = 0, save_and_stop
    with suppress(KeyboardInterrupt):
        print(getattr(leakgauge, command)("notes.csv", out=out, **options))
