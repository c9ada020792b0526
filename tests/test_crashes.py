"""After a kill, Ctrl-C, a full disk or a second command, the same command finishes within its plan."""

import os
import resource
import shutil
import signal
import socket
import sys
from itertools import count
from pathlib import Path

import crashes
import pytest

from leakgauge import cli
from leakgauge.session.folder import open_run
from leakgauge.session.ledger import Ledger


@pytest.fixture
def argv(model_folder):
    return crashes.job("train", model_folder, "job")


def at_rename(number, action):
    """Every stored result appears through a rename, so these are all the states that a crash can leave."""

    def prepare():
        calls = count()

        def watch(event, args):
            if event == "os.rename" and "partial/" not in str(args[1]) and next(calls) == number:
                action()

        sys.addaudithook(watch)

    return prepare


def kill():
    os.kill(os.getpid(), signal.SIGKILL)


def test_a_kill_before_each_write_in_turn_loses_nothing(argv):
    for number in count():
        shutil.rmtree("job/out", ignore_errors=True)
        shutil.rmtree("job/leakgauge", ignore_errors=True)
        if crashes.finish(crashes.start(argv, at_rename(number, kill))) != -signal.SIGKILL:
            break
        crashes.check_recovery(argv)
    assert number > 10


def test_the_recovery_check_catches_a_second_charge(argv):
    def charge_twice():
        real = Ledger.charge
        Ledger.charge = lambda self, own, *rest: [real(self, each, *rest) for each in (own, own + "x")]

    assert crashes.finish(crashes.start(argv)) == 0
    with pytest.raises(AssertionError, match="off the plan"):
        crashes.check_recovery(argv, charge_twice)


def test_ctrl_c_says_how_to_go_on(argv):
    assert crashes.finish(crashes.start(argv, at_rename(8, lambda: signal.raise_signal(signal.SIGINT)))) == 1
    assert "interrupted" in Path("job/log").read_text()
    crashes.check_recovery(argv)


def test_a_full_disk_is_named_and_leaves_nothing_half_written(argv):
    def fill():
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, 50_000))

    assert crashes.finish(crashes.start(argv, fill)) == 1
    assert "make room" in Path("job/log").read_text()
    assert not [path for path in Path("job/out").rglob("*") if path.is_file() and "partial" in str(path)]
    crashes.check_recovery(argv)


def test_a_second_command_is_turned_away_and_spends_nothing(argv):
    with open_run(Path("job/out")):
        assert crashes.finish(crashes.start(argv)) == 1
    assert "another leakgauge command" in Path("job/log").read_text()
    assert not crashes.charges("job")
    assert 0 in list(map(crashes.finish, [crashes.start(argv), crashes.start(argv)]))
    crashes.check_recovery(argv)


def test_a_local_model_needs_no_network(model_folder, monkeypatch):
    tried = []
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", False)
    monkeypatch.setattr(socket, "getaddrinfo", lambda *args, **_: tried.append(args) or [])
    monkeypatch.setattr(socket.socket, "connect", lambda _, address: tried.append(address))
    assert cli.main(
        [word.replace("full", "lora") for word in crashes.job("synthesize", model_folder, "job")]
    ) in (0, 3, 4)
    assert not tried
