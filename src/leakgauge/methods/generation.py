"""Synthetic records from a trained model. Nothing here sees a private record, so none can filter them."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from leakgauge import storage
from leakgauge.data.labelled import Labelled, missing_part, unflatten
from leakgauge.data.records import Shape
from leakgauge.errors import LeakgaugeError
from leakgauge.methods.scoring import Tuned
from leakgauge.methods.setup import Setup
from leakgauge.models.adapters import load_tuned
from leakgauge.models.draw import Decoding
from leakgauge.models.encode import encode
from leakgauge.models.generate import sample
from leakgauge.models.types import Model
from leakgauge.options import Synthesis
from leakgauge.session.folder import Key, RunFolder

_ROUNDS = 50  # of drawing again for samples that came out blank


def corpus(
    folder: RunFolder,
    setup: Setup,
    options: Synthesis,
    tuned: Tuned,
    wanted: Mapping[str, int],
    shape: Shape,
    stream: int = 0,
) -> list[Labelled]:
    """`wanted` holds each label's number of records. Corpora that are compared need their own `stream`."""
    decoding = Decoding(options.temperature, options.top_p)
    # The labels are spread evenly, so that any part of the file has them all.
    places = [((index + 0.5) / count, label) for label, count in wanted.items() for index in range(count)]

    def generate() -> list[Labelled]:
        model = load_tuned(setup.base, tuned.name, setup.device)
        records = [Labelled("", label) for _, label in sorted(places)]
        pending = list(range(len(records)))
        for attempt in range(_ROUNDS):
            seed = storage.digest(options.seed, stream, attempt)
            drawn = _continued(
                model, setup, options.template, [records[i] for i in pending], decoding, int(seed[:15], 16)
            )
            short = [i for i, record in enumerate(drawn) if missing_part(record.text, shape)]
            marked = [
                replace(drawn[i], text=drawn[i].text + missing_part(drawn[i].text, shape)) for i in short
            ]
            for i, record in zip(
                short,
                _continued(model, setup, options.template, marked, decoding, int(seed[-15:], 16)),
                strict=True,
            ):
                drawn[i] = record
            for index, record in zip(pending, drawn, strict=True):
                records[index] = record if unflatten(record.text, shape) else records[index]
            if not (pending := [index for index in pending if not records[index].text]):
                return records
        raise LeakgaugeError("the model keeps writing blank records; raise --temperature or --top-p")

    key: Key = {
        "model": (setup.base.identity, tuned.digest),
        "records": (dict(wanted), shape, options.template, setup.max_length),
        "sampling": (options.temperature, options.top_p, options.seed, stream),
    }
    return folder.value("corpus", key, list[Labelled], generate)


def _continued(
    model: Model, setup: Setup, template: str, starts: Sequence[Labelled], decoding: Decoding, seed: int
) -> list[Labelled]:
    if not starts:
        return []
    tokenizer, length = setup.base.tokenizer, setup.max_length
    examples = encode([start.prompted(template) for start in starts], tokenizer, length, 1024)
    prompts = [example.inputs[-(length // 2) :].tolist() for example in examples]
    drawn = sample(model, tokenizer, prompts, length - max(map(len, prompts)), decoding, seed)
    return [replace(start, text=start.text + text) for start, text in zip(starts, drawn, strict=True)]


def shares(counts: Mapping[str, float], total: int) -> dict[str, int]:
    """Whole numbers in the proportion of `counts` that add up to `total`; even ones if all are zero."""
    weights = counts if any(counts.values()) else dict.fromkeys(counts, 1.0)
    exact = {label: total * weight / sum(weights.values()) for label, weight in weights.items()}
    extra = sorted(exact, key=lambda label: -(exact[label] % 1))[: total - sum(map(int, exact.values()))]
    return {label: int(value) + (label in extra) for label, value in exact.items()}
