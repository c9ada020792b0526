"""Passes of a model over records, keeping the per-token statistics that every attack needs."""

from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial

import numpy as np
import torch
from numpy.typing import NDArray
from scipy import special
from torch.nn.utils.rnn import pad_sequence

from leakgauge import progress
from leakgauge.distributed import ranks
from leakgauge.models.batching import micro_batches, token_budget
from leakgauge.models.classifier import class_logits
from leakgauge.models.encode import Example
from leakgauge.models.fixed_shapes import Tables, in_fixed_shapes
from leakgauge.models.logits import block_width
from leakgauge.models.products import fastest_products
from leakgauge.models.stats import Passes, TokenStats
from leakgauge.models.tasks import GENERATE, has_experts, task_of
from leakgauge.models.types import Model
from leakgauge.privacy.precision import full_precision

MOST_LOGITS = 1 << 28


def record_losses(model: Model, examples: Sequence[Example], description: str) -> NDArray[np.float64]:
    """Of a language model or a classifier."""
    if task_of(model) is GENERATE:
        return score(model, examples, description).loss
    chances = special.log_softmax(class_logits(model, examples, description).astype(np.float64), 1)
    return np.asarray(-chances[np.arange(len(examples)), [example.ids[-1] for example in examples]])


def score(model: Model, examples: Sequence[Example], description: str = "scoring") -> TokenStats:
    return score_pair(model, None, examples, description).target


def score_pair(
    target: Model, base: Model | None, examples: Sequence[Example], description: str, for_gauges: bool = False
) -> Passes:
    """Both models read each batch in float32, since their divergence needs both whole distributions.

    `for_gauges` keeps each record's scores the same to the last bit, whatever the other records are.
    """
    counts = np.array([example.scored.sum() for example in examples], np.int64)
    chunks = [chunk for example in examples for chunk in example.chunks]
    work = partial(_tables, [target] if base is None else [target, base], description)
    # A large vocabulary gets fewer tokens a batch, so that its logits stay small.
    budget = min(token_budget(target.device), MOST_LOGITS // len(target.get_output_embeddings().weight))
    columns = [np.empty((4 if base is None else 9, 0), np.float32)]
    if for_gauges:
        columns += in_fixed_shapes(chunks, 0 if has_experts(target) else budget, partial(ranks.spread, work))
    else:
        columns += _sorted_by_length(chunks, budget, partial(ranks.spread, work))
    table = np.concatenate(columns, axis=1)

    def stats(first: int) -> TokenStats:
        return TokenStats(counts, table[first], table[first + 1] > 0, table[first + 2], table[first + 3])

    return Passes.alone(stats(0)) if base is None else Passes(stats(0), stats(4), table[8])


def _sorted_by_length(chunks: Sequence[Example], budget: int, tables: Tables) -> list[NDArray[np.float32]]:
    batches, columns = list(micro_batches([len(chunk.inputs) for chunk in chunks], budget)), {}
    for batch, table in zip(batches, tables([[chunks[i] for i in batch] for batch in batches]), strict=True):
        ends = np.cumsum([chunks[index].scored.sum() for index in batch])
        for index, own in zip(batch, np.hsplit(table, ends), strict=False):
            columns[index] = own
    return [columns[index] for index in range(len(chunks))]


@full_precision()
@torch.inference_mode()
def _tables(
    models: Sequence[Model], description: str, batches: Sequence[Sequence[Example]]
) -> list[NDArray[np.float32]]:
    device, tables = models[0].device, []
    sizes = [sum(len(chunk.inputs) for chunk in batch) for batch in batches]
    with progress.bar(description, sum(sizes), "tok") as bar, ExitStack() as stack:
        for model in set(models):
            stack.enter_context(fastest_products(model))
        for batch, size in zip(batches, sizes, strict=True):
            tokens = torch.from_numpy(np.concatenate([e.targets for e in batch])).long().to(device)
            tables.append(_statistics(tokens, *(_logits(model, batch) for model in models)).cpu().numpy())
            bar.update(size)
    return tables


def _logits(model: Model, batch: Sequence[Example]) -> torch.Tensor:
    """One row for each scored token."""
    # Padding is on the right, where a causal model never looks, so no attention mask is needed.
    ids = pad_sequence([torch.from_numpy(e.inputs).long() for e in batch], batch_first=True).to(model.device)
    scored = pad_sequence([torch.from_numpy(e.scored[1:]) for e in batch], batch_first=True).to(model.device)
    # The head runs at scored positions only; whatever the model does to its logits afterwards still applies.
    # Prompt tuning puts positions of its own first.
    with model.get_output_embeddings().register_forward_pre_hook(
        lambda _, args: args[0][:, -ids.shape[1] :][scored][None]
    ):
        logits: torch.Tensor = model(input_ids=ids, use_cache=False).logits[0]
    return logits


def _statistics(tokens: torch.Tensor, *models_logits: torch.Tensor) -> torch.Tensor:
    """Four rows for each model and, for two, the divergence of the first from the second."""
    tops = [logits.amax(1, keepdim=True) for logits in models_logits]
    width = max(map(block_width, models_logits))
    blocks = [
        _moments([logits[:, start : start + width] for logits in models_logits], tops)
        for start in range(0, max(logits.shape[1] for logits in models_logits), width)
    ]
    sums, rows, logs = torch.stack(blocks).sum(0, dtype=torch.float64).split(3), [], []
    for logits, top, (mass, first, second) in zip(models_logits, tops, sums, strict=False):
        own, mean = (logits.gather(1, tokens[:, None]) - top)[:, 0], first / mass
        logs.append(log := mass.log())
        rows += [own - log, own >= 0, mean - log, (second / mass - mean**2).clamp(min=0).sqrt()]
    if len(logs) == 2:
        shared, gap = sums[2]
        rows.append((gap + shared * (logs[0] - logs[1])) / mass)
    return torch.stack([row.float() for row in rows])


def _moments(blocks: Sequence[torch.Tensor], tops: Sequence[torch.Tensor]) -> torch.Tensor:
    """With z a logit less its row's largest: each model's sums of e^z times 1, z and z². For two models,
    also the second's sums of e^z times 1 and times its lead in z, over the tokens that both have.
    """
    # The clamp avoids 0 * inf and slow subnormal numbers.
    shifted, sums = [(block - top).clamp_(min=-70) for block, top in zip(blocks, tops, strict=True)], []
    for z in shifted:
        odds = z.exp()
        weighted = odds * z
        sums += [odds.sum(1), weighted.sum(1), weighted.mul_(z).sum(1)]
    if len(shifted) == 2:
        shared = slice(min(z.shape[1] for z in shifted))  # tuning may have added tokens
        lead = z[:, shared].sub_(shifted[0][:, shared])
        sums += [odds[:, shared].sum(1), lead.mul_(odds[:, shared]).sum(1)]
    return torch.stack(sums)
