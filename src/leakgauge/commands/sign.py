import os
from pathlib import Path

from leakgauge.errors import UsageError
from leakgauge.release.signature import SIGNATURE, sign_manifest
from leakgauge.release.verify import release_folder, sound_release
from leakgauge.reporting.results import SignResult

ARGUMENTS = ("release", "--key")


def sign(release: str | os.PathLike[str], key: str | os.PathLike[str] | None = None) -> SignResult:
    """Sign a release that verifies. `key` is your private SSH key."""
    if not key:
        raise UsageError("give your private SSH key with --key; `ssh-keygen -t ed25519` makes one")
    root = release_folder(Path(release))
    fingerprint = sound_release(root).fingerprint
    return SignResult(root / SIGNATURE, sign_manifest(root, Path(key)).key, fingerprint)
