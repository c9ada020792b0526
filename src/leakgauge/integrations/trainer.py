"""transformers' Trainer, with each step's gradient from leakgauge's plan, sampler and ledger."""

import copy
import math
import time
from collections.abc import Callable
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors.torch import load_file, save_file
from transformers.trainer_utils import TrainOutput

from leakgauge.commands.config import resolve
from leakgauge.data.shapes import Data
from leakgauge.errors import LeakgaugeError, UsageError
from leakgauge.integrations import arguments, script
from leakgauge.integrations.callbacks import DiscreetHandler
from leakgauge.integrations.resuming import StepCount, named_checkpoint
from leakgauge.methods import queries
from leakgauge.methods.tuning import checked_gradients, save_model, write_log
from leakgauge.models.encode import Units
from leakgauge.models.load import steadied
from leakgauge.models.tasks import CLASSIFY, saved_task, task_of
from leakgauge.models.weight_types import widen
from leakgauge.options import Run
from leakgauge.privacy.guarantee import epsilon_after
from leakgauge.privacy.mechanism import Mechanism
from leakgauge.privacy.plan import Plan
from leakgauge.privacy.precision import full_precision
from leakgauge.progress import log
from leakgauge.reporting.run_results import RunResult
from leakgauge.session.folder import Key
from leakgauge.training import defaults
from leakgauge.training.loop import Fitted
from leakgauge.training.recipe import Recipe
from leakgauge.training.weights import as_trainable, frozen_in
from leakgauge.workflow import read
from leakgauge.workflow.prepare import Script, open_job
from leakgauge.workflow.run import prepare, run_model

_OPTIONS = (
    *("epsilon", "delta", "user", "record_level", "method", "records_per_user", "public_count"),
    *("dataset", "budget", "spend_again", "max_advantage", "min_gain", "holdout", "probes", "canary_count"),
    *("operator", "data_name", "purpose", "recipients", "legal_basis", "data_origin", "max_length"),
)


