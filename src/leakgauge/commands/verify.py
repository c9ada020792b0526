import os
from pathlib import Path

from leakgauge.release.verify import check_release, release_folder
from leakgauge.reporting.results import VerifyResult

ARGUMENTS = ("release", "--fingerprint", "--key")


def verify(
    release: str | os.PathLike[str], fingerprint: str | None = None, key: str | os.PathLike[str] | None = None
) -> VerifyResult:
    """Check a release's files and signature, and recompute its epsilon. `key` is the signer's public key."""
    public = None if key is None else Path(key)
    return VerifyResult(**vars(check_release(release_folder(Path(release)), fingerprint, public)))
