"""The Echo game: the canaries, and which of them the target and each reference generator train on."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from leakgauge import storage
from leakgauge.data.labelled import Labelled
from leakgauge.errors import LeakgaugeError
from leakgauge.options import Planting

ARTIFICIAL_LABEL = "canary"
_WORDS, _LEAST_WORDS, _LEAST_COUNT = 50, 4, 100


@dataclass(frozen=True)
class Game:
    kind: str
    words: int
    real_words: int  # a record that opens with a canary's first so many words leaves the data
    repeats: int
    canaries: list[Labelled]
    trained: list[list[bool]]  # the target's canaries, then each reference's
    inputs: str  # a digest of all that was asked for
    format_version: int = storage.FORMAT_VERSION

    def kept(self, records: Sequence[Labelled]) -> list[bool]:
        size = self.real_words
        taken = {tuple(canary.text.split()[:size]) for canary in self.canaries} if size else set()
        return [tuple(record.text.split(maxsplit=size)[:size]) not in taken for record in records]


@dataclass(frozen=True)
class Outline:
    """All of a game that needs no model. Each start is a canary's real words, if any, and its label."""

    count: int
    words: int
    real_words: int
    starts: list[Labelled]


def outline(records: Sequence[Labelled], options: Planting, or_fewer: bool = False) -> Outline:
    """With `or_fewer`, records that are too few get as many canaries as they allow."""
    given = options.given("canary_count")
    count = options.canary_count if given else min(options.canary_count, max(len(records) // 4, _LEAST_COUNT))
    lengths = sorted((len(record.text.split(maxsplit=_WORDS)) for record in records), reverse=True)
    # The longest that leaves twice as many records to choose from as there are canaries.
    allowed = min(max(lengths[min(2 * count, len(lengths)) - 1], _LEAST_WORDS), _WORDS)
    words = options.canary_words or (_WORDS if options.canary_kind == "synthetic" else allowed)
    real = {"synthetic": 0, "prefix": options.prefix_words or round(0.6 * words)}.get(
        options.canary_kind, words
    )
    if options.canary_kind == "prefix" and real >= words:
        raise LeakgaugeError(f"--prefix-words must be below a canary's {words} words; see --canary-words")
    if real:
        starts = openings(records, real, options.seed)
    else:
        drawn = np.random.default_rng(options.seed).integers(len(records), size=4 * count)
        starts = [Labelled("", records[index].label) for index in drawn.tolist()]
    most = min(len(starts), len(records) // 2) if real else count
    if or_fewer and most > 1:
        count = min(count, most)
    if count > most:
        raise LeakgaugeError(
            f"{count:,} canaries need as many distinct records of {real} words, and {2 * count:,} records "
            f"in all; there are {len(starts):,} and {len(records):,}. Lower --canary-count or "
            "--canary-words, or give --canary-kind synthetic"
        )
    if options.canary_label == "artificial":
        starts = [Labelled(start.text, ARTIFICIAL_LABEL) for start in starts]
    return Outline(count, words, real, starts)


def openings(records: Sequence[Labelled], words: int, seed: int) -> list[Labelled]:
    """The distinct first `words` words of the records that have so many, in random order."""
    labels = {}
    for index in np.random.default_rng(seed).permutation(len(records)).tolist():
        if len(own := records[index].text.split(maxsplit=words)[:words]) == words:
            labels[" ".join(own)] = records[index].label
    return [Labelled(text, label) for text, label in labels.items()]


def game_inputs(planned: Outline, options: Planting) -> str:
    sampled = options.model, options.canary_perplexity, options.template, options.seed
    return storage.digest(
        planned, options.copies, options.reference_models, planned.real_words < planned.words and sampled
    )


def new_game(planned: Outline, options: Planting, inputs: str) -> Game:
    from leakgauge.privacy.randomness import SecretStream

    canaries = planned.starts[: planned.count]
    if planned.real_words < planned.words:
        from leakgauge.auditing.text.canaries import at_perplexity
        from leakgauge.methods.setup import open_setup

        setup = open_setup(options)
        wanted = planned.count, planned.words, options.canary_perplexity
        canaries = at_perplexity(
            setup.load_base(), setup.base, planned.starts, *wanted, options.template, options.seed
        )
    stream = SecretStream()
    halves = [stream.words(planned.count).argsort() % 2 == 0 for _ in range(options.reference_models // 2)]
    trained = [stream.coins(planned.count, 0.5), *(side for half in halves for side in (half, ~half))]
    kind = "real" if options.canary_kind == "auto" else options.canary_kind
    rows = [side.tolist() for side in trained]
    return Game(kind, planned.words, planned.real_words, options.copies, canaries, rows, inputs)


def read_game(root: Path) -> Game:
    path = root / "private" / "echo" / "game.json"
    if not path.is_file():
        raise LeakgaugeError(f"{root} is not a folder that `leakgauge plant --echo` wrote")
    return storage.read_versioned(path, Game)
