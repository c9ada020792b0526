"""The parts of The Canary's Echo (Meeus et al. 2025) that need a model: sampling and scoring canaries."""

import math
from collections.abc import Sequence
from itertools import cycle, islice

import numpy as np
from torch import Tensor

from leakgauge import progress
from leakgauge.data.labelled import Labelled
from leakgauge.errors import LeakgaugeError
from leakgauge.models.base import Base
from leakgauge.models.draw import Decoding
from leakgauge.models.encode import Example, encode
from leakgauge.models.generate import sample
from leakgauge.models.score import score
from leakgauge.models.types import Model
from leakgauge.privacy.gauges import Scores

BAND = 0.1  # either side of the target perplexity
TRIES = 100  # samples for each canary, at most
_BATCH, _PATIENCE = 128, 10
_ALIKE = 0.8  # Jaccard similarity from which two canaries would echo for each other


def likelihoods(model: Model, canaries: Sequence[Example]) -> Scores:
    """The model's own signal: the log-probability of each whole canary, at the paper's temperature of 2."""
    with model.get_output_embeddings().register_forward_hook(_halved):
        stats = score(model, canaries, "scoring canaries")
    return stats.sum(stats.log_prob)


def _halved(_: object, __: object, logits: Tensor) -> Tensor:
    return logits.div_(2)


def at_perplexity(
    model: Model,
    base: Base,
    starts: Sequence[Labelled],
    count: int,
    words: int,
    perplexity: float,
    template: str,
    seed: int,
) -> list[Labelled]:
    """Continues `count` of the starts, which may be blank, until the whole is within the band.

    The temperature follows each batch's median, since a mean of perplexities has a heavy tail.
    """
    tokenizer, context = base.tokenizer, base.fitted(8 * words + 256)
    accepted: dict[int, Labelled] = {}
    sets: list[set[str]] = []
    order, temperature, idle, median = cycle(range(len(starts))), 1.0, 0, math.nan
    with progress.bar("sampling canaries", count, "canary") as bar, progress.silenced():
        for attempt in range(_PATIENCE + count * TRIES // _BATCH):
            batch = list(islice((index for index in order if index not in accepted), _BATCH))
            prompts = [
                e.inputs.tolist()
                for e in encode([starts[i].prompted(template) for i in batch], tokenizer, context)
            ]
            left = words - len(starts[0].text.split())
            room = max(min(2 * left + 2, context - max(map(len, prompts))), 1)
            drawn = sample(model, tokenizer, prompts, room, Decoding(temperature), (seed + attempt) % 2**63)
            whole = [
                (index, Labelled(" ".join(own[:words]), starts[index].label))
                for index, text in zip(batch, drawn, strict=True)
                if len(own := (starts[index].text + text).split()) >= words
                and own[: words - left] == starts[index].text.split()
            ]
            losses = score(model, encode([c.prompted(template) for _, c in whole], tokenizer, context)).loss
            idle += 1
            for (index, canary), loss in zip(whole, losses, strict=True):
                own_set = set(canary.text.lower().split())
                if (
                    abs(math.exp(loss) / perplexity - 1) <= BAND
                    and index not in accepted
                    and all(len(own_set & other) < _ALIKE * len(own_set | other) for other in sets)
                ):
                    accepted[index], idle = canary, 0
                    sets.append(own_set)
                    bar.update()
                    if len(accepted) == count:
                        return list(accepted.values())
            if idle == _PATIENCE:
                break
            if whole:
                median = float(np.median(losses))
                step = float(np.clip(0.15 * (math.log(perplexity) - median), -0.3, 0.3))
                temperature = min(max(temperature * math.exp(step), 0.1), 5)
    last = "" if math.isnan(median) else f" (the last samples had about {math.exp(median):,.0f})"
    raise LeakgaugeError(
        f"only {len(accepted)} of {count} canaries of {words} words reached perplexity {perplexity:g}{last}; "
        "change --canary-perplexity, --canary-words or --prefix-words"
    )
