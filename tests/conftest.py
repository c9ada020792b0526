import csv
import json
import os
import tempfile

os.environ.update(HF_HUB_OFFLINE="1", HF_HUB_CACHE=os.path.join(os.path.dirname(__file__), "no-models"))  # noqa: PTH118, PTH120

os.environ["HF_DATASETS_CACHE"] = tempfile.mkdtemp()

import pytest
import tiny
import torch
from hypothesis import settings

import leakgauge
from leakgauge.methods import checks, setup
from leakgauge.session.folder import RunFolder

torch.set_num_threads(1)  # the models are too small to share out
settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=40)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def model_folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tiny-llama")
    tiny.model("llama").save_pretrained(folder)
    tiny.tokenizer().save_pretrained(folder)
    return folder


@pytest.fixture(scope="session")
def finished(model_folder, tmp_path_factory):
    options = tiny.QUICK | {
        "model": model_folder,
        "text": "<b>note</b>",
        "ladder": (8, 2),
        "max_advantage": 0.5,
    }
    options |= {"out": tmp_path_factory.mktemp("run"), "purpose": tiny.MARKUP}
    return options, leakgauge.run(tiny.RECORDS, **options)


@pytest.fixture(scope="session")
def synthesized(model_folder, tmp_path_factory):
    """One record holds the secret in its text and as its label; every id and the file's name hold it."""
    data = tmp_path_factory.mktemp("data") / f"{tiny.SECRET}.csv"
    rows = [
        (f"{tiny.SECRET}{i}", "b" if i % 3 else tiny.MARKUP, text)
        for i, text in enumerate(tiny.about([bool(i % 3) for i in range(900)]))
    ]
    with data.open("w", newline="") as file:
        csv.writer(file, delimiter=";").writerows([("id", "<i>Ward</i>", "Note"), (tiny.SECRET,) * 3, *rows])
    options = tiny.QUICK | {
        "data": data,
        "model": model_folder,
        "encoder": model_folder,
        "label": "<i>ward</i>",
    }
    options |= {"user": "id", "ladder": [8], "max_advantage": 0.5, "max_length": 36, "count": 60, "probes": 0}
    options |= {"out": tmp_path_factory.mktemp("synthesis"), "no_baseline": True, "canary_count": 100}
    return options, leakgauge.synthesize(**options)


@pytest.fixture(scope="session")
def encoder_folder(tmp_path_factory):
    return tiny.save_encoder("bert", tmp_path_factory.mktemp("tiny-bert"))


@pytest.fixture(scope="session")
def classified(encoder_folder, tmp_path_factory):
    """One record has the secret as its text and as its label."""
    tested = tmp_path_factory.mktemp("data") / "tested.json"
    tested.write_text(json.dumps(tiny.tickets(200, seed=5)))
    options = {"data": [*tiny.tickets(900), {"text": tiny.SECRET, "queue": tiny.SECRET}], "eval": tested}
    options |= {"model": encoder_folder, "task": "classify", "label": "queue", "steps": 3, "batch_size": 64}
    options |= {"ladder": [6], "holdout": 0.5, "max_advantage": 0.5, "canary_count": 100}
    options |= {"out": tmp_path_factory.mktemp("classifier")}
    return options, leakgauge.run(**options)


@pytest.fixture
def shared_control(tmp_path_factory, monkeypatch):
    """The positive control depends on the model alone, so tests of other things train it only once."""
    real, folder = checks.positive_control, RunFolder(tmp_path_factory.getbasetemp() / "control")
    folder.private.mkdir(parents=True, exist_ok=True)
    monkeypatch.setattr(checks, "positive_control", lambda _, own: real(folder, own))


@pytest.fixture(autouse=True)
def _no_timing(monkeypatch):
    """A timing of so small a model could come out either way."""
    monkeypatch.setattr(setup, "has_bf16", lambda _: False)


@pytest.fixture(autouse=True)
def _no_rehearsal(request, monkeypatch):
    """Tests that watch or break a training would see the rehearsal's first."""
    if not request.node.get_closest_marker("rehearsed"):
        monkeypatch.setattr(checks, "rehearse", lambda *_: None)


@pytest.fixture
def tokenizer(model_folder):
    from leakgauge.models.base import open_base

    return open_base(str(model_folder)).tokenizer


@pytest.fixture(autouse=True)
def _scratch_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="session", autouse=True)
def _keep_out_of_the_real_ledger(tmp_path_factory):
    os.environ["XDG_STATE_HOME"] = str(tmp_path_factory.mktemp("state"))


@pytest.fixture(autouse=True)
def state(tmp_path_factory, monkeypatch):
    """Each test's own, empty ledger folder."""
    home = tmp_path_factory.mktemp("state")
    monkeypatch.setenv("XDG_STATE_HOME", str(home))
    return home / "leakgauge"


@pytest.fixture
def onednn(monkeypatch):
    """Training's products take oneDNN, as on a processor where it wins."""
    if not torch.backends.mkldnn.is_available():
        pytest.skip("PyTorch was built without oneDNN")
    tiny.through_onednn(monkeypatch)
