"""An interrupted training takes only the steps that remain."""

import shutil
from pathlib import Path

import pytest
import tiny

import leakgauge
from leakgauge.privacy.mechanism import Mechanism
from leakgauge.training import loop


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
    twin, _, other_weights = train("copy", spend_again=True)
    assert (twin.guarantee, twin.ledger.runs) == (result.guarantee, 2)
    assert weights != other_weights