class PrivateTrainer(transformers.Trainer):  # type: ignore[misc]
    """Takes Trainer's arguments, with `epsilon`, `user` and others of `leakgauge.run`. See `release`."""

    model: Any

    def __init__(self, model: Any = None, args: Any = None, *more: Any, **keywords: Any) -> None:
        if args is None:
            raise UsageError("PrivateTrainer needs `args`, since their output_dir holds what it has spent")
        arguments.check(args)
        self._given = {name: keywords.pop(name) for name in _OPTIONS if name in keywords}
        self._given |= arguments.as_options(args)
        super().__init__(model, arguments.for_the_loop(args), *more, **keywords)
        self._refuse_what_voids_the_guarantee()
        self.callback_handler.__class__ = DiscreetHandler
        self._out, self._started, self._logged = Path(args.output_dir, "leakgauge"), False, 0
        self._step: Callable[[], None] | None = None  # while training
        self._losses: list[float | None] = []

    def train(self, resume_from_checkpoint: Any = None, trial: Any = None, **keywords: Any) -> TrainOutput:
        """Holds some units out for the attacks, and trains on the rest. A repeat is free."""
        if trial is not None:
            raise arguments.refuse(
                "hyperparameter_search", "every trial would spend; use `leakgauge plan --tune-on`"
            )
        self._resume = named_checkpoint(resume_from_checkpoint or self.args.resume_from_checkpoint)
        self._keywords, self._output = keywords, TrainOutput(0, math.nan, {})
        data, options, own = self._job
        with open_job(data, options, self._out, own) as job:
            self._setup, self._folder = replace(job.setup, checks={}), job.session.folder
            with full_precision():  # before the charge, so that a model which cannot be trained costs nothing
                if not self._started:
                    script.check_untrained(self.model, job.setup.load_base())
                checked_gradients(self._setup, as_trainable(self.model), [], True)
            prepared = prepare(job, options)
            setup, design = prepared.job.setup, prepared.decision.design
            if design.reason:
                log.warning(design.reason)
            if setup.base.head and saved_task(own.base.config) is not CLASSIFY and not self._started:
                script.start_head(self.model, setup.load_base())
            self.guarantee, self._started = design.guarantee, True
            setattr(self.model, script.TRAINED, True)
            model = job.session.spend(queries.model(self._folder, setup, prepared.charge, 0)).value
            StepCount(self._folder, model.folder.parent).close()
            self.model.load_state_dict(load_file(model.folder.with_name("trained.safetensors")), strict=False)
        return self._output

    def release(self) -> RunResult:
        """Attacks the trained model and writes the report. On a pass, the result names the release."""
        if not self._started:
            raise UsageError("call train() before release()")
        data, options, own = self._job
        return run_model(data, options, self._out, script=own)

    def get_train_dataloader(self) -> Any:
        """Only counts an epoch's steps. The mechanism draws their records."""
        return torch.utils.data.DataLoader([{}] * self._steps_an_epoch, batch_size=None)  # type: ignore[arg-type]

    def training_step(self, *_: Any, **__: Any) -> torch.Tensor:
        if not self._step:
            raise UsageError("a private step can be taken only within train()")
        self._step()
        return torch.zeros((), device=self.args.device)

    def log(self, logs: dict[str, float], start_time: float | None = None) -> None:
        for name in [name for name in ("loss", "train_loss") if name in logs and self._step]:
            losses = [each for each in self._losses[self._logged * (name == "loss") :] if each is not None]
            logs[name], self._logged = sum(losses) / len(losses) if losses else math.nan, len(self._losses)
            logs["epsilon"] = epsilon_after(self.guarantee.rungs[0], self._count.taken)
        super().log(logs, start_time)

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        super().save_model(output_dir, _internal_call)
        if self._step and output_dir and _internal_call:
            self._count.mark(output_dir)

    def push_to_hub(self, *_: Any, **__: Any) -> Any:
        raise arguments.refuse(
            "push_to_hub", "it would upload private/ and the checkpoints; share release/ alone"
        )

    def _refuse_what_voids_the_guarantee(self) -> None:
        for name in ("model_init", "compute_loss_func"):
            if getattr(self, name, None):
                raise arguments.refuse(name, "it trains one given model on each record's cross-entropy")
        for name in ("compute_loss", "training_step", "get_train_dataloader"):
            if not getattr(type(self), name).__module__.startswith(("leakgauge.", "transformers.", "trl.")):
                raise arguments.refuse(
                    f"your own {name}", "it draws the batches and computes their loss itself"
                )
        stops = any(
            isinstance(each, transformers.EarlyStoppingCallback) for each in self.callback_handler.callbacks
        )
        if stops or type(self.lr_scheduler).__name__ in ("ReduceLROnPlateau", "GreedyLR"):
            raise arguments.refuse(
                "EarlyStoppingCallback" if stops else "this scheduler", "it follows exact figures"
            )
        if not hasattr(self.train_dataset, "__len__"):
            raise UsageError("PrivateTrainer needs a train_dataset with a length, not a stream")

    @cached_property
    def _job(self) -> tuple[Data, Run, Script]:
        widen(steadied(self.model))
        base = script.base_of(self.model, self.processing_class)
        stated = {"max_length": getattr(self.args, "max_length", None) or 1024, "no_baseline": True}
        options = resolve(Run, stated | self._given | script.model_options(self.model, base))
        self._set_signature_columns_if_needed()

        def is_input(name: str) -> bool:
            return name != options.user and (
                name in (self._signature_columns or ()) or not self.args.remove_unused_columns
            )

        dataset: Any = self.train_dataset
        records = (dataset[index] for index in range(len(dataset)))
        rows, examples = script.read_dataset(
            records, self.data_collator, is_input, base, base.fitted(options.max_length)
        )
        key: Key = {
            "the optimizer": arguments.update_rule(self.args),
            "the model": script.start_digest(self.model),
        }
        return (
            read.to_spend_on(rows, options, options.label),
            options,
            Script(base, examples, self._tune, key),
        )

    def _tune(self, stage: Path, units: Units, recipe: Recipe) -> None:
        plan = recipe.plan
        assert isinstance(plan, Plan)
        self._count, self._logged, self._losses = StepCount(self._folder, stage), 0, []
        checkpoint, done = self._count.resume(self._resume, self.args.output_dir)
        _advise(plan)
        gradients, seconds = checked_gradients(self._setup, as_trainable(self.model), units, True), [1e-9]
        if left := plan.steps - self._count.taken:
            mechanism = Mechanism(replace(plan, steps=left), gradients.sizes)

            def step() -> None:
                started = time.perf_counter()
                self._count.take()  # first, since its result may be seen
                self.model.eval()
                with frozen_in(gradients.trainable, gradients.check.precision), gradients.products():
                    mechanism.step(gradients, gradients.trainable.attach_gradient())
                self._losses.append(gradients.mean_loss())
                seconds.append(time.perf_counter() - started)

            self.args.max_steps, self._steps_an_epoch = done + left, max(round(1 / plan.sampling_rate), 1)
            self._run_steps(step, checkpoint)
        elif checkpoint:
            self._load_from_checkpoint(checkpoint)
        else:
            raise LeakgaugeError(
                "every step that was paid for is taken, and no checkpoint is left; use a new output_dir"
            )
        self._store(stage)
        write_log(stage, recipe, gradients, Fitted(gradients.tokens / sum(seconds), tuple(self._losses)))

    def _run_steps(self, step: Callable[[], None], checkpoint: str | None) -> None:
        self._step = step
        try:
            output = super().train(checkpoint, **self._keywords)
        finally:
            self._step = None
        self._output = output._replace(training_loss=output.metrics["train_loss"])

    def _store(self, stage: Path) -> None:
        trained = {
            name: weight.detach().contiguous()
            for name, weight in self.model.named_parameters()
            if weight.requires_grad
        }
        save_file(trained, stage / "trained.safetensors")
        merges = task_of(self.model) is CLASSIFY and hasattr(self.model, "get_base_model")
        save_model(stage, self._setup, copy.deepcopy(self.model).merge_and_unload() if merges else self.model)


def _advise(plan: Plan) -> None:
    records = round(plan.divisor / plan.sampling_rate)
    better, _ = defaults.schedule(records, records, None, None)
    if plan.divisor < better / 4:
        log.warning("Batches of %.0f are mostly noise. About %d would learn far more.", plan.divisor, better)
