import os
from pathlib import Path

from leakgauge.release.verify import check_release
from leakgauge.reporting.results import VerifyResult
from leakgauge.session.folder import is_run_folder

ARGUMENTS = ("release", "--fingerprint")


def verify(release: str | os.PathLike[str], fingerprint: str | None = None) -> VerifyResult:
    """Check a release's digests and recompute its epsilon. A run folder stands for its release."""
    root = Path(release, "release") if is_run_folder(Path(release)) else Path(release)
    return VerifyResult(**vars(check_release(root, fingerprint)))
