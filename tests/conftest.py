import os

os.environ["HF_HUB_OFFLINE"] = "1"

import pytest
import tiny
import torch
from hypothesis import settings

torch.set_num_threads(1)  # the models are too small to share out
settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=40)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def model_folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tiny-llama")
    tiny.model("llama").save_pretrained(folder)
    tiny.tokenizer().save_pretrained(folder)
    return folder


@pytest.fixture
def tokenizer(model_folder):
    from leakgauge.lm.load import open_base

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
