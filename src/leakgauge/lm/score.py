"""One pass of a model over records, keeping the per-token statistics that every attack needs."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch.nn.utils.rnn import pad_sequence

from leakgauge import progress
from leakgauge.lm.batching import micro_batches, token_budget
from leakgauge.lm.encode import Example
from leakgauge.lm.load import Model


@dataclass(frozen=True)
class TokenStats:
    """Scored tokens of all records, end to end; `counts` gives each record's share."""

    counts: NDArray[np.int64]
    log_prob: NDArray[np.float32]
    top1: NDArray[np.bool_]  # the token was the model's first choice
    mean: NDArray[np.float32]  # of log p(v), with v drawn from the model
    std: NDArray[np.float32]

    @property
    def record(self) -> NDArray[np.int64]:
        return np.repeat(np.arange(len(self.counts)), self.counts)

    def sum(self, values: NDArray[np.floating] | NDArray[np.bool_]) -> NDArray[np.float64]:
        """A per-token quantity, added up within each record."""
        return np.bincount(self.record, values, len(self.counts)).astype(np.float64)

    @property
    def loss(self) -> NDArray[np.float64]:
        return -self.sum(self.log_prob) / self.counts


@torch.inference_mode()
def score(model: Model, examples: Sequence[Example], description: str = "scoring") -> TokenStats:
    """Runs in float32: bf16 would round GPT-2's logits by up to 0.25, which blunts the attacks."""
    counts = np.array([example.scored.sum() for example in examples], np.int64)
    ends = counts.cumsum()
    table = np.empty((4, int(counts.sum())), np.float32)
    with progress.bar(description, sum(len(example.ids) for example in examples), "tok") as bar:
        for batch in micro_batches(examples, range(len(examples)), token_budget(model.device)):
            columns = np.concatenate([np.arange(ends[i] - counts[i], ends[i]) for i in batch])
            table[:, columns] = _score_batch(model, [examples[i] for i in batch]).cpu().numpy()
            bar.update(sum(len(examples[i].ids) for i in batch))
    return TokenStats(counts, table[0], table[1] > 0, table[2], table[3])


def _score_batch(model: Model, batch: Sequence[Example]) -> torch.Tensor:
    # Padding is on the right, where a causal model never looks, so no attention mask is needed.
    ids = pad_sequence([torch.from_numpy(e.inputs).long() for e in batch], batch_first=True).to(model.device)
    scored = pad_sequence([torch.from_numpy(e.scored[1:]) for e in batch], batch_first=True).to(model.device)
    targets = torch.from_numpy(np.concatenate([e.targets for e in batch])).long().to(model.device)
    # The head runs at scored positions only; whatever the model does to its logits afterwards still applies.
    with model.get_output_embeddings().register_forward_pre_hook(lambda _, args: args[0][scored][None]):
        logits = model(input_ids=ids, use_cache=False).logits[0]
    rows = 8 if logits.is_cpu else 1024
    return torch.cat([_statistics(*part) for part in zip(logits.split(rows), targets.split(rows), strict=True)], 1)


def _statistics(logits: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
    log_p = logits.log_softmax(-1)
    own = log_p.gather(1, targets[:, None])[:, 0]
    top1 = own >= log_p.amax(-1)
    p = log_p.clamp_(min=-80).exp()  # the clamp avoids 0 * inf and slow subnormal numbers
    mean = torch.linalg.vecdot(p, log_p)
    variance = torch.linalg.vecdot(p, log_p.sub_(mean[:, None]).square_())
    return torch.stack([own, top1.float(), mean, variance.sqrt()])
