"""PrivateTrainer: a user's own script, made private."""

import json
import runpy
import sys
from dataclasses import fields
from pathlib import Path

import pytest
import tiny
import torch
import transformers
from peft import LoraConfig, get_peft_model

import leakgauge
from leakgauge import LeakgaugeError, UsageError
from leakgauge.integrations import arguments
from leakgauge.privacy.mechanism import Mechanism
from leakgauge.privacy.randomness import SecretStream
from leakgauge.session import ledger

EXAMPLES = Path(__file__).parents[1] / "examples"
pytestmark = pytest.mark.usefixtures("shared_control")


@pytest.fixture
def make(model_folder, tokenizer):
    tokenizer.pad_token = "<start>"
    rows = [{"patient": row["patient"], **tokenizer(row["text"][:40])} for row in tiny.people([2] * 60)]

    def trainer(kind=leakgauge.PrivateTrainer, lora=False, more=None, **changed):
        model = transformers.AutoModelForCausalLM.from_pretrained(model_folder)
        model = (
            get_peft_model(model, LoraConfig(r=2, lora_dropout=0.5, task_type="CAUSAL_LM")) if lora else model
        )
        given = {"output_dir": "out", "max_steps": 6, "per_device_train_batch_size": 8, "use_cpu": True}
        given |= {"learning_rate": 0.01, "disable_tqdm": True, "gradient_accumulation_steps": 2} | changed
        own = {"train_dataset": rows, "eval_dataset": [{"input_ids": row["input_ids"]} for row in rows[:4]]}
        own |= {"data_collator": transformers.DataCollatorForLanguageModeling(tokenizer, mlm=False)}
        own |= {"user": "patient", "max_advantage": 1, "max_length": 64, "probes": 0, "canary_count": 100}
        return kind(model, transformers.TrainingArguments(**given), **own | (more or {}))

    return trainer


@pytest.fixture
def steps(monkeypatch):
    """The plan of each step on the private records."""
    taken, real = [], Mechanism.step

    def step(mechanism, *given):
        taken.append(mechanism._plan)
        real(mechanism, *given)

    monkeypatch.setattr(Mechanism, "step", step)
    return taken


def weights(trainer):
    return torch.cat([each.detach().flatten() for each in trainer.model.parameters() if each.requires_grad])


def test_a_steps_update_is_the_clipped_sum_of_the_training_units_alone(make, monkeypatch):
    monkeypatch.setattr(SecretStream, "normals", lambda _, count, device=None: torch.zeros(count).double())
    more = {"public_count": True, "records_per_user": 2, "method": "uls"}
    trainer = make(
        more=more,
        optim="sgd",
        learning_rate=1,
        max_steps=1,
        per_device_train_batch_size=500,
        max_grad_norm=0.01,
    )
    subject, before = tiny.make_trainable(tiny.model("llama"), None, 0), weights(trainer)
    trainer.train()
    (split,) = Path("out/leakgauge/private/stages").glob("split-*/*.safetensors")
    held_out, users = tiny.load_file(split)["held_out"], {}
    data, _, script = trainer._job
    for index in sorted(range(120), key=data.row_digests.__getitem__):
        users.setdefault(data.users[index], []).append(script.examples[index])
    kept = [records for records, out in zip(users.values(), held_out, strict=True) if not out]
    total = sum(
        0.01 * torch.nn.functional.normalize(tiny.user_oracle(subject, records), dim=0) for records in kept
    )
    expected = total / trainer.guarantee.rungs[0].plan.divisor
    assert len(kept) < 60
    assert (before - weights(trainer) - expected).norm() < 0.01 * expected.norm()


def test_callbacks_get_no_exact_figure_and_reporters_get_both_curves(make, capsys):
    seen = []

    class Spy(transformers.TrainerCallback):
        def on_log(self, args, state, control, logs=None, metrics=None, **_):
            seen.extend([*(logs or metrics or {}), *(name for entry in state.log_history for name in entry)])

        on_evaluate = on_log

    trainer = make(more={"callbacks": [Spy]}, logging_steps=2, eval_strategy="steps", eval_steps=3)
    assert 1 < trainer.train().training_loss < 9
    assert set(seen) == {"epoch", "step", "learning_rate", "grad_norm", "epsilon"}
    printed = capsys.readouterr().out
    assert all(f"'{name}'" in printed for name in ("loss", "eval_loss", "epsilon"))
    spent = [entry["epsilon"] for entry in trainer.state.log_history if "epsilon" in entry]
    assert spent[0] < spent[1] < spent[2] == trainer.guarantee.rungs[0].proved.epsilon


class Crash(transformers.TrainerCallback):
    def on_step_end(self, args, state, control, **_):
        if state.global_step == 3:
            raise KeyboardInterrupt


