"""Spending is never a surprise: repeats are free, a new charge is asked for, and damage is named."""

import json
import os
import shutil
import time
from pathlib import Path

import pytest
import tiny
import transformers

import leakgauge
from leakgauge import LeakgaugeError, storage
from leakgauge.data.clinical import clinical_records
from leakgauge.data.records import Chat, Message
from leakgauge.methods import design, queries, tuning
from leakgauge.models.encode import encode
from leakgauge.session import ledger
from leakgauge.session.private import PrivateSession
from leakgauge.training import loop

pytestmark = pytest.mark.rehearsed
TEXTS = clinical_records(60, 0)


def spent():
    return sum(entry.epsilon for entry in ledger.entries())


@pytest.fixture
def train(model_folder):
    shutil.copytree(model_folder, "base")

    def call(data=TEXTS, **options):
        options = {"model": "base", "out": "out", "steps": 2, "max_length": 8, "max_chunks": 1} | options
        return next(leakgauge.train(data, **options).model.glob("*.safetensors")).read_bytes()

    return call


def clutter(_):
    for folder in [path for root in ("base", "out") for path in (Path(root), *Path(root).rglob("*/"))]:
        (folder / ".DS_Store").write_text("x")
        (folder / "Thumbs.db").write_text("x")
    Path("base/README.md").write_text("A note on the model")
    return {}


def moved(_):
    return {"model": shutil.move("base", "elsewhere"), "out": shutil.move("out", "there")}


def reordered(_):
    Path("notes.jsonl").write_text("\n".join(json.dumps({"Text": text}) for text in TEXTS[::-1]))
    return {"data": "notes.jsonl"}


def other_defaults(monkeypatch):
    monkeypatch.setattr(design.defaults, "_CLIP_NORM", 0.3)
    return {}


@pytest.mark.parametrize("change", [clutter, moved, reordered, other_defaults])
def test_the_same_command_on_the_same_records_and_weights_is_free(train, change, monkeypatch):
    weights, before = train(), spent()
    options = change(monkeypatch)
    assert (train(**options), spent()) == (weights, before)
    model = Path(options.get("out", "out"), "release/model")
    assert json.loads((model / "adapter_config.json").read_text())["base_model_name_or_path"] == options.get(
        "model", "base"
    )


def test_a_template_that_prints_the_date_reads_alike_on_another_day(tokenizer, monkeypatch):
    tokenizer.chat_template = "{{ strftime_now('%d %b') }}{% for m in messages %}{{ m.content }}{% endfor %}"
    encoded = []
    for zone in ("WEST+12", "EAST-14"):  # 26 hours apart
        with monkeypatch.context() as clock:
            clock.setenv("TZ", zone)
            time.tzset()
            encoded.append(encode([Chat((Message("assistant", "Hi"),))], tokenizer, 64)[0].ids.tolist())
    time.tzset()
    assert encoded[0] == encoded[1]
    assert "01 JanHi" in tokenizer.decode(encoded[0])


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"steps": 3}, "--steps"),
        ({"epsilon": 4}, "--epsilon"),
        ({"public_count": True}, "--public-count"),
        ({"max_length": 9}, "--max-length"),
        ({"data": TEXTS[1:]}, "the records"),
        ({"data": [*TEXTS, " "]}, "the records"),  # a row that teaches nothing
    ],
)
def test_a_new_charge_in_a_used_folder_is_explained_and_must_be_asked_for(train, options, cause):
    weights, before = train(), spent()
    with pytest.raises(LeakgaugeError, match=f"last run: {cause}. Nothing was spent.*--spend-again"):
        train(**options)
    assert spent() == before
    assert train(**options, spend_again=True) != weights
    assert (after := spent()) > before + 3
    assert (train(), spent()) == (weights, after)  # the first is still paid for


def test_more_text_with_another_seed_is_free_and_differs(synthesized):
    options, first = synthesized
    options = options | {"out": shutil.copytree(options["out"], "copy")}
    leakgauge.synthesize(**options)  # this test's ledger learns of the run
    before, result = spent(), leakgauge.synthesize(**options, seed=1)
    assert spent() == before
    assert result.synthetic.read_bytes() != first.synthetic.read_bytes()


def cut_short(path):
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])


def broken_weights(_):
    cut_short(Path("base/model.safetensors"))


def unknown_architecture(_):
    shutil.rmtree("base")
    tiny.model("mamba").save_pretrained("base")
    tiny.tokenizer().save_pretrained("base")


def cannot_be_saved(monkeypatch):
    monkeypatch.setattr(transformers.PreTrainedTokenizerBase, "save_pretrained", lambda *_: {}["missing"])


