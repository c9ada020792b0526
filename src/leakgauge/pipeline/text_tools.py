"""The models that a text audit may use: a sentence encoder, and the attacker's own fine-tune."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from safetensors.numpy import load_file, save_file

from leakgauge.auditing.text.echo import Embed
from leakgauge.errors import LeakgaugeError
from leakgauge.lm.encode import encode
from leakgauge.lm.stats import Passes
from leakgauge.settings import ENCODER, Settings
from leakgauge.store import RunFolder
from leakgauge.training.defaults import ORDINARY_BATCH_SIZE
from leakgauge.training.recipe import Ordinary, Recipe


@dataclass(frozen=True)
class Tools:
    folder: RunFolder
    settings: Settings
    embed: Embed | None
    notes: tuple[str, ...]

    def imitate(self, corpus: Sequence[str], texts: Sequence[str], paired: bool) -> Passes:
        """How a model that is tuned on the corpus, for one epoch, reads the texts."""
        from leakgauge.pipeline import prepare, stages

        settings, setup = self.settings, prepare.open_setup(self.settings)
        learned, read = (
            encode(each, setup.base.tokenizer, setup.max_length, settings.max_chunks)
            for each in (corpus, texts)
        )
        plan = Ordinary(ORDINARY_BATCH_SIZE, math.ceil(len(corpus) / ORDINARY_BATCH_SIZE), settings.seed)
        recipe, units = Recipe(plan, None, settings.rank, settings.seed), [[example] for example in learned]
        stage = stages.unreleased(self.folder, setup, "imitation", units, recipe, {"records": read}, paired)
        return stages.read_passes(stage, "records")


def open_tools(folder: RunFolder, settings: Settings, by_default: bool) -> Tools:
    """An encoder that was not asked for may be out of reach, as it is offline. It decides nothing."""
    name = settings.encoder or (ENCODER if by_default else "none")
    if name == "none":
        return Tools(
            folder, settings, None, ("Embeddings were not compared; --encoder names a model for that.",)
        )
    from leakgauge.lm import embed
    from leakgauge.lm.load import choose_device

    try:
        encoder = embed.load_encoder(name, choose_device(settings.device))
    except LeakgaugeError as error:
        if settings.encoder:
            raise
        return Tools(folder, settings, None, (f"Embeddings were not compared: {error}",))

    def stored(texts: Sequence[str]) -> NDArray[np.float32]:
        def build(stage: Path) -> None:
            save_file({"vectors": embed.embed(encoder, texts)}, stage / "vectors.safetensors")

        stage = folder.stage("embeddings", (encoder.revision, list(texts)), build)
        return load_file(stage / "vectors.safetensors")["vectors"]

    return Tools(folder, settings, stored, ())
