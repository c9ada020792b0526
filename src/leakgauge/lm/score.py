"""Passes of a model over records, keeping the per-token statistics that every attack needs."""

from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial

import numpy as np
import torch
from numpy.typing import NDArray
from torch.nn.utils.rnn import pad_sequence

from leakgauge import progress, ranks
from leakgauge.lm.batching import micro_batches, token_budget
from leakgauge.lm.encode import Example
from leakgauge.lm.products import fastest_products
from leakgauge.lm.stats import Passes, TokenStats
from leakgauge.lm.types import Model


def score(model: Model, examples: Sequence[Example], description: str = "scoring") -> TokenStats:
    return score_pair(model, None, examples, description).target


def score_pair(target: Model, base: Model | None, examples: Sequence[Example], description: str) -> Passes:
    """Both models read each batch, since their divergence needs both whole distributions.

    Always in float32. In bf16 a record's score would shift with its batch, which the gauges forbid.
    """
    counts = np.array([example.scored.sum() for example in examples], np.int64)
    table = np.empty((4 if base is None else 9, counts.sum()), np.float32)
    chunks = [chunk for example in examples for chunk in example.chunks]
    edges = np.cumsum([0, *(chunk.scored.sum() for chunk in chunks)])
    batches = list(micro_batches([len(chunk.inputs) for chunk in chunks], token_budget(target.device)))
    work = partial(_tables, [target] if base is None else [target, base], description)
    for batch, found in zip(
        batches, ranks.spread(work, [[chunks[i] for i in b] for b in batches]), strict=True
    ):
        table[:, np.concatenate([np.arange(edges[i], edges[i + 1]) for i in batch])] = found

    def stats(first: int) -> TokenStats:
        return TokenStats(counts, table[first], table[first + 1] > 0, table[first + 2], table[first + 3])

    return Passes.alone(stats(0)) if base is None else Passes(stats(0), stats(4), table[8])


@torch.inference_mode()
def _tables(
    models: Sequence[Model], description: str, batches: Sequence[Sequence[Example]]
) -> list[NDArray[np.float32]]:
    device, tables = models[0].device, []
    cells = 400_000 if device.type == "cpu" else 50_000_000  # on a CPU, what stays in cache
    rows = max(cells // models[0].config.get_text_config().vocab_size, 1)
    sizes = [sum(len(chunk.inputs) for chunk in batch) for batch in batches]
    with progress.bar(description, sum(sizes), "tok") as bar, ExitStack() as stack:
        for model in set(models):
            stack.enter_context(fastest_products(model))
        for batch, size in zip(batches, sizes, strict=True):
            tokens = torch.from_numpy(np.concatenate([e.targets for e in batch])).long().to(device)
            parts = [_logits(model, batch).split(rows) for model in models]
            blocks = [_statistics(*block) for block in zip(tokens.split(rows), *parts, strict=True)]
            tables.append(torch.cat(blocks, 1).cpu().numpy())
            del parts  # or the logits would stay in memory while the next are computed
            bar.update(size)
    return tables


def _logits(model: Model, batch: Sequence[Example]) -> torch.Tensor:
    """One row for each scored token."""
    # Padding is on the right, where a causal model never looks, so no attention mask is needed.
    ids = pad_sequence([torch.from_numpy(e.inputs).long() for e in batch], batch_first=True).to(model.device)
    scored = pad_sequence([torch.from_numpy(e.scored[1:]) for e in batch], batch_first=True).to(model.device)
    # The head runs at scored positions only; whatever the model does to its logits afterwards still applies.
    with model.get_output_embeddings().register_forward_pre_hook(lambda _, args: args[0][scored][None]):
        found: torch.Tensor = model(input_ids=ids, use_cache=False).logits[0]
    return found


def _statistics(tokens: torch.Tensor, *models_logits: torch.Tensor) -> torch.Tensor:
    """Four rows for each model and, for two, the divergence of the first from the second."""
    rows, earlier = [], None
    for block in models_logits:
        log_p = block.log_softmax(-1)
        own = log_p.gather(1, tokens[:, None])[:, 0]
        top1 = own >= log_p.amax(-1)
        p = log_p.clamp_(min=-80).exp()  # the clamp avoids 0 * inf and slow subnormal numbers
        mean = torch.linalg.vecdot(p, log_p)
        variance = torch.linalg.vecdot(p, (log_p - mean[:, None]).square_())
        rows += [own, top1.float(), mean, variance.sqrt()]
        if earlier is not None:
            shared = slice(min(earlier.shape[1], log_p.shape[1]))  # tuning may have added tokens
            rows.append(torch.linalg.vecdot(p[:, shared], log_p[:, shared].sub_(earlier[:, shared])))
        earlier = log_p
    return torch.stack(rows)
