"""Several ranks on this machine, with the variables that torchrun would set."""

import os
import signal
import socket
from functools import partial
from pathlib import Path

import crashes
import numpy as np
import pytest
import tiny
import torch

from leakgauge.distributed import ranks, training
from leakgauge.models.draw import Decoding
from leakgauge.models.generate import sample
from leakgauge.models.score import score_pair
from leakgauge.privacy.plan import Plan
from leakgauge.privacy.randomness import SecretStream
from leakgauge.training import checkpoint
from leakgauge.training.gradients.source import Gradients
from leakgauge.training.loop import fit
from leakgauge.training.optimizer import NoiseScaledDescent
from leakgauge.training.recipe import Ordinary, SelfCheck

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="the ranks would share one GPU")
USERS = [tiny.examples([5 + user, 9, 3][: 1 + user % 3], user) for user in range(14)]


def environments(size):
    with socket.create_server(("127.0.0.1", 0)) as free:
        shared = {
            "MASTER_ADDR": "127.0.0.1",
            "MASTER_PORT": str(free.getsockname()[1]),
            "WORLD_SIZE": str(size),
        }
    return [lambda rank=rank: os.environ.update(shared, RANK=str(rank)) for rank in range(size)]


def on_ranks(size, function, *plants):
    def main(enter):
        enter()
        for plant in plants:
            plant(pytest.MonkeyPatch())
        ranks.lead(lambda: torch.save(function(), "result.pt"))

    processes = [crashes.spawn(partial(main, enter)) for enter in environments(size)]
    assert list(map(crashes.finish, processes)) == [0] * size
    return torch.load("result.pt", weights_only=False)


def updates(plan, rank=None):
    """What the optimizer is handed at each step. Plain descent moves the weights in between."""
    subject, seen = tiny.trainable("gpt2", rank), []

    def step(_):
        seen.append(torch.cat([weight.grad.flatten() for weight in subject.spans]))
        for weight in subject.spans:
            weight.data -= weight.grad

    with pytest.MonkeyPatch.context() as patch:
        for kind in (NoiseScaledDescent, torch.optim.Adam):
            patch.setattr(kind, "step", step)
        fit(Gradients(subject, USERS, SelfCheck("fast", "fp32", batch_shapes=(128,))), plan, 1.0, "")
    return torch.stack(seen)


def no_noise(patch):
    patch.setattr(SecretStream, "normals", lambda _, count, device: torch.zeros(count).double())


def sums_agree(size, monkeypatch, *plants):
    no_noise(monkeypatch)
    cases = [
        (Plan(1, 1, 3, 0.5, 14, "uls", 3),),
        (Plan(1, 1, 3, 0.5, 14, "els", 2), 2),
        (Ordinary(2, 3, 0), 2),  # a rank has nothing to do
    ]

    def run():
        return [updates(*case) for case in cases]

    return all(
        (a - b).norm() < 1e-3 * b.norm()
        for a, b in zip(on_ranks(size, run, no_noise, *plants), run(), strict=True)
    )


@pytest.mark.parametrize("size", [2, 3])
def test_the_noiseless_sum_is_one_processs(size, monkeypatch):
    assert sums_agree(size, monkeypatch)


def test_ranks_agree_through_onednn_too(onednn, monkeypatch):
    assert sums_agree(2, monkeypatch, tiny.through_onednn)


def units_on_every_rank(patch):
    patch.setattr(training, "slice", lambda *_: slice(None), raising=False)


def stale_weights(patch):
    real = training._add_share

    def add_share(add, draws, gradients, total):
        before = [weight.clone() for weight in gradients.spans]

        def stale(*args):
            for weight, old in zip(gradients.spans, before, strict=True):
                weight.data.copy_(old)
            add(*args)

        real(stale, draws, gradients, total)

    if int(os.environ["RANK"]):  # rank 0 sends the task by its name
        patch.setattr(training, "_add_share", add_share)


@pytest.mark.parametrize("plant", [units_on_every_rank, stale_weights])
def test_that_comparison_catches_a_planted_fault(plant, monkeypatch):
    assert not sums_agree(2, monkeypatch, plant)


@pytest.mark.parametrize("size", [2, 3])
def test_noise_has_the_planned_spread_with_empty_batches(size):
    steps = on_ranks(size, lambda: updates(Plan(1e-9, 3, 3, 0.02, 12)))
    assert steps.std(1).tolist() == pytest.approx([3 * 0.02 / 12] * 3, rel=0.03)


def test_scores_are_one_processs_and_each_rank_samples_its_own_text(tokenizer):
    models, examples = (tiny.model("llama"), tiny.model("gpt2")), tiny.examples(range(2, 90))

    def run():
        passes = score_pair(*models, examples, "")
        prompts = [[5, 1 + index % 7] for index in range(90)]
        return (
            np.stack([passes.target.log_prob, passes.base.std, passes.divergence]),
            sample(models[0], tokenizer, prompts, 6, Decoding(top_k=1), 0),
            sample(models[0], tokenizer, [[5]] * 90, 12, Decoding(), 0),
        )

    (scores, greedy, free), alone = on_ranks(3, run), run()
    assert np.allclose(scores, alone[0], atol=1e-5)
    assert greedy == alone[1]
    assert len(set(free)) > 85
    assert sum(map(str.__eq__, free, alone[2])) < 45


def test_a_killed_rank_ends_the_job_which_resumes_at_another_size(model_folder, finished):
    argv = [*crashes.job("synthesize", model_folder, "job"), "--json"]

    def dies(enter):
        calls, real = iter(range(10**6)), ranks.add_up
        # After the rehearsal and the positive control, and within the private model's training.
        ranks.add_up = lambda total: (
            os.kill(os.getpid(), signal.SIGKILL) if next(calls) == last else real(total)
        )
        enter()

    last = 24 * len(list(finished[1].report.parent.glob("stages/control-*"))) + 2 + 4
    first, second, third = environments(3)
    started = [crashes.start(argv, enter, 0) for enter in (first, second, partial(dies, third))]
    assert list(map(crashes.finish, started)) == [1, 0, -signal.SIGKILL]
    assert "another rank has stopped" in Path("job/log").read_text()
    (saved,) = Path("job/out/private/checkpoints").iterdir()
    assert checkpoint.load_file(saved)["done"] == 4
    assert list(map(crashes.finish, [crashes.start(argv, enter) for enter in environments(2)])) == [0, 0]
    assert Path("job/log").read_text().count('"synthetic": "') == 1
    crashes.check_recovery(argv)
