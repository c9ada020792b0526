"""Synthetic records from noised statistics. Nothing here sees a private record, so none can filter them."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache, partial

import numpy as np
import torch

from leakgauge import progress, storage
from leakgauge.data.labelled import Labelled, missing_part, unflatten
from leakgauge.data.records import Shape
from leakgauge.errors import LeakgaugeError
from leakgauge.methods.generation import shares
from leakgauge.methods.scoring import Tuned
from leakgauge.methods.setup import Setup
from leakgauge.methods.synthesis import table
from leakgauge.methods.synthesis.features import LENGTH_EDGES, Ints
from leakgauge.methods.synthesis.naming import Naming
from leakgauge.methods.synthesis.pool import Pool
from leakgauge.methods.synthesis.statistics import Reader, Statistics
from leakgauge.methods.synthesis.steering import SteeredBatch, Steering
from leakgauge.methods.synthesis.voice import Voice
from leakgauge.models.adapters import load_tuned
from leakgauge.models.batching import micro_batches
from leakgauge.models.draw import Decoding, draw
from leakgauge.models.generate import cache_tokens, continuations
from leakgauge.models.products import fastest_products
from leakgauge.models.types import Model
from leakgauge.session.folder import Key, RunFolder

_WARM_UP, _WARM_UP_TOKENS = (40, 40, 60, 80), 32  # rounds that only fit the biases
_FIRST_ROUND, _LARGEST_ROUND = 120, 1000
_SPARE_TOKENS, _LEAST_POOL, _MOST_POOL = 40_000, 1.1, 3  # written beyond what is asked for, to choose from
_SHARED_TOPIC = 0.5  # more would fill the text with the most general words of its field
_ATTEMPTS = 50


@dataclass(frozen=True)
class Written:
    records: list[Labelled]
    codes: list[list[int]]  # of each record's released columns


@dataclass(frozen=True)
class Generator:
    setup: Setup
    voice: Voice
    reader: Reader
    shape: Shape
    decoding: Decoding
    statistics: Statistics
    tuned: Tuned | None
    key: Key  # what the above depend on

    def written(self, folder: RunFolder, count: int, seed: int) -> Written:
        key: Key = {**self.key, "count": count, "seed": seed}
        return folder.value(
            "corpus", key, Written, partial(write, self, count, int(storage.digest(seed)[:15], 16))
        )


def pool_size(count: int, tokens: float, chooses: bool) -> float:
    """Samples for each record that is asked for. `tokens` is a record's mean length."""
    return min(max(1 + _SPARE_TOKENS / (count * tokens), _LEAST_POOL), _MOST_POOL) if chooses else 1


