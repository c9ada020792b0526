"""Whether a job fits a GPU. The model's passes are traced on shapes alone, so any machine can tell."""

from collections.abc import Iterator
from dataclasses import replace

import torch

from leakgauge.methods.setup import Setup
from leakgauge.models.batching import token_budget
from leakgauge.models.load import empty_model
from leakgauge.models.score import MOST_LOGITS
from leakgauge.models.tasks import CLASSIFY, blocks_of, head_of
from leakgauge.training.gradients.selfcheck import PROBES
from leakgauge.training.memory import CUDA_CONTEXT, GIB, batching
from leakgauge.training.recipe import Footprint

_BYTES_IN_4_BITS = 0.5625  # with a float32 scale for each 64 weights
_STATISTICS = 5 * 4 << 26  # what scoring holds beside the logits


def footprints(setup: Setup, card: float) -> Iterator[Footprint]:
    """As the options ask, and then in each leaner way, until one fits a card of so many GiB."""
    ways = [("full", None), ("lora", None), *[("lora", "4bit")] * (setup.base.task is not CLASSIFY)]
    for tune, quantize in ways[ways.index((setup.options.tune, setup.options.quantize)) :]:
        options = setup.options.model_copy(update={"tune": tune, "quantize": quantize})
        yield (footprint := _footprint(replace(setup, options=options), card))
        if footprint.fits:
            return


def _footprint(setup: Setup, card: float) -> Footprint:
    options, model = setup.options, empty_model(setup.base)
    layers = [
        layer for block in blocks_of(model) for layer in block.modules() if type(layer) is torch.nn.Linear
    ]
    matrices = [layer.weight.numel() for layer in layers]
    narrow = options.rank and setup.base.task is not CLASSIFY
    stored = getattr(setup.base.config.dtype, "itemsize", 4) if narrow else 4
    each = _BYTES_IN_4_BITS if options.quantize else stored
    weights = int(4 * model.num_parameters() - (4 - each) * sum(matrices))
    trainable, room = setup.trainable(model), int(card * GIB - CUDA_CONTEXT)
    baseline = not getattr(options, "no_baseline", True)
    private, *ordinary = (
        batching(trainable, setup.examples(PROBES[:1]), kind, room, setup.max_length, weights)
        for kind in (True, False)[: 1 + baseline]
    )
    rows = len(head_of(model).weight)
    logits = 4 * rows * max(min(token_budget(torch.device("cuda")), MOST_LOGITS // rows), setup.max_length)
    # The tuned model and its base are scored together, and share their weights if those are narrow.
    scoring = weights * (1 if each < 4 else 2) + 2 * logits + min(_STATISTICS, 5 * logits)
    widened = 4 * max(matrices, default=0) * (each < 4)
    peak = (max(private.peak, *(own.peak for own in ordinary), scoring) + widened + CUDA_CONTEXT) / GIB
    return Footprint(
        options.tune, options.quantize, weights / GIB, peak, private.shape, private.recompute, peak <= card
    )
