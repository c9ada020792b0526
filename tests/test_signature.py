import shutil
import subprocess
from pathlib import Path

import pytest
import tiny
from test_release import reseal

import leakgauge
from leakgauge import LeakgaugeError, cli

pytestmark = pytest.mark.skipif(not shutil.which("ssh-keygen"), reason="OpenSSH is not installed")


@pytest.fixture
def release(finished):
    for name in ("operator", "other"):
        subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", name], check=True)
    return shutil.copytree(finished[1].release, Path("r"))


def outcome(key=None):
    result = leakgauge.verify("r", key=key)
    return result.verdict, result.signature.status


def test_verify_says_whether_a_release_is_unsigned_signed_or_signed_by_another_key(release, capsys):
    assert (outcome(), outcome("operator.pub")) == (("pass", "unsigned"), ("fail", "unsigned"))
    before = leakgauge.verify("r").fingerprint
    assert cli.main(["sign", "r", "--key", "operator"]) == 0
    assert [outcome(key) for key in (None, "operator.pub", "other.pub")] == [
        ("pass", "not compared"),
        ("pass", "trusted"),
        ("fail", "another key"),
    ]
    assert cli.main(["verify", "r", "--key", "other.pub", "--fingerprint", before]) == 3
    assert "signed by another key" in capsys.readouterr().out


def test_a_new_manifest_breaks_the_signature_and_a_changed_file_is_not_signed(release):
    leakgauge.sign("r", "operator")
    (release / "notes.txt").write_text("added")
    assert outcome("operator.pub") == ("fail", "trusted")
    with pytest.raises(LeakgaugeError, match="does not verify"):
        leakgauge.sign("r", "operator")
    reseal(release)
    assert outcome() == outcome("operator.pub") == ("fail", "broken")


def test_a_signature_for_another_purpose_or_a_wrong_kind_of_key_is_refused(release):
    subprocess.run(
        ["ssh-keygen", "-q", "-Y", "sign", "-n", "git", "-f", "operator", "r/manifest.json"], check=True
    )
    assert outcome("operator.pub") == ("fail", "broken")
    with pytest.raises(LeakgaugeError, match="not an SSH public key"):
        outcome("operator")
    (release / "manifest.json.sig").unlink()
    with pytest.raises(LeakgaugeError, match="cannot sign"):
        leakgauge.sign("r", "missing")


def test_a_repeat_keeps_the_signature(release, model_folder):
    options = {"model": model_folder, "steps": 1, "max_length": 8, "out": "run", "operator": "Ward 3"}
    leakgauge.train(tiny.RECORDS[:30], **options)
    leakgauge.sign("run", "operator")
    leakgauge.train(tiny.RECORDS[:30], **options)
    assert leakgauge.verify("run", key="operator.pub").verdict == "pass"
