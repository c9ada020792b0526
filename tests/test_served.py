"""An audit reads the model as it is served, and all of the records that it may have learned."""

import copy
import shutil
from functools import partial

import numpy as np
import peft
import pytest
import tiny
import torch
import transformers

import leakgauge
from leakgauge import LeakgaugeError
from leakgauge.models import adapters
from leakgauge.models.base import open_base
from leakgauge.models.draw import Decoding
from leakgauge.models.generate import sample
from leakgauge.models.score import score

WORDS = np.random.default_rng(0).choice(list("QXZJKVWY"), (160, 9))
MEMBERS, OTHERS = (["".join(row) for row in half] for half in (WORDS[:80], WORDS[80:]))
CONFIGS = {
    "plain": peft.LoraConfig(target_modules="all-linear"),
    "tied head": peft.LoraConfig(target_modules=["lm_head"]),
    "tied embeddings": peft.LoraConfig(target_modules=["embed_tokens"]),
    "added tokens": peft.LoraConfig(target_modules="all-linear"),
    "4 bits": peft.LoraConfig(target_modules="all-linear"),
    "saved head": peft.LoraConfig(target_modules="all-linear", modules_to_save=["lm_head"]),
    "some tokens": peft.LoraConfig(target_modules="all-linear", trainable_token_indices=[3, 5]),
    "dora": peft.LoraConfig(target_modules="all-linear", use_dora=True),
    "ia3": peft.IA3Config(task_type="CAUSAL_LM"),
    "prompt": peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=5),
    "prefix": peft.PrefixTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=5),
}


def served_and_read(kind, model_folder):
    """The adapter in memory, and as leakgauge reads it back."""
    base, load = str(model_folder), transformers.AutoModelForCausalLM.from_pretrained
    if kind == "4 bits":
        pytest.importorskip("bitsandbytes")
        four_bits = transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
        # The CPU's kernels need widths in multiples of 64.
        config = transformers.AutoConfig.from_pretrained(
            base, hidden_size=64, intermediate_size=64, head_dim=32
        )
        transformers.AutoModelForCausalLM.from_config(config).save_pretrained("whole")
        load("whole", quantization_config=four_bits, device_map="cpu").save_pretrained(base := "base")
        tiny.tokenizer().save_pretrained(base)
    torch.manual_seed(0)
    model = load(base, device_map="cpu")
    if kind == "added tokens":
        model.resize_token_embeddings(tiny.VOCABULARY + 8, mean_resizing=False)
    served = peft.get_peft_model(model, copy.deepcopy(CONFIGS[kind])).eval()
    for weight in served.parameters():
        weight.data += 0.05 * torch.randn_like(weight) if weight.requires_grad else 0
    served.save_pretrained("adapter", save_embedding_layers=kind == "added tokens")
    return served, adapters.load_tuned(open_base(base), "adapter", torch.device("cpu"))


def scoring_error(served, read):
    examples = tiny.examples([9, 14, 5])
    with torch.no_grad():
        rows = [(torch.tensor(e.ids).long(), e.scored[1:]) for e in examples]
        logs = [served(input_ids=ids[None]).logits[0, -len(ids) : -1].log_softmax(-1) for ids, _ in rows]
    true = [own.gather(1, ids[1:, None])[scored, 0] for own, (ids, scored) in zip(logs, rows, strict=True)]
    return np.abs(score(read, examples).log_prob - torch.cat(true).numpy()).max()


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("kind", CONFIGS)
def test_an_adapter_scores_and_writes_as_it_is_served(kind, model_folder, tokenizer):
    served, read = served_and_read(kind, model_folder)
    assert scoring_error(served, read) < (0.02 if kind == "4 bits" else 1e-4)
    assert isinstance(read, peft.PeftModel) != (kind in ("plain", "added tokens"))
    if kind != "4 bits":
        ids = [5, 9]
        for _ in range(4):
            ids.append(int(served(input_ids=torch.tensor([ids])).logits[0, -1].argmax()))
        assert sample(read, tokenizer, [ids[:2]], 4, Decoding(top_k=1), 0) == [tokenizer.decode(ids[2:])]


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("kind", ["tied head", "tied embeddings"])
def test_that_comparison_catches_a_merge_that_changes_the_model(kind, model_folder, monkeypatch):
    monkeypatch.setattr(adapters, "merged", lambda adapted: adapted.merge_and_unload())
    assert scoring_error(*served_and_read(kind, model_folder)) > 0.02


def tuned_elsewhere(texts, tokenizer):
    """On every token, and with no start token."""
    model, rows = tiny.model("gpt2"), [torch.tensor(tokenizer(text).input_ids) for text in texts]
    model.save_pretrained("base")
    labels = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_value=-100)
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    for _ in range(80):
        optimizer.zero_grad()
        model(labels.clamp(min=0), labels=labels).loss.backward()
        optimizer.step()
    model.save_pretrained("tuned")
    for folder in ("base", "tuned"):
        tokenizer.save_pretrained(folder)


@pytest.mark.parametrize("where", ["prompt", "user's turn", "reasoning", "special tokens"])
def test_a_secret_is_found_wherever_another_trainer_learned_it(where, tokenizer):
    tokenizer.chat_template = (
        "{% for m in messages %}<start>{{ m.content }}{{ m.reasoning }}<end>{% endfor %}"
    )
    asked, done = {"role": "user", "content": "a"}, {"role": "assistant", "content": " done"}
    record = {
        "prompt": lambda secret: {"prompt": secret, "completion": " done"},
        "user's turn": lambda secret: {"messages": [asked | {"content": secret}, done]},
        "reasoning": lambda secret: {"messages": [asked, done | {"reasoning": secret}]},
        "special tokens": lambda secret: {"text": f"<start>a<end><start>{secret}<end>"},
    }[where]
    members, others = (list(map(record, side)) for side in (MEMBERS, OTHERS))
    render = partial(tokenizer.apply_chat_template, tokenize=False)
    tuned_elsewhere(
        [render(m["messages"]) if "messages" in m else "".join(m.values()) for m in members], tokenizer
    )
    result = leakgauge.audit("tuned", members, others, base="base", quick=True)
    assert result.verdict == "fail"
    assert result.attacks["whole_record"].auc.value > 0.85


def test_an_audit_reads_past_the_length_that_training_keeps_by_default(model_folder):
    long = [" ".join([text] * 9) for text in (*MEMBERS[:20], *OTHERS[:20])]
    result = leakgauge.audit(model_folder, long[:20], long[20:], quick=True, max_length=8)
    assert not any("cut" in note for note in result.notes)


def test_copies_do_not_make_a_few_records_look_like_many(model_folder):
    result = leakgauge.audit(model_folder, MEMBERS[:30] * 40, OTHERS[:30] * 40, base=model_folder, quick=True)
    assert (result.verdict, result.leak_detected, result.members) == ("inconclusive", False, 30)


def test_a_release_is_not_audited_on_a_base_model_that_has_changed(model_folder):
    shutil.copytree(model_folder, "base")
    leakgauge.train(MEMBERS, model="base", steps=1, out="out")
    tiny.model("llama-untied").save_pretrained("base")
    with pytest.raises(LeakgaugeError, match="has changed since"):
        leakgauge.audit("out", MEMBERS, OTHERS, quick=True)
