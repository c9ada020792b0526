"""Narrow and 4-bit weights, current architectures, the device's cipher, memory, and `export`."""

import json
import os
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import tiny
import torch
import transformers

import leakgauge
from leakgauge import LeakgaugeError, UsageError
from leakgauge.methods import checks, setup
from leakgauge.methods.tuning import checked_gradients
from leakgauge.models.adapters import without_adapter
from leakgauge.models.base import open_base
from leakgauge.models.load import load_base
from leakgauge.models.score import score
from leakgauge.options import Tuning
from leakgauge.privacy import randomness
from leakgauge.privacy.mechanism import Mechanism, clipped_sum
from leakgauge.privacy.plan import Plan
from leakgauge.session import ledger
from leakgauge.training import loop
from leakgauge.workflow import export
from leakgauge.workflow.audits.target import open_target

SHORT = {"steps": 3, "batch_size": 16, "max_length": 12, "max_chunks": 1, "learning_rate": 0.05}
RECORDS, EXAMPLES = tiny.RECORDS[:60], tiny.examples([9, 30, 4, 17])


def saved(architecture, dtype=torch.bfloat16, **changed):
    model = tiny.model(architecture).to(dtype)
    model.config.update(changed)
    model.save_pretrained(architecture)
    tiny.tokenizer().save_pretrained(architecture)
    return architecture


def tuned(base, device):
    subject = tiny.make_trainable(load_base(base, torch.device(device)), 2, 0)
    for weight in subject.spans:
        weight.data.copy_(0.1 * torch.randn(weight.shape, generator=torch.Generator().manual_seed(0)))
    return subject


@pytest.mark.parametrize("device", tiny.DEVICES)
@pytest.mark.parametrize("architecture", ["llama", "qwen3", "gemma3", "phi3", "mistral", "qwen3-moe"])
def test_a_current_architecture_in_its_stored_type_trains_as_in_float32(architecture, device):
    own = setup.open_setup(Tuning(model=saved(architecture), device=device, max_length=32, precision="fp32"))
    wide, narrow = (tuned(replace(own.base, narrow=each), device) for each in (False, True))
    assert narrow.network.get_memory_footprint() < 0.95 * wide.network.get_memory_footprint()
    gradients, total = checked_gradients(own, narrow, tiny.alone(EXAMPLES), True), narrow.new_gradient()
    clipped_sum(tiny.whole(gradients), 0.01, total)
    expected = sum(0.01 * torch.nn.functional.normalize(tiny.oracle(wide, each), dim=0) for each in EXAMPLES)
    assert (total - expected).norm() < 0.004 * expected.norm()
    assert bool(gradients.check.batch_shapes) == ("moe" not in architecture) or device == "cuda"


@pytest.mark.parametrize("setting", [{"expert_capacity": 8}, {"output_router_logits": True}])
def test_experts_that_mix_records_are_refused_before_any_charge(setting):
    with pytest.raises(LeakgaugeError, match=next(iter(setting))):
        leakgauge.train(RECORDS, model=saved("qwen3-moe", **setting), **SHORT)
    assert not ledger.entries()


def test_the_base_under_an_adapter_shares_its_memory_and_scores_as_the_base():
    base = replace(open_base(saved("llama")), narrow=True)
    model = tuned(base, "cpu").model
    before, plain = score(model, EXAMPLES).log_prob, without_adapter(model)
    assert {w.data_ptr() for w in plain.parameters()} < {w.data_ptr() for w in model.parameters()}
    assert np.array_equal(
        score(plain, EXAMPLES).log_prob, score(load_base(base, torch.device("cpu")), EXAMPLES).log_prob
    )
    assert np.array_equal(score(model, EXAMPLES).log_prob, before)


@pytest.mark.parametrize("device", tiny.DEVICES)
@pytest.mark.parametrize("quantize", [None, "4bit"])
def test_a_release_is_audited_and_exported_as_it_is_served(quantize, device):
    from peft import PeftModel

    served = {}
    if quantize:
        pytest.importorskip("bitsandbytes")
        served = {
            "quantization_config": transformers.BitsAndBytesConfig(
                load_in_4bit=True, bnb_4bit_quant_type="nf4"
            )
        }
    result = leakgauge.train(
        RECORDS, model=saved("wide"), quantize=quantize, device=device, out="run", **SHORT
    )
    assert result.training.self_check.path == "fast"
    assert (
        json.loads(Path("run/release/report.json").read_text())["implementation"]["quantization"] == quantize
    )
    assert open_target("run", None).base.quantize == quantize
    base = tiny.steadied(
        transformers.AutoModelForCausalLM.from_pretrained(
            "wide", dtype=torch.float32, device_map="cpu", **served
        )
    )
    ids = torch.arange(5, 25)[None]
    with torch.no_grad():
        untuned, expected = base(ids).logits, PeftModel.from_pretrained(base, result.model)(ids).logits
        exported = transformers.AutoModelForCausalLM.from_pretrained(
            leakgauge.export("run", out="served").model
        )
        assert (exported(ids).logits - expected).norm() < 0.02 * (untuned - expected).norm()
    assert transformers.AutoTokenizer.from_pretrained("served")("a").input_ids
    assert leakgauge.verify("served").verdict == "pass"