def test_a_replayed_step_counts_and_a_repeat_is_free(make, steps):
    with pytest.raises(KeyboardInterrupt):
        make(lora=True, more={"callbacks": [Crash]}, save_steps=2).train()
    charged = [(entry.ticket, entry.epsilon) for entry in ledger.entries()]
    resumed, again = (make(lora=True, save_steps=2) for _ in "ab")
    assert resumed.train(True).global_step == 5
    again.train()
    assert (len(steps), [(entry.ticket, entry.epsilon) for entry in ledger.entries()]) == (6, charged)
    assert torch.equal(weights(again), weights(resumed))
    with pytest.raises(LeakgaugeError, match=r"the optimizer.*--spend-again"):
        make(lora=True, weight_decay=0.1).train()


def test_a_checkpoint_of_ordinary_training_is_not_resumed(make):
    Path("plain").mkdir()
    Path("plain/trainer_state.json").write_text(json.dumps({"global_step": 1}))
    with pytest.raises(LeakgaugeError, match="not a checkpoint of this private run"):
        make().train("plain")
    assert not ledger.entries()


@pytest.mark.parametrize(
    "changed",
    [
        {"load_best_model_at_end": True, "eval_strategy": "steps"},
        {"push_to_hub": True},
        {"label_smoothing_factor": 0.1},
        {"neftune_noise_alpha": 5},
        {"train_sampling_strategy": "group_by_length"},
        {"include_num_input_tokens_seen": "all"},
        {"auto_find_batch_size": True},
        {"more": {"compute_loss_func": print}},
    ],
)
def test_an_argument_that_would_void_the_guarantee_is_refused_by_name(changed, make):
    with pytest.raises(UsageError, match=next(iter(changed.get("more", changed)))):
        make(**changed)


def test_an_argument_that_a_later_transformers_adds_is_refused_too():
    unknown = transformers.TrainingArguments("out", use_cpu=True)
    arguments.check(unknown)
    for field in (
        each
        for each in fields(unknown)
        if each.default is None and not arguments._among(each.name, arguments._WORKING)
    ):
        setattr(unknown, field.name, "set")
        with pytest.raises(UsageError, match=field.name):
            arguments.check(unknown)
        setattr(unknown, field.name, None)


def test_an_own_loss_and_an_unnamed_person_column_are_refused(make):
    class Own(leakgauge.PrivateTrainer):
        def compute_loss(self, *_, **__):
            raise NotImplementedError

    with pytest.raises(UsageError, match="compute_loss"):
        make(Own)
    with pytest.raises(UsageError, match="'patient' looks like a person's id"):
        make(more={"user": None}).train()
    assert not ledger.entries()


@pytest.mark.parametrize("example", ["classifier", "sft"])
def test_an_example_runs_to_a_release_that_verifies(example, model_folder, encoder_folder, monkeypatch):
    rows = (
        tiny.tickets(1600)
        if example == "classifier"
        else [{"text": t} for t in tiny.clinical_records(900, 0)]
    )
    rows = [
        {"text": row["text"][:50], "label": row.get("queue"), "user": f"u{i}"} for i, row in enumerate(rows)
    ]
    Path("data.json").write_text(json.dumps(rows))
    sent, real = [], leakgauge.PrivateTrainer.__init__
    small = {"max_advantage": 0.9, "canary_count": 100, "probes": 0, "min_gain": 0, "holdout": 0.6}
    monkeypatch.setattr(
        leakgauge.PrivateTrainer, "__init__", lambda *given, **named: real(*given, **named | small)
    )
    monkeypatch.setattr("trl.trainer.base_trainer.send_telemetry", lambda *given, **_: sent.append(given))
    monkeypatch.setattr(
        sys, "argv", ["", "data.json", str(encoder_folder if example == "classifier" else model_folder)]
    )
    result = runpy.run_path(EXAMPLES / f"{example}.py", run_name="__main__")["result"]
    assert (result.verdict, result.guarantee.unit, sent) == ("pass", "user", []), result
    assert (leakgauge.verify(result.release).problems, result.ledger.runs) == ((), 1)
    assert not [*result.release.rglob("trainer_state.json"), *result.release.rglob("*.bin")]
    assert "Epsilon spent" in result.report.read_text()


@pytest.mark.parametrize("lora", [False, True])
def test_a_model_that_was_trained_after_loading_is_refused(lora, make):
    trainer = make(lora=lora)
    for weight in (weight for weight in trainer.model.parameters() if weight.requires_grad):
        weight.data += 1e-4
    with pytest.raises(LeakgaugeError, match="has been trained since"):
        trainer.train()
    assert not ledger.entries()
