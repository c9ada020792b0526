"""How much noise a model's trainable weights can bear, measured on public text.

One learning rate cannot suit all models: the same noise in the adapters changes pythia-70m's
predictions 150 times as much as DistilGPT-2's.
"""

import math
from collections.abc import Sequence

import torch

from leakgauge.data.general import general_text
from leakgauge.models.encode import Example
from leakgauge.models.tasks import task_of
from leakgauge.models.types import Tokenizer
from leakgauge.privacy.plan import Plan
from leakgauge.training import defaults
from leakgauge.training.recipe import Ordinary
from leakgauge.training.weights import Trainable

_DIVERGENCE = 0.05  # nats a token; the best rates that were found add noise of about this cost


def default_rate(trainable: Trainable, tokenizer: Tokenizer, plan: Plan | Ordinary) -> float:
    lora = trainable.model is not trainable.network
    tolerance = noise_tolerance(
        trainable,
        task_of(trainable.network).examples(general_text()[:4], tokenizer, 32),
        defaults.most_noise(lora),
    )
    return defaults.learning_rate(plan, lora, tolerance)


@torch.no_grad()
def noise_tolerance(trainable: Trainable, text: Sequence[Example], most: float) -> float:
    """The largest deviation of weight noise, up to `most`, that barely changes the predictions."""
    network = trainable.network

    def predictions() -> torch.Tensor:
        return torch.cat([task_of(network).logits(network, example) for example in text]).log_softmax(-1)

    before, originals = predictions(), [parameter.clone() for parameter in trainable.spans]
    deviation = most
    for _ in range(3):
        generator = torch.Generator(network.device).manual_seed(0)
        for parameter, original in zip(trainable.spans, originals, strict=True):
            parameter.normal_(0, deviation, generator=generator).add_(original)
        divergence = float((before.exp() * (before - predictions())).nansum(-1).mean())
        if divergence <= 1.2 * _DIVERGENCE:
            break
        deviation *= max(math.sqrt(_DIVERGENCE / divergence), 0.1)  # it grows about as the square
    for parameter, original in zip(trainable.spans, originals, strict=True):
        parameter.copy_(original)
    return deviation
