"""Tiny random models and generated records, so that no test needs a download."""

import numpy as np
import torch
import transformers
from safetensors.numpy import load_file as load_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

from leakgauge.data.clinical import clinical_records
from leakgauge.data.general import general_text
from leakgauge.models import products
from leakgauge.models.encode import Example
from leakgauge.models.load import steadied as steadied
from leakgauge.training.gradients.units import unit_of as unit_of
from leakgauge.training.weights import make_trainable

VOCABULARY = 600
SECRET, MARKUP = "Zyxwv", "<img src=x onerror=alert(1)>"
RECORDS = [{"<b>note</b>": f"<b>{SECRET} {text}"} for text in clinical_records(1200, 0)]
QUICK = {
    "tune": "full",
    "steps": 12,
    "batch_size": 64,
    "learning_rate": 0.02,
    "max_length": 16,
    "max_chunks": 1,
    "holdout": 0.5,
    "probes": 2,
}
DEVICES = ["cpu", "cuda"] if torch.cuda.is_available() else ["cpu"]
_SIZES = {
    "vocab_size": VOCABULARY,
    "hidden_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "max_position_embeddings": 160,
    "bos_token_id": 0,
    "eos_token_id": 0,
    "initializer_range": 0.1,
}
_LLAMA = {"intermediate_size": 48, "num_key_value_heads": 2, "head_dim": 8}
ARCHITECTURES = {
    "gpt2": ("gpt2", {}),
    "llama": ("llama", _LLAMA | {"tie_word_embeddings": True, "pad_token_id": 3}),
    "llama-untied": ("llama", _LLAMA | {"tie_word_embeddings": False}),
    "neox": ("gpt_neox", {"intermediate_size": 48}),
    "qwen3": ("qwen3", _LLAMA),  # a norm on each head
    "gemma": ("gemma", _LLAMA),  # scaled embeddings and (1 + w) norms
    "phi": ("phi", {"intermediate_size": 48}),  # a bias on the head
    "gemma2": ("gemma2", _LLAMA | {"final_logit_softcapping": 1.0}),
    "mistral": ("mistral", _LLAMA | {"sliding_window": 40}),
    "mixtral": ("mixtral", _LLAMA | {"num_local_experts": 2}),
    "gemma3": ("gemma3_text", _LLAMA),
    "phi3": ("phi3", {"intermediate_size": 48, "pad_token_id": 3}),
    "qwen3-moe": (
        "qwen3_moe",
        _LLAMA | {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 8},
    ),
    "wide": ("llama", {"hidden_size": 64, "intermediate_size": 64}),  # 4-bit blocks have 64 weights
    "bloom": ("bloom", {}),
    "mamba": ("mamba", {}),
}


def tokenizer():
    bpe = Tokenizer(models.BPE())
    bpe.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    bpe.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=VOCABULARY,
        special_tokens=["<eos>", "<start>", "<end>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    bpe.train_from_iterator(general_text() + clinical_records(200, 99), trainer)
    return transformers.PreTrainedTokenizerFast(tokenizer_object=bpe, bos_token="<eos>", eos_token="<eos>")


def model(architecture, device="cpu"):
    kind, extra = ARCHITECTURES[architecture]
    torch.manual_seed(0)
    network = transformers.AutoModelForCausalLM.from_config(
        transformers.AutoConfig.for_model(kind, **_SIZES | extra)
    )
    for parameter in network.parameters():
        if parameter.dim() == 1 or not parameter.all():  # ones and zeros would hide faults
            parameter.data += 0.1 * torch.randn_like(parameter)
    return network.to(device).eval()


ENCODERS = {
    "bert": {},
    "roberta": {},
    "modernbert": {"local_attention": 16, "classifier_pooling": "mean"},
    "distilbert": {"hidden_dim": 48},
}


def save_encoder(architecture, folder):
    """Without a head, as a pretrained one comes."""
    torch.manual_seed(0)
    sizes = (
        _SIZES
        | {"intermediate_size": 48, "pad_token_id": 1, "cls_token_id": 0, "sep_token_id": 0}
        | ENCODERS[architecture]
    )
    transformers.AutoModel.from_config(
        transformers.AutoConfig.for_model(architecture, **sizes)
    ).save_pretrained(folder)
    own = tokenizer()
    own.pad_token, own.model_max_length = "<start>", 158
    own.save_pretrained(folder)
    return str(folder)


def tickets(count, seed=0):
    """Each opens with a word of its own class, which even a random encoder can tell."""
    texts = about([index % 2 for index in range(count)], seed)
    return [
        {"text": f"{'QZ'[i % 2] * 4} {text}", "queue": ("billing", MARKUP)[i % 2]}
        for i, text in enumerate(texts)
    ]


def trainable(architecture="gpt2", rank=None, device="cpu"):
    result = make_trainable(model(architecture, device), rank, 0)
    for name, parameter in result.model.named_parameters():
        if "lora_B" in name:
            parameter.data.normal_(0, 0.1)
    return result


def examples(lengths, seed=0):
    """Few distinct tokens, so that they repeat, and gaps in every other loss mask."""
    generator = np.random.default_rng(seed)
    made = []
    for index, length in enumerate(lengths):
        scored = generator.random(length) < (0.5 if index % 2 else 1)
        scored[0], scored[-1] = False, True
        made.append(Example(generator.integers(0, 12, length).astype(np.int32), scored))
    return made


def oracle(subject, example):
    """One record's flat gradient, from transformers' own loss and nothing of ours."""
    ids = torch.tensor(example.ids, dtype=torch.long, device=subject.network.device)[None]
    labels = ids.masked_fill(~torch.tensor(example.scored, device=ids.device), -100)
    loss = subject.model(input_ids=ids, labels=labels).loss
    gradients = torch.autograd.grad(loss, list(subject.spans), materialize_grads=True)
    return torch.cat([gradient.flatten() for gradient in gradients])


def user_oracle(subject, records):
    """The mean over records; a record's chunks count by their scored tokens."""
    return sum(
        oracle(subject, chunk) * len(chunk.targets) / len(record.targets)
        for record in records
        for chunk in record.chunks
    ) / len(records)


def alone(records):
    """Each record as a user of its own."""
    return [[record] for record in records]


def whole(gradients):
    """The gradients of all users, each with all their records."""
    ends = np.cumsum(gradients.sizes)
    return gradients([range(end - size, end) for size, end in zip(gradients.sizes, ends, strict=True)])


def people(sizes, seed=0):
    """Rows of generated notes, for users with these numbers of records."""
    owners = np.repeat(np.arange(len(sizes)), sizes)
    texts = clinical_records(len(owners), seed)
    return [{"patient": f"P{owner:04}", "text": text} for owner, text in zip(owners, texts, strict=True)]


def through_onednn(monkeypatch):
    monkeypatch.setattr(products, "_onednn_lead", lambda: 2)
    monkeypatch.setattr(products, "_LEAST_WIDTH", 0)
    monkeypatch.setattr(products, "_LEAST_SIDE", 1)


def about(labels, seed=0):
    """A short text for each label, which is 0 or 1. Some of its words are its label's own."""
    generator = np.random.default_rng(seed)
    shared, own = (
        ["the", "of", "and", "to", "in", "a", "is"],
        (["was", "with", "for", "on", "at"], ["that", "it", "by", "from", "as"]),
    )
    return [
        " ".join([*generator.choice([*shared, *own[int(label)] * 2], 7), str(generator.integers(100))])
        for label in labels
    ]