def test_export_refuses_a_changed_release_a_used_folder_and_a_merge_that_changes_the_model(
    model_folder, monkeypatch
):
    leakgauge.train(RECORDS, model=model_folder, out="run", **SHORT)
    with pytest.raises(LeakgaugeError, match="in use"):
        leakgauge.export("run", out="run")
    monkeypatch.setattr(export, "in_float32", lambda model: model.half())
    monkeypatch.setattr(export, "_MOST_DIFFERENCE", 1e-4)
    with pytest.raises(LeakgaugeError, match="would change the model"):
        leakgauge.export("run", out="served")
    Path("run/release/model/adapter_config.json").write_text("{}")
    with pytest.raises(LeakgaugeError, match="does not verify"):
        leakgauge.export("run", out="served")
    assert not list(Path().glob("served*"))


@pytest.mark.parametrize("device", tiny.DEVICES)
def test_running_out_of_memory_neither_loses_nor_repeats_a_spend(device, model_folder, monkeypatch):
    real, steps = Mechanism.step, []

    def step(*arguments):
        steps.append(None)
        if len(steps) == 3:
            raise torch.OutOfMemoryError("out of memory")
        real(*arguments)

    monkeypatch.setattr(loop, "_CHECKPOINT_SECONDS", 0)
    monkeypatch.setattr(Mechanism, "step", step)
    with pytest.raises(torch.OutOfMemoryError):
        leakgauge.train(RECORDS, model=model_folder, device=device, **SHORT)
    charged = [(entry.ticket, entry.epsilon) for entry in ledger.entries()]
    result = leakgauge.train(RECORDS, model=model_folder, device=device, device_memory=1, **SHORT)
    assert [(entry.ticket, entry.epsilon) for entry in ledger.entries()] == charged
    assert (len(steps), result.ledger.epsilon) == (4, pytest.approx(result.guarantee.epsilon))


CIPHER = """
import sys, torch
from leakgauge.privacy import chacha, randomness
device = torch.device(sys.argv[1])
words = chacha.keystream(bytes(range(32)), bytes.fromhex("000000090000004a00000000"), 1, 1, device)
print(words.cpu().numpy().tobytes().hex(), randomness.has_cipher(device))
print(len(torch.cat([randomness.device_words(count, device) for count in (1001, 8, 1001)]).unique()))
"""


@pytest.mark.parametrize("device", tiny.DEVICES)
def test_the_devices_cipher_gives_the_block_of_rfc_8439_and_never_repeats_a_word(device):
    pytest.importorskip("triton")
    environment = os.environ | {"TRITON_INTERPRET": str(int(device == "cpu"))}
    done = subprocess.run(
        [sys.executable, "-c", CIPHER, device], env=environment, capture_output=True, text=True
    )
    block = "10f1e7e4d13b5915500fdd1fa32071c4c7d1f4c733c068030422aa9ac3d46c4e"
    block += "d2826446079faa0914c2d705d98b02a2b5129cd1de164eb9cbd083e8a2503c4e"
    assert done.stdout.split() == [block, "True", "2010"], done.stderr


def test_a_kernel_that_gives_another_stream_is_not_used(monkeypatch):
    chacha = pytest.importorskip("leakgauge.privacy.chacha")
    monkeypatch.setattr(chacha, "keystream", lambda *given: torch.ones(16, given[3], dtype=torch.int32))
    assert not randomness.has_cipher.__wrapped__(torch.device("cpu"))


def test_plan_sizes_an_8b_model_from_its_config_alone():
    sizes = {"hidden_size": 4096, "intermediate_size": 14336, "num_key_value_heads": 8, "vocab_size": 128256}
    transformers.LlamaConfig(**sizes, dtype="bfloat16").save_pretrained("8b")
    tiny.tokenizer().save_pretrained("8b")
    result = leakgauge.plan(RECORDS, model="8b", tune="full", device_memory=16, precision="fp32")
    assert [(each.tune, each.quantize, each.fits) for each in result.memory] == [
        ("full", None, False),
        ("lora", None, False),
        ("lora", "4bit", True),
    ]
    assert [each.weights for each in result.memory] == pytest.approx([29.9, 16.9, 7.6], abs=0.1)
    assert "use --tune lora --quantize 4bit" in str(result)


def test_only_the_named_layers_get_adapters(model_folder):
    result = leakgauge.train(RECORDS, model=model_folder, target_modules="q_proj, v_proj", **SHORT)
    names = loop.checkpoint.load_file(result.model / "adapter_model.safetensors")
    assert {name.split(".")[-3] for name in names} == {"q_proj", "v_proj"}
    with pytest.raises(UsageError, match=r"no layer 'query'.*q_proj"):
        leakgauge.plan(RECORDS, model=model_folder, target_modules="q_proj,query", device_memory=8)


def test_the_canary_checks_narrow_head_suits_a_start_token_with_a_high_number():
    own = setup.open_setup(Tuning(model=saved("llama")))
    own.base.tokenizer.bos_token = own.base.tokenizer.convert_ids_to_tokens(tiny.VOCABULARY - 1)
    checks._train_on_canaries(Path(), own, Plan(1, 1, 1, 0.1, 50), 100)
    assert json.loads(Path("training.json").read_text())["self_check"]["batch_shapes"]
