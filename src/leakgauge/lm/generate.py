"""Samples from a model, for the extraction attacks."""

from collections.abc import Sequence

import torch
import transformers
from torch.nn.utils.rnn import pad_sequence

from leakgauge import progress
from leakgauge.lm.batching import micro_batches, token_budget
from leakgauge.lm.load import Model, Tokenizer

_TOP_K = 40  # as in Carlini et al. 2021 and Lukas et al. 2023


@torch.inference_mode()
def sample(
    model: Model, tokenizer: Tokenizer, prompts: Sequence[Sequence[int]], tokens: int, seed: int
) -> list[str]:
    """One continuation of each prompt, of up to `tokens` tokens."""
    end, texts = tokenizer.eos_token_id, [""] * len(prompts)
    # Replaced, not overridden: a penalty on repeats in the model's own settings would hide what it recites.
    model.generation_config = transformers.GenerationConfig(
        do_sample=True, top_k=_TOP_K, max_new_tokens=tokens, eos_token_id=end, pad_token_id=end
    )
    lengths = [len(prompt) + tokens for prompt in prompts]
    with torch.random.fork_rng(), progress.bar("sampling", len(prompts), "text") as bar:
        torch.manual_seed(seed)
        for batch in micro_batches(lengths, 16 * token_budget(model.device)):  # only keys and values stay
            rows = [torch.tensor(prompts[index], device=model.device).long() for index in batch]
            ids = pad_sequence(rows, True, end, "left")
            mask = pad_sequence([torch.ones_like(row) for row in rows], True, 0, "left")
            drawn = model.generate(input_ids=ids, attention_mask=mask)[:, ids.shape[1] :].tolist()
            for index, text in zip(
                batch, tokenizer.batch_decode(drawn, skip_special_tokens=True), strict=True
            ):
                texts[index] = text
            bar.update(len(batch))
    return texts
