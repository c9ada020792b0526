"""A classifier's training beside Opacus's, and PrivateTrainer beside `leakgauge train`.

    python benchmarks/classifier.py DATA_FOLDER opacus [--model ENCODER] [--records N]
    python benchmarks/classifier.py DATA_FOLDER trainer

Both sides of `opacus` tune LoRA adapters and a head on SST-2 at epsilon 8, with as many steps and records a
step. Opacus gets Adam at each of --rates, length-sorted micro-batches and every record;
leakgauge holds some out.
"""

import argparse
import os
import tempfile
import time
from pathlib import Path

import leakgauge  # isort: skip  # first, so that the peer gets huge pages too
import numpy as np
import torch
import transformers
from synthetic import rows_of

from leakgauge.training.weights import make_trainable


def opacus(name, train, test, plan, rate):
    from opacus import GradSampleModule
    from opacus.accountants.utils import get_noise_multiplier
    from opacus.optimizers import DPOptimizer

    tokenizer, generator = transformers.AutoTokenizer.from_pretrained(name), np.random.default_rng()
    model = make_trainable(transformers.AutoModelForSequenceClassification.from_pretrained(name), 8, 0).model
    model = GradSampleModule(model.train())
    for layer in (each for each in model.modules() if isinstance(each, torch.nn.Dropout)):
        layer.p = 0.0
    share = plan.divisor / len(train)
    noise = get_noise_multiplier(
        target_epsilon=8, target_delta=1e-7, sample_rate=share, steps=plan.steps, accountant="prv"
    )
    adam = torch.optim.Adam([each for each in model.parameters() if each.requires_grad], rate, fused=True)
    optimizer = DPOptimizer(
        adam, noise_multiplier=noise, max_grad_norm=0.1, expected_batch_size=round(plan.divisor)
    )

    def batches(rows):
        rows = sorted(rows, key=lambda row: len(tokenizer(row["text"]).input_ids))
        for part in (rows[start : start + 32] for start in range(0, len(rows), 32)):
            labels = torch.tensor([row["label"] == "positive" for row in part]).long()
            yield tokenizer([row["text"] for row in part], padding=True, return_tensors="pt"), labels

    tokens, started = 0, time.perf_counter()
    for step in range(plan.steps):
        adam.param_groups[0]["lr"] = rate * (1 - step / plan.steps)
        drawn = list(batches([row for row in train if generator.random() < share]))
        for number, (inputs, labels) in enumerate(drawn, 1):
            torch.nn.functional.cross_entropy(model(**inputs).logits, labels).backward()
            optimizer.signal_skip_step(number < len(drawn))
            optimizer.step()
            optimizer.zero_grad(set_to_none=True)
            tokens += int(inputs.attention_mask.sum()) + len(labels)  # leakgauge counts the label too
    speed = tokens / (time.perf_counter() - started)
    with torch.no_grad():
        right = sum(
            int((model.eval()(**inputs).logits.argmax(1) == labels).sum()) for inputs, labels in batches(test)
        )
    return speed, right / len(test)


def against_opacus(args, rows, out):
    tested = Path(args.data, "sst2_dev.jsonl")
    options = {"task": "classify", "label": "label", "model": args.model, "no_baseline": True, "eval": tested}
    result = leakgauge.run(rows, out=out, canary_count=100, **options)
    training = result.trials[result.checks.examined].training
    print(
        f"leakgauge: {training.tokens_per_second:.0f} tokens/s; {result.verdict}; {result.evaluated.line()}",
        flush=True,
    )
    for rate in args.rates:
        speed, accuracy = opacus(args.model, rows, rows_of(tested), training.recipe.plan, rate)
        print(f"Opacus at rate {rate}: {speed:.0f} tokens/s, accuracy {accuracy:.3f}", flush=True)


def against_train(rows, out, name="distilbert/distilgpt2", steps=4, batch_size=128):
    """The Trainer's time is that of its whole loop."""
    texts, tokenizer = [row["text"] for row in rows], transformers.AutoTokenizer.from_pretrained(name)
    own = leakgauge.train(texts, model=name, steps=steps, batch_size=batch_size, out=out).tokens_per_second
    end = [tokenizer.eos_token_id]
    data = [dict.fromkeys(("input_ids", "labels"), end + ids + end) for ids in tokenizer(texts).input_ids]
    model = make_trainable(transformers.AutoModelForCausalLM.from_pretrained(name), 8, 0).model
    given = transformers.TrainingArguments(
        f"{out}-script", max_steps=steps, per_device_train_batch_size=batch_size, save_strategy="no"
    )
    trainer = leakgauge.PrivateTrainer(model, given, train_dataset=data)
    seconds = trainer.train().metrics["train_runtime"]
    tokens = steps * batch_size * np.mean([len(row["input_ids"]) for row in data])
    print(f"leakgauge train: {own:.0f} tokens/s; PrivateTrainer: about {tokens / seconds:.0f}")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data")
    parser.add_argument("case", choices=["opacus", "trainer"])
    parser.add_argument("--model", default="distilbert/distilroberta-base")
    parser.add_argument("--records", type=int, default=4000)
    parser.add_argument("--rates", type=float, nargs="+", default=[0.0003, 0.001, 0.003])
    args = parser.parse_args()
    rows = rows_of(Path(args.data, "sst2_train.jsonl"))
    rows = [rows[index] for index in np.random.default_rng(0).permutation(len(rows))[: args.records]]
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["XDG_STATE_HOME"], out = scratch, Path(scratch, "run")
        against_opacus(args, rows, out) if args.case == "opacus" else against_train(rows, out)


if __name__ == "__main__":
    main()
