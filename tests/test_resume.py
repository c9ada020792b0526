"""An interrupted training takes only the steps that remain."""

import shutil
from pathlib import Path

import pytest
import tiny
import torch
from safetensors.torch import save_file

import leakgauge
from leakgauge.privacy.mechanism import Mechanism
from leakgauge.privacy.plan import Plan
from leakgauge.training import checkpoint, loop


@pytest.fixture
def train(model_folder, monkeypatch):
    monkeypatch.setattr(loop, "_CHECKPOINT_SECONDS", 0)
    real, steps = loop.optimizer_for, []

    def call(out, stop_after=None, **options):
        def count(*_):
            if len(steps) == stop_after:
                raise KeyboardInterrupt
            steps.append(None)

        def counting(*args):
            optimizer = real(*args)
            optimizer.register_step_pre_hook(count)
            return optimizer

        steps.clear()
        monkeypatch.setattr(loop, "optimizer_for", counting)
        options |= {"model": model_folder, "user": "patient", "steps": 7, "batch_size": 8, "max_length": 12}
        result = leakgauge.train(tiny.people([3] * 20), out=out, **options)
        return result, len(steps), next(result.model.glob("*.safetensors")).read_bytes()

    return call


@pytest.mark.parametrize("tune", ["lora", "full"])
def test_resuming_gives_the_model_that_an_unbroken_training_gives(train, tune):
    with pytest.raises(KeyboardInterrupt):
        train("a", 3, no_privacy=True, tune=tune)
    assert train("a", no_privacy=True, tune=tune)[1:] == (4, train("b", no_privacy=True, tune=tune)[2])
    assert not list(Path("a/private/checkpoints").iterdir())


def test_a_private_run_resumes_with_fresh_noise_within_its_plan_and_its_charge(train, monkeypatch):
    with pytest.raises(KeyboardInterrupt):
        train("a", 3)
    shutil.copytree("a", "copy")
    allowed = []
    monkeypatch.setattr(
        loop, "Mechanism", lambda plan, *rest: allowed.append(plan.steps) or Mechanism(plan, *rest)
    )
    result, steps, weights = train("a")
    assert (steps, allowed, result.guarantee.rungs[0].plan.steps) == (4, [4], 7)
    assert result.ledger.epsilon == pytest.approx(result.guarantee.epsilon)
    twin, _, other_weights = train("copy")
    assert (twin.guarantee, twin.ledger.runs) == (result.guarantee, 2)
    assert weights != other_weights


def test_a_private_checkpoint_with_adams_state_resumes(tmp_path):
    """As releases up to 0.3.0 stored it."""
    stored = {"weight": torch.arange(3.0), "step": torch.tensor(5.0)}
    stored |= {name: torch.ones(3) for name in ("exp_avg", "exp_avg_sq")}
    save_file({f"0.{name}": tensor for name, tensor in stored.items()}, tmp_path / "saved")
    weight = torch.nn.Parameter(torch.zeros(3))
    assert checkpoint.restore(tmp_path / "saved", loop.optimizer_for(Plan(1, 1, 9, 1, 1), [weight], 1)) == 5
    assert weight.tolist() == [0, 1, 2]
