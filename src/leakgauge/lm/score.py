"""One pass of a model over records, keeping the per-token statistics that every attack needs."""

from collections.abc import Sequence

import numpy as np
import torch
from torch.nn.utils.rnn import pad_sequence

from leakgauge import progress
from leakgauge.lm.batching import micro_batches, token_budget
from leakgauge.lm.encode import Example
from leakgauge.lm.load import Model
from leakgauge.lm.stats import TokenStats


@torch.inference_mode()
def score(model: Model, examples: Sequence[Example], description: str = "scoring") -> TokenStats:
    """Always in float32. In bf16 a record's score would shift with its batch, which the gauges forbid."""
    chunks = [chunk for example in examples for chunk in example.chunks]
    lengths = [len(chunk.inputs) for chunk in chunks]
    edges = np.cumsum([0, *(chunk.scored.sum() for chunk in chunks)])
    table = np.empty((4, edges[-1]), np.float32)
    with progress.bar(description, sum(lengths), "tok") as bar:
        for batch in micro_batches(lengths, token_budget(model.device)):
            columns = np.concatenate([np.arange(edges[i], edges[i + 1]) for i in batch])
            table[:, columns] = _score_batch(model, [chunks[i] for i in batch]).cpu().numpy()
            bar.update(sum(lengths[i] for i in batch))
    counts = np.array([example.scored.sum() for example in examples], np.int64)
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
    return torch.cat(
        [_statistics(*part) for part in zip(logits.split(rows), targets.split(rows), strict=True)], 1
    )


def _statistics(logits: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
    log_p = logits.log_softmax(-1)
    own = log_p.gather(1, targets[:, None])[:, 0]
    top1 = own >= log_p.amax(-1)
    p = log_p.clamp_(min=-80).exp()  # the clamp avoids 0 * inf and slow subnormal numbers
    mean = torch.linalg.vecdot(p, log_p)
    variance = torch.linalg.vecdot(p, log_p.sub_(mean[:, None]).square_())
    return torch.stack([own, top1.float(), mean, variance.sqrt()])
