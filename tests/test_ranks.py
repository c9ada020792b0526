"""Several ranks on this machine, with the variables that torchrun would set."""

import gc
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
from torch.distributed.tensor import Partial

from leakgauge.distributed import ranks, sharding
from leakgauge.models.draw import Decoding
from leakgauge.models.generate import sample
from leakgauge.models.score import score_pair
from leakgauge.privacy.plan import Plan
from leakgauge.privacy.randomness import SecretStream
from leakgauge.training import checkpoint, loop, sharded
from leakgauge.training.gradients.source import Gradients
from leakgauge.training.loop import fit
from leakgauge.training.optimizer import NoiseScaledDescent
from leakgauge.training.recipe import Ordinary, SelfCheck

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="the ranks would share one GPU")
FAST = SelfCheck("fast", "fp32", batch_shapes=(24,))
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


def updates(plan, rank=None, check=FAST):
    """How the weights move under plain descent."""
    subject = tiny.trainable("gpt2", rank)
    before = torch.cat([weight.detach().flatten() for weight in subject.spans])
    fit(Gradients(subject, USERS, check, 16), plan, 1.0, "")
    return torch.cat([weight.detach().flatten() for weight in subject.spans]) - before


def plain_descent(patch):
    def step(optimizer):
        for weight in optimizer.param_groups[0]["params"]:
            weight.data -= weight.grad

    for kind in (NoiseScaledDescent, torch.optim.Adam):
        patch.setattr(kind, "step", step)


def no_noise(patch):
    patch.setattr(SecretStream, "normals", lambda _, count, device: torch.zeros(count).double())


def sums_agree(size, monkeypatch, *plants, count=4):
    no_noise(monkeypatch)
    plain_descent(monkeypatch)
    cases = [
        (Plan(1, 1, 2, 0.5, 14, "uls", 3),),
        (Plan(1, 1, 2, 0.5, 14, "els", 2), 2),
        (Ordinary(2, 3, 0), 2),  # a rank has nothing to do
        (Plan(1, 1, 1, 0.5, 14, "uls", 3), None, SelfCheck("exact", "fp32")),
    ]

    def run():
        return [updates(*case) for case in cases[:count]]

    return all(
        (a - b).norm() < 1e-3 * b.norm()
        for a, b in zip(on_ranks(size, run, no_noise, plain_descent, *plants), run(), strict=True)
    )


def test_the_noiseless_sum_is_one_processs(monkeypatch):
    assert sums_agree(2, monkeypatch)


def test_three_ranks_with_uneven_shards_agree_through_onednn_too(onednn, monkeypatch):
    assert sums_agree(3, monkeypatch, tiny.through_onednn, count=1)


def a_mean_for_the_sum(patch):
    patch.setattr(sharding, "Partial", lambda _: Partial("avg"))


def idle_passes_count(patch):
    patch.setattr(
        sharded._Batch, "add_to", lambda own, total, weights: own.source.add_to(total, own.gradients, weights)
    )


@pytest.mark.parametrize("plant", [a_mean_for_the_sum, idle_passes_count])
def test_that_comparison_catches_a_planted_fault(plant, monkeypatch):
    assert not sums_agree(2, monkeypatch, plant, count=3)


def test_each_coordinate_is_noised_once_and_no_two_ranks_alike():
    moved = on_ranks(3, lambda: updates(Plan(1e-9, 3, 4, 0.02, 12)), plain_descent)
    assert moved.all()
    assert float(moved.std()) == pytest.approx(2 * 3 * 0.02 / 12, rel=0.03)
    assert len(moved.unique()) > 0.9 * len(moved)


def test_each_of_two_ranks_holds_half_of_the_weights_and_of_adams_state():
    def held():
        subject, seen, real = tiny.trainable("llama"), [], torch.optim.Adam.step

        def step(optimizer):
            real(optimizer)
            kept = [*subject.spans, *optimizer.param_groups[0]["params"], *gradients.trainable.spans]
            kept += [value for state in optimizer.state.values() for value in state.values()]
            kept += [
                weight
                for each in gc.get_objects()
                if type(each) is sharding.Shards
                for weight in each.gathered
            ]
            seen.append(
                sum({w.untyped_storage().data_ptr(): w.untyped_storage().nbytes() for w in kept}.values())
            )

        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(torch.optim.Adam, "step", step)
            fit(gradients := Gradients(subject, USERS, FAST), Ordinary(4, 1, 0), 1e-3, "")
        return seen[0]

    assert on_ranks(2, held) / held() == pytest.approx(0.5, abs=0.02)


def test_ordinary_training_resumes_from_two_ranks_checkpoint_with_adams_state(monkeypatch):
    def trained(saved=None):
        fit(Gradients(subject := tiny.trainable("llama"), USERS, FAST), Ordinary(4, 4, 0), 1e-2, "", saved)
        return torch.cat([weight.detach().flatten() for weight in subject.spans])

    def twice():
        trained(Path("saved"))
        return trained(Path("saved"))

    resumed = on_ranks(2, twice, lambda patch: patch.setattr(loop, "_CHECKPOINT_SECONDS", 0))
    assert checkpoint.load_file("saved")["done"] == 3
    assert all((each - trained()).abs().mean() < 1e-4 for each in (resumed, trained(Path("saved"))))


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
        calls, real = iter(range(10**6)), sharded.ShardedGradients.__call__
        # After the rehearsal and the positive control, and within the private model's training.
        sharded.ShardedGradients.__call__ = lambda *given: (
            os.kill(os.getpid(), signal.SIGKILL) if next(calls) == last else real(*given)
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
