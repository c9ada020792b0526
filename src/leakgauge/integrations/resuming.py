"""A script's checkpoints. Its callbacks see every step, so one that is lost and taken again counts twice."""

from pathlib import Path
from typing import Any

from transformers.trainer_utils import get_last_checkpoint

from leakgauge import storage
from leakgauge.errors import LeakgaugeError
from leakgauge.progress import log
from leakgauge.session.folder import RunFolder

_MARK = "leakgauge-run.txt"  # in a checkpoint, with the name of its training


class StepCount:
    """Of the steps that one training has taken, in any process."""

    def __init__(self, folder: RunFolder, stage: Path) -> None:
        self._training, self._path = stage.name, folder.private / f"steps-{stage.name}.json"
        self.taken = storage.read_json(self._path, int) if self._path.exists() else 0

    def take(self) -> None:
        self.taken += 1
        storage.write_json(self._path, self.taken)

    def close(self) -> None:
        """Once the model is stored. To draw it again is a new charge, with all its steps."""
        self._path.unlink(missing_ok=True)

    def mark(self, checkpoint: str) -> None:
        Path(checkpoint, _MARK).write_text(self._training)

    def resume(self, named: str | None, output_dir: Any) -> tuple[str | None, int]:
        """The checkpoint to go on from, and its steps. Unless one is named, it is the last."""
        path, done = named or (get_last_checkpoint(output_dir) if self.taken else None), 0
        state, mark = Path(path or "", "trainer_state.json"), Path(path or "", _MARK)
        if path and state.is_file() and mark.is_file() and mark.read_text() == self._training:
            done = storage.read_json(state, dict[str, Any])["global_step"]
            self.taken = max(self.taken, done)
        elif named:
            raise _foreign(named)
        if self.taken > done:
            log.warning(
                "%d step(s) were lost. They count, so training ends that much sooner.", self.taken - done
            )
        return str(path) if done else None, done


def is_checkpoint(path: str | Path) -> bool:
    return Path(path, _MARK).is_file()


def named_checkpoint(resume: object) -> str | None:
    """Refuses one from other training at once, before any charge."""
    if not isinstance(resume, str | Path):
        return None
    if not is_checkpoint(resume):
        raise _foreign(resume)
    return str(resume)


def _foreign(path: str | Path) -> LeakgaugeError:
    return LeakgaugeError(
        f"{path} is not a checkpoint of this private run, so no guarantee covers its weights"
    )