@pytest.mark.parametrize("command", [leakgauge.train, leakgauge.run, leakgauge.synthesize])
@pytest.mark.parametrize("fault", [broken_weights, unknown_architecture, cannot_be_saved])
def test_what_can_fail_without_the_data_fails_before_the_charge(train, command, fault, monkeypatch):
    fault(monkeypatch)
    with pytest.raises(LeakgaugeError, match=r"cannot load|LoRA does not fit|trial on public text"):
        command(TEXTS, model="base", max_length=8, steps=9)
    assert spent() == 0


def test_a_model_that_cannot_be_steered_is_refused_before_the_charge(model_folder, monkeypatch):
    monkeypatch.setattr("leakgauge.methods.synthesis.writer.continuations", None)
    with pytest.raises(LeakgaugeError, match="trial on public text"):
        leakgauge.synthesize(TEXTS, model=model_folder, encoder="none")
    assert spent() == 0


def test_a_wrong_classifier_is_refused_before_the_charge(model_folder):
    rows = [{"text": text, "y": "a"} for text in TEXTS]
    with pytest.raises(LeakgaugeError, match="cannot load the model 'gone'"):
        leakgauge.synthesize(rows, model=model_folder, label="y", classifier="gone", encoder="none")
    assert spent() == 0


def flip_a_byte(path):
    content = bytearray(path.read_bytes())
    content[-2] ^= 1
    path.write_bytes(content)


@pytest.mark.parametrize("damage", [cut_short, flip_a_byte, Path.unlink])
def test_every_damaged_stage_file_is_named_and_never_released_or_paid_for(train, damage):
    train()
    before, release = spent(), storage.digests(Path("out/release"))
    paths = [path for path in Path("out/private/stages").rglob("*") if path.is_file()]
    assert len(paths) > 15
    for path in paths:
        whole = path.read_bytes()
        damage(path)
        with pytest.raises(LeakgaugeError, match=f"{path.parts[3]}.* is damaged"):
            train(spend_again=True)
        path.write_bytes(whole)
    assert (spent(), storage.digests(Path("out/release"))) == (before, release)


@pytest.mark.parametrize("damage", [cut_short, flip_a_byte])
def test_a_damaged_checkpoint_is_named(train, damage, monkeypatch):
    def save_and_stop(*arguments, save=loop.checkpoint.save):
        save(*arguments)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(loop, "_CHECKPOINT_SECONDS", 0)
        patch.setattr(loop.checkpoint, "save", save_and_stop)
        train()
    damage(*Path("out/private/checkpoints").iterdir())
    with pytest.raises(LeakgaugeError, match=r"checkpoints.* is damaged"):
        train()


def test_a_lost_split_is_never_replaced_under_a_trained_model(finished):
    options = finished[0] | {"out": shutil.copytree(finished[0]["out"], "copy")}
    leakgauge.run(tiny.RECORDS, **options)
    shutil.rmtree(*Path("copy/private/stages").glob("split-*"))
    with pytest.raises(LeakgaugeError, match="'model 0' was drawn before"):
        leakgauge.run(tiny.RECORDS, **options)


def test_a_base_model_that_changes_during_a_run_is_refused_and_can_be_put_back(train, monkeypatch):
    real, whole = tuning.fit, Path("base/model.safetensors").read_bytes()

    def fit(gradients, plan, rate, label, *rest):
        if "epsilon" in label:
            Path("base/model.safetensors").unlink()
            tiny.model("llama-untied").save_pretrained("other")
            shutil.copy("other/model.safetensors", "base")
        return real(gradients, plan, rate, label, *rest)

    with monkeypatch.context() as patch, pytest.raises(LeakgaugeError, match="changed while the command ran"):
        patch.setattr(tuning, "fit", fit)
        train()
    assert not Path("out/release").exists()
    Path("base/model.safetensors").write_bytes(whole)
    before = spent()
    assert train()
    assert spent() == before


def test_a_rename_is_followed_by_a_sync_of_its_folder(monkeypatch):
    events, replace, sync = [], Path.replace, os.fsync
    monkeypatch.setattr(Path, "replace", lambda *paths: (events.append("rename"), replace(*paths)))
    monkeypatch.setattr(os, "fsync", lambda file: (events.append(os.fstat(file).st_ino), sync(file)))
    storage.write_text(Path("a"), "text")
    assert events == [Path("a").stat().st_ino, "rename", Path().stat().st_ino]


def test_nothing_is_spent_once_exact_figures_have_been_read():
    session = PrivateSession(None, None, {}, None, spend_again=True)
    session.confidential()
    with pytest.raises(RuntimeError, match="exact figures were read"):
        session.spend(queries.census(design.Spending()))
