"""Scoring and generation, by leakgauge and by plain transformers. Each takes a list of examples."""

import numpy as np
import torch
import transformers
from trainers import device

from leakgauge.auditing.attacks import attack_scores
from leakgauge.auditing.sample import Sample
from leakgauge.models.base import open_base
from leakgauge.models.draw import Decoding
from leakgauge.models.generate import sample
from leakgauge.models.load import load_model
from leakgauge.models.score import score_pair

PROMPT, NEW_TOKENS, TOP_P = 4, 32, 0.95


def plain_model(name, bf16):
    dtype = torch.bfloat16 if bf16 else torch.float32
    return transformers.AutoModelForCausalLM.from_pretrained(name, dtype=dtype).to(device())


def leakgauge_scoring(name, _, __):
    models, tokenizer = [load_model(name, device()) for _ in range(2)], open_base(name).tokenizer

    def attack(examples):
        found = Sample([[example] for example in examples], np.arange(len(examples)) % 2 == 0, tokenizer)
        attack_scores(score_pair(*models, examples, ""), found)

    return attack


def plain_loop(name, _, bf16):
    """Length-sorted batches of 16. It computes the statistics, and runs no attack on them."""
    models = [plain_model(name, bf16) for _ in range(2)]

    @torch.inference_mode()
    def attack(examples):
        rows, kept = sorted((torch.tensor(e.ids).long() for e in examples), key=len), []
        for start in range(0, len(rows), 16):
            ids = torch.nn.utils.rnn.pad_sequence(rows[start : start + 16], batch_first=True).to(device())
            logs = [model(ids, use_cache=False).logits[:, :-1].float().log_softmax(-1) for model in models]
            for log_p in logs:
                p = log_p.exp()
                mean = (p * log_p).sum(-1)
                kept += [
                    log_p.gather(2, ids[:, 1:, None]),
                    log_p.argmax(-1),
                    (p * log_p**2).sum(-1) - mean**2,
                ]
            kept.append((p * (logs[1] - logs[0])).sum(-1).cpu())

    return attack


def leakgauge_sampling(name, _, __):
    model, tokenizer = load_model(name, device()), open_base(name).tokenizer

    def write(examples):
        prompts = [example.ids[:PROMPT].tolist() for example in examples if len(example.ids) > PROMPT]
        return sample(model, tokenizer, prompts, NEW_TOKENS, Decoding(top_p=TOP_P), 0)

    return write


def generate(name, _, bf16, batch_size=64):
    model, tokenizer = plain_model(name, bf16), open_base(name).tokenizer
    options = {
        "do_sample": True,
        "top_p": TOP_P,
        "top_k": 0,
        "temperature": 1.0,
        "max_new_tokens": NEW_TOKENS,
    }

    def write(examples):
        texts, examples = [], [example for example in examples if len(example.ids) > PROMPT]
        for ids in (
            torch.tensor(np.stack([e.ids[:PROMPT] for e in examples])).long().to(device()).split(batch_size)
        ):
            mask = torch.ones_like(ids)
            drawn = model.generate(ids, attention_mask=mask, pad_token_id=tokenizer.eos_token_id, **options)
            texts += tokenizer.batch_decode(drawn[:, PROMPT:], skip_special_tokens=True)
        return texts

    return write
