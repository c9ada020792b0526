"""A release's signature: OpenSSH's format, on the manifest, made and checked by `ssh-keygen`."""

import subprocess
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from leakgauge import storage
from leakgauge.errors import LeakgaugeError
from leakgauge.release.evidence import MANIFEST

SIGNATURE = f"{MANIFEST}.sig"
_NAMESPACE = ("-n", "leakgauge")  # so that a signature for another purpose does not count


@dataclass(frozen=True)
class Signature:
    status: Literal["unsigned", "broken", "not compared", "another key", "trusted"]
    key: str | None = None  # the fingerprint of the key that signed


def sign_manifest(root: Path, key: Path) -> Signature:
    """`ssh-keygen` asks for any passphrase itself, and may use an agent or a hardware key."""
    signed = _ssh_keygen("-Y", "sign", "-f", key.resolve(), *_NAMESPACE, given=(root / MANIFEST).read_bytes())
    if signed.returncode:
        reason = " ".join(signed.stderr.decode(errors="replace").split())
        raise LeakgaugeError(f"cannot sign with {key} ({reason}); `ssh-keygen -t ed25519` makes a key")
    storage.write_whole(root / SIGNATURE, lambda partial: partial.write_bytes(signed.stdout))
    return check_signature(root, None)


def check_signature(root: Path, public_key: Path | None) -> Signature:
    signer = _allowed_signer(public_key) if public_key else None
    if not ((root / SIGNATURE).is_file() and (root / MANIFEST).is_file()):
        return Signature("unsigned")
    signed, manifest = (*_NAMESPACE, "-s", (root / SIGNATURE).resolve()), (root / MANIFEST).read_bytes()
    if (checked := _ssh_keygen("-Y", "check-novalidate", *signed, given=manifest)).returncode:
        return Signature("broken")
    key = checked.stdout.decode().split()[-1]
    if not signer:
        return Signature("not compared", key)
    with tempfile.TemporaryDirectory() as folder:
        (signers := Path(folder, "allowed_signers")).write_text(signer, "utf-8")
        other = _ssh_keygen(
            "-Y", "verify", "-f", signers, "-I", "operator", *signed, given=manifest
        ).returncode
    return Signature("another key" if other else "trusted", key)


def _allowed_signer(public_key: Path) -> str:
    words = public_key.read_text("utf-8-sig", "replace").split()
    if (
        not words
        or words[0].startswith("-")
        or _ssh_keygen("-l", "-f", "-", given=" ".join(words[:2]).encode()).returncode
    ):
        raise LeakgaugeError(
            f"{public_key} is not an SSH public key; give the signer's file that ends in .pub"
        )
    return f"operator {words[0]} {words[1]}\n"


def _ssh_keygen(*arguments: str | Path, given: bytes) -> subprocess.CompletedProcess[bytes]:
    try:
        return subprocess.run(["ssh-keygen", *arguments], input=given, capture_output=True)
    except FileNotFoundError:
        raise LeakgaugeError("signatures need the program ssh-keygen; install OpenSSH's client") from None
