"""The model under audit, wherever it was trained: its base model, and the guarantee that it claims."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from leakgauge import storage
from leakgauge.auditing.findings import Claim
from leakgauge.errors import LeakgaugeError, UsageError
from leakgauge.methods.scoring import Tuned
from leakgauge.methods.setup import Setup, open_setup
from leakgauge.models.base import Base, adapter_config, open_adapter, open_base
from leakgauge.models.encode import Example
from leakgauge.models.tasks import CLASSIFY, GENERATE
from leakgauge.options import ModelAudit
from leakgauge.privacy import accounting
from leakgauge.privacy.plan import Event
from leakgauge.release.evidence import Statement


@dataclass(frozen=True)
class Target:
    own: Base  # the target's name, revision and tokenizer
    base: Base | None
    adapter: bool
    statement: Statement | None  # if leakgauge released it
    virtual_tokens: int = 0  # of prompt tuning

    @property
    def tuned(self) -> Tuned:
        return Tuned(self.own.name, self.own.revision, paired=self.base is not None)

    @property
    def trained_here(self) -> bool:
        """Then it is known how its records were encoded."""
        return bool(self.statement) or Path(self.own.name, "..", "training.json").is_file()

    def setup(self, options: ModelAudit) -> Setup:
        if options.reference_models and not self.base:
            raise UsageError("reference models are tuned from the base model; give --base")
        base = replace(self.base or self.own, tokenizer=self.own.tokenizer, vocabulary=self.own.vocabulary)
        setup, virtual = open_setup(options, base), self.virtual_tokens
        return replace(setup, max_length=self.own.fitted(setup.max_length + virtual) - virtual)

    def check_tokens(self, examples: Sequence[Example]) -> None:
        """The base model reads the target's token numbers, so each must mean the same to both."""
        ids = np.unique(np.concatenate([example.ids for example in examples])).tolist()
        ids = [
            token for token in ids if token < len((self.base or self.own).tokenizer)
        ]  # the rest were added
        spell = self.own.tokenizer.convert_ids_to_tokens
        if self.base and spell(ids) != self.base.tokenizer.convert_ids_to_tokens(ids):
            raise LeakgaugeError(
                f"the tokenizers of {self.own.name!r} and {self.base.name!r} differ, so their losses "
                "cannot be compared; give as --base the model that was tuned, with any tokens added to it"
            )


def open_target(name: str, base_name: str | None, base_needed: bool = True) -> Target:
    """`name` may also be a run folder or its release."""
    for inner in ("release/model", "model"):
        name = str(Path(name, inner)) if Path(name, inner).with_name("guarantee.json").is_file() else name
    statement, config = _statement(Path(name)), adapter_config(name)
    whole, named = (
        open_base(name, task=None) if config is None else None,
        statement.base_model if statement else {},
    )
    if whole and (whole.task is CLASSIFY or not base_needed):  # a classifier's base model knows no labels
        return Target(whole, None, False, statement)
    task = CLASSIFY if config and config.get("task_type") == "SEQ_CLS" else GENERATE
    if config and config.get("base_model_name_or_path"):
        named = {"revision": config.get("revision") or "", **named, "name": config["base_model_name_or_path"]}
    named = {"name": base_name} if base_name else named
    try:
        base = open_base(named["name"], named.get("revision") or None, task) if named else None
    except LeakgaugeError as error:
        raise LeakgaugeError(f"--base: {error}") from error
    if statement and base and not base_name and base.revision != statement.base_model["revision"]:
        raise LeakgaugeError(
            f"{base.name!r} has changed since the model was tuned; give the original as --base"
        )
    if base and statement:
        base = replace(base, quantize=statement.base_model.get("quantization"))
    if whole:
        return Target(whole, base, False, statement)
    if base is None or config is None:
        raise LeakgaugeError(f"the adapter {name!r} does not name its base model; give --base")
    return Target(open_adapter(name, base), base, True, statement, config.get("num_virtual_tokens") or 0)


def _statement(model: Path) -> Statement | None:
    path = model.resolve().with_name("guarantee.json") if model.is_dir() else None
    statement = storage.read_json(path, Statement) if path and path.is_file() else None
    return statement if statement and statement.model_digest == storage.digest_folder(model) else None


def claim_for(target: Target, options: ModelAudit, repeats: int, users: bool) -> Claim | None:
    """A canary's repeats are a group, unless they are one unit of the guarantee."""
    if options.sampling_rate and options.noise_multiplier and options.steps:
        event = Event(options.sampling_rate, options.noise_multiplier, options.steps)
        return _priced(event, options.delta, repeats)
    if options.epsilon:
        return _generic(options.epsilon, options.delta, 1 if users else repeats)
    if target.statement:
        rung = target.statement.guarantee.rungs[target.statement.released_rung]
        alone = users if rung.plan.method else target.statement.guarantee.with_copies and not users
        return _priced(rung.plan.event, rung.proved.delta, 1 if alone else repeats)
    return None


def _priced(single: Event, delta: float, size: int) -> Claim:
    try:
        event = replace(single, group_size=single.group_size * size)
        return Claim(accounting.proved_bounds([event], delta).epsilon, delta, event.group_size, event)
    except UsageError:  # the group is too large for the accountant
        return _generic(accounting.proved_bounds([single], delta).epsilon, delta, size)


def _generic(epsilon: float, delta: float, size: int) -> Claim:
    """Group privacy. No audit can refute a delta of a half, so a larger one makes no difference."""
    growth = sum(math.exp(min(index * epsilon, 50)) for index in range(size))
    return Claim(size * epsilon, min(delta * growth, 0.5), size, None)