@torch.inference_mode()
def write(generator: Generator, count: int, seed: int) -> Written:
    setup, domain, random = generator.setup, generator.statistics.domain, np.random.default_rng(seed)
    if domain.columns:
        kinds, wanted = np.unique(
            table.sample_rows(domain.marginals, domain.sizes, count, seed), axis=0, return_counts=True
        )
    else:
        kinds, wanted = (
            np.arange(len(domain.labels))[:, None],
            np.array(list(shares(domain.labels, count).values())),
        )
    wording, pool = generator.statistics.wording, Pool(generator.statistics, generator.reader, wanted, random)
    length = float(wording.shares[: len(domain.labels)] @ wording.lengths @ LENGTH_EDGES)
    goal = wanted * pool_size(count, length, pool.chooses)
    total = int(np.ceil(goal).sum())
    model = (
        load_tuned(setup.base, generator.tuned.name, setup.device) if generator.tuned else setup.load_base()
    )
    writer, size = _Writer(generator, model, random), _FIRST_ROUND
    with fastest_products(model), progress.bar("writing", total, "text") as bar:

        def add(drawn: Ints) -> None:
            pool.add(drawn, *writer.round(kinds[drawn], setup.max_length))
            bar.update(min(int(pool.drawn.sum()), total) - bar.n)

        for rows in _WARM_UP:
            writer.round(kinds[random.choice(len(kinds), rows, p=wanted / count)], _WARM_UP_TOKENS)
        while (left := total - int(pool.drawn.sum())) > 0:
            add(pool.needed(goal, left if left < 1.3 * size else size))
            size = min(2 * size, _LARGEST_ROUND)
        for attempt in range(_ATTEMPTS):
            chosen, missing = pool.choice(repeats=attempt >= 2)
            if not missing.any():
                break
            again = np.repeat(np.arange(len(kinds)), missing + (missing > 0) * pool.chooses)
            for part in np.array_split(again, -(-len(again) // _LARGEST_ROUND)):
                add(part)
        else:
            raise LeakgaugeError("the model keeps writing blank records; raise --temperature or --top-p")
    labels = list(domain.labels)
    return Written(
        [Labelled(text, labels[kinds[kind, 0]]) for text, kind in chosen],
        [kinds[kind, 1:].tolist() for _, kind in chosen],
    )


def rehearse(generator: Generator) -> None:
    """Two short samples, so that a model which cannot be steered fails before any charge."""
    with torch.inference_mode():
        _Writer(generator, generator.setup.load_base(), np.random.default_rng(0)).round(
            np.zeros((2, 1), np.int64), 2
        )


def _topics(generator: Generator, device: torch.device) -> torch.Tensor | None:
    """Biases towards the words that lie near each label's records. They reach those too rare to count."""
    meaning, lexicon = generator.statistics.meaning, generator.reader.lexicon
    if not (meaning and lexicon):
        return None
    own, shared = (lexicon.affinities(each, lexicon.starts) for each in (meaning.means, meaning.centre[None]))
    lengths = np.linalg.norm(meaning.means, axis=1)  # a mean is the shorter, the more of it is noise
    biases = (own * lengths / (lengths.max() + 1e-9) + _SHARED_TOPIC * shared).clip(-2, 3)
    topics = torch.zeros(generator.reader.vocabulary, biases.shape[1])
    topics[lexicon.starts] = torch.from_numpy(biases - np.log(np.exp(biases).mean(0))).float()
    return topics.to(device)


class _Writer:
    def __init__(self, generator: Generator, model: Model, random: np.random.Generator) -> None:
        self._generator, self._model, self._random = generator, model, random
        voice, domain = generator.voice, generator.statistics.domain
        column_of = np.repeat(np.arange(len(domain.sizes)), domain.sizes)
        self._steering = Steering(
            generator.statistics.wording, column_of, voice, _topics(generator, model.device)
        )
        self._naming = Naming(domain, generator.statistics.wording, voice)
        self._prompt = cache(lambda *codes: voice.prompt(*domain.words(codes)))
        coins = torch.Generator(model.device).manual_seed(int(random.integers(2**62)))
        self._draw = partial(draw, decoding=generator.decoding, generator=coins)

    def round(self, codes: Ints, longest: int) -> tuple[list[str], list[Ints]]:
        """A text for each row of codes, blank if it is of no use; and its tokens."""
        generator, random = self._generator, self._random
        running = generator.statistics.wording.lengths[codes[:, 0], :-1].cumsum(1)
        bins = (running < random.random((len(codes), 1)) * running[:, -1:]).sum(1)
        lengths = random.integers(LENGTH_EDGES[bins], LENGTH_EDGES[bins + 1]).clip(max=longest)
        prompts = [self._prompt(*row) for row in codes.tolist()]
        tokens = self._continued(prompts, codes, lengths, observed=True)
        self._steering.refit()
        texts = generator.voice.texts(tokens)
        # A sample that stopped before its completion, or before the assistant's turn, is given that part.
        if short := [row for row, text in enumerate(texts) if missing_part(text, generator.shape)]:
            marks = [missing_part(texts[row], generator.shape) for row in short]
            starts = [
                generator.voice.prompt_with(prompts[row], texts[row] + mark)
                for row, mark in zip(short, marks, strict=True)
            ]
            rests = self._continued(starts, codes[short], lengths[short] // 2 + 1, observed=False)
            for row, mark, rest in zip(short, marks, generator.voice.decode(rests), strict=True):
                texts[row] += mark + rest
        return [text if unflatten(text, generator.shape) else "" for text in texts], tokens

    def _continued(
        self, prompts: Sequence[list[int]], codes: Ints, lengths: Ints, observed: bool
    ) -> list[Ints]:
        conditions, room = (
            self._generator.statistics.domain.conditions(codes),
            self._generator.setup.max_length,
        )
        limits, tokens = (1.5 * lengths).astype(np.int64) + 8, dict[int, Ints]()
        for rows in micro_batches((limits + max(map(len, prompts))).tolist(), cache_tokens(self._model)):
            own = [prompts[row] for row in rows]
            owed = self._naming.drawn(conditions[rows, : None if observed else 1], self._random)
            batch = SteeredBatch(self._steering, conditions[rows], lengths[rows], self._draw, owed)
            limit = min(int(limits[rows].max()), room - max(map(len, own)))
            drawn = [
                np.array(each, np.int64)
                for each in continuations(self._model, own, limit, self._steering.end, batch)
            ]
            if observed:
                batch.finish(drawn)
                self._naming.observe(drawn)
            tokens |= dict(zip(rows, drawn, strict=True))
        return [tokens[row] for row in range(len(prompts))]
