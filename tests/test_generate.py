"""Sampling, against a sort and against a loop with no cache."""

import numpy as np
import pytest
import tiny
import torch
from scipy import stats

from leakgauge.models import generate, products
from leakgauge.models.draw import Decoding, draw


class Numbers:
    eos_token_id = 0

    def batch_decode(self, rows, **_):
        return rows


def nucleus(logits, decoding):
    chances = (logits.double() / decoding.temperature).softmax(0).numpy()
    order = np.argsort(-chances)[: decoding.top_k]
    ordered = chances[order] / chances[order].sum()
    kept = order[ordered.cumsum() - ordered < decoding.top_p]
    return np.where(np.isin(np.arange(len(chances)), kept), chances, 0) / chances[kept].sum()


def follows(used, claimed, device="cpu", by_column=False):
    logits = torch.randn(120, generator=torch.Generator().manual_seed(0))
    rows = logits[:, None].repeat(1, 40_000).T if by_column else logits.repeat(40_000, 1)
    drawn = draw(rows.to(device), used, torch.Generator(device).manual_seed(0))
    counts, expected = np.bincount(drawn.cpu(), minlength=120), 40_000 * nucleus(logits, claimed)
    inside = expected > 0
    return not counts[~inside].any() and (
        inside.sum() == 1 or stats.chisquare(counts[inside], expected[inside]).pvalue > 1e-4
    )


@pytest.mark.parametrize("device", tiny.DEVICES)
@pytest.mark.parametrize(
    "decoding",
    [Decoding(), Decoding(1, 0.95), Decoding(0.6, 0.5), Decoding(2, 1e-6), Decoding(1.5, 0.8, 9)],
    ids=str,
)
def test_draws_follow_the_sorted_nucleus(decoding, device, monkeypatch):
    assert follows(decoding, decoding, device)
    monkeypatch.setattr("leakgauge.models.logits._CACHED_COLUMNS", 50)  # the last block is short
    assert follows(decoding, decoding, device, by_column=True)


@pytest.mark.parametrize("fault", [Decoding(1, 0.95, 50), Decoding(1, 0.96), Decoding(0.93, 0.95)], ids=str)
def test_a_hidden_top_k_or_a_small_error_would_show(fault):
    assert not follows(fault, Decoding(1, 0.95))


@pytest.mark.parametrize("device", tiny.DEVICES)
@pytest.mark.parametrize("architecture", tiny.ARCHITECTURES)
def test_rows_that_leave_early_do_not_disturb_the_others(architecture, device):
    model, tokenizer = tiny.model(architecture, device), Numbers()
    prompts, tokens = (
        [[1, 5, 6], [1, 2, 3], [1, 2, 3], [1, 2, 3, 7, 8], [1, 9, 9, 9]],
        45 if architecture == "mistral" else 10,
    )

    @torch.no_grad()
    def greedy(prompt):
        ids = torch.tensor([prompt], device=device)
        for _ in range(tokens):
            ids = torch.cat([ids, model(input_ids=ids, use_cache=False).logits[:, -1:].argmax(-1)], 1)
        return ids[0, len(prompt) :].tolist()

    whole = list(map(greedy, prompts))
    tokenizer.eos_token_id = end = whole[0][2]
    expected = [row[: [*row, end].index(end)] for row in whole]
    assert len(set(map(len, expected))) > 1
    assert generate.sample(model, tokenizer, prompts, tokens, Decoding(top_k=1), 0) == expected


def test_a_seed_fixes_the_text_and_finished_or_equal_rows_cost_nothing():
    model, rows = tiny.model("gpt2"), []
    model.lm_head.register_forward_hook(lambda _, __, logits: logits.index_fill_(-1, torch.tensor(0), 6))
    model.register_forward_hook(lambda _, __, output: rows.append(len(output.logits)))
    texts = generate.sample(model, Numbers(), [[1, 2]] * 200, 100, Decoding(), 0)
    starts = {tuple(text[:length]) for text in texts for length in range(len(text) + 1)}
    assert sum(rows) == len(starts) < sum(map(len, texts)) < 2000
    assert texts == generate.sample(model, Numbers(), [[1, 2]] * 200, 100, Decoding(), 0)
    assert texts != generate.sample(model, Numbers(), [[1, 2]] * 200, 100, Decoding(), 1)


@pytest.mark.parametrize("onednn", [False, torch.backends.mkldnn.is_available()])
@pytest.mark.parametrize("architecture", ["gpt2", "phi"])
def test_either_kind_of_product_gives_the_models_own_logits(architecture, onednn, monkeypatch):
    monkeypatch.setattr(products, "_onednn_lead", lambda: 1 + onednn)
    model, ids = tiny.model(architecture), torch.arange(21).view(3, 7)
    with torch.inference_mode():
        with products.fastest_products(model):
            assert "forward" in vars(model.get_output_embeddings())
            fast = model(ids).logits
        assert torch.allclose(fast, model(ids).logits, atol=1e-5)
    assert not any("forward" in vars(layer) for layer in model.modules())
