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
from leakgauge.models.encode import encode
from leakgauge.models.stats import Passes
from leakgauge.options import ENCODER, TextAttacks
from leakgauge.session.folder import RunFolder
from leakgauge.training.defaults import ORDINARY_BATCH_SIZE
from leakgauge.training.recipe import Ordinary, Recipe


@dataclass(frozen=True)
class Tools:
    folder: RunFolder
    options: TextAttacks
    embed: Embed | None
    notes: tuple[str, ...]
    encoder: str | None = None  # its revision

    def imitate(self, corpus: Sequence[str], texts: Sequence[str], paired: bool) -> Passes:
        """How a model that is tuned on the corpus, for one epoch, reads the texts."""
        from leakgauge.methods import scoring
        from leakgauge.methods.setup import open_setup

        options, setup = self.options, open_setup(self.options)
        learned, read = (
            encode(each, setup.base.tokenizer, setup.max_length, options.max_chunks)
            for each in (corpus, texts)
        )
        plan = Ordinary(ORDINARY_BATCH_SIZE, math.ceil(len(corpus) / ORDINARY_BATCH_SIZE), options.seed)
        recipe, units = Recipe(plan, None, options.rank, options.seed), [[example] for example in learned]
        stage = scoring.unreleased(self.folder, setup, "imitation", units, recipe, {"records": read}, paired)
        return scoring.read_passes(stage)


def open_tools(folder: RunFolder, options: TextAttacks, by_default: bool) -> Tools:
    """An encoder that was not asked for may be out of reach, as it is offline."""
    name = options.encoder or (ENCODER if by_default else "none")
    if name == "none":
        return Tools(
            folder, options, None, ("Embeddings were not compared; --encoder names a model for that.",)
        )
    from leakgauge.models import embed
    from leakgauge.models.load import choose_device

    try:
        encoder = embed.load_encoder(name, choose_device(options.device))
    except LeakgaugeError as error:
        if options.encoder:
            raise
        return Tools(folder, options, None, (f"Embeddings were not used: {error}",))

    known: dict[str, NDArray[np.float32]] = {}

    def stored(texts: Sequence[str]) -> NDArray[np.float32]:
        def build(stage: Path) -> None:
            save_file({"vectors": embed.embed(encoder, new)}, stage / "vectors.safetensors")

        if new := sorted(set(texts) - known.keys()):
            stage = folder.stage("vectors", {"encoder": encoder.revision, "texts": new}, build)
            known.update(zip(new, load_file(stage / "vectors.safetensors")["vectors"], strict=True))
        return np.array([known[text] for text in texts], np.float32).reshape(len(texts), -1 if texts else 0)

    return Tools(folder, options, stored, (), encoder.revision)
