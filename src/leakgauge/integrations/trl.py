"""TRL's SFTTrainer, made private."""

from leakgauge.errors import LeakgaugeError
from leakgauge.integrations.trainer import PrivateTrainer

try:
    from trl import SFTTrainer
except ImportError as error:
    raise LeakgaugeError("PrivateSFTTrainer needs the library TRL: pip install 'leakgauge[trl]'") from error


class PrivateSFTTrainer(PrivateTrainer, SFTTrainer):  # type: ignore[misc]
    """TRL prepares each record and any adapter, and PrivateTrainer trains."""

    def _send_telemetry(self) -> None:
        """TRL would report each trainer to its makers."""
