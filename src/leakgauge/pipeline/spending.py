"""The ledger is charged before anything noised is drawn. Hold its lock from the census to the charge."""

import secrets
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from pydantic_core import to_jsonable_python

from leakgauge import store
from leakgauge.errors import LeakgaugeError
from leakgauge.pipeline.design import budget_of
from leakgauge.pipeline.prepare import Job
from leakgauge.privacy import queries
from leakgauge.privacy.budget import Guarantee
from leakgauge.privacy.census import Census, exact_census
from leakgauge.store import RunFolder


def census(folder: RunFolder, job: Job) -> Census:
    """All that the settings may know of the data."""
    plan = budget_of(job.settings).count
    if plan is None:
        return exact_census(job.sizes)
    inputs = (job.fingerprint, plan)
    ticket = _ticket(folder, job, inputs)
    # With room for the whole run, so that a run which cannot finish spends nothing.
    job.ledger.charge(ticket, "count", (plan.epsilon, plan.delta), folder.root, job.settings.top_epsilon)
    return _drawn(
        folder, job, ticket, "census", inputs, Census, lambda: queries.noised_census(job.sizes, plan)
    )


def labels(folder: RunFolder, job: Job, votes: Sequence[str]) -> dict[str, float]:
    """The labels that may be released, with their noised counts."""
    budget, declared = budget_of(job.settings), job.settings.labels
    plan = budget.labels
    assert plan
    inputs = (job.fingerprint, votes, declared, plan)
    ticket, room = _ticket(folder, job, inputs), budget.rest[0] + plan.epsilon
    job.ledger.charge(ticket, "count", (plan.epsilon, plan.delta), folder.root, room)
    select = partial(queries.noised_labels, votes, declared, plan)
    noised = _drawn(folder, job, ticket, "labels", inputs, dict[str, float], select)
    if not noised:
        raise LeakgaugeError(
            f"no label is common enough to be selected privately, which takes about {plan.threshold:,.0f} "
            f"{job.settings.unit}s each; if the labels are no secret, list them with --labels"
        )
    return noised


def charge(folder: RunFolder, job: Job, guarantee: Guarantee, *inputs: Any) -> str:
    """Pay for every planned model and gauge. `inputs` is whatever else would make them new ones."""
    priced = to_jsonable_python(guarantee, exclude={"labels"})  # they have a ticket of their own
    ticket = _ticket(folder, job, (job.fingerprint, job.model_inputs, priced, inputs))
    job.ledger.charge(ticket, "models", guarantee.rest, folder.root)
    return ticket


def _drawn[T](
    folder: RunFolder, job: Job, ticket: str, name: str, inputs: Any, kind: type[T], draw: Callable[[], T]
) -> T:
    """A count is rounded or thresholded, so two draws may agree. A serial tells them apart in the ledger."""

    def build(stage: Path) -> None:
        store.write_json(stage / "value.json", draw())
        (stage / f"serial-{secrets.token_hex(16)}").touch()

    stage = folder.stage(name, inputs, build)
    noised = store.read_json(stage / "value.json", kind)
    job.ledger.use(ticket, name, noised, *(path.name for path in stage.glob("serial-*")))
    return noised


def _ticket(folder: RunFolder, job: Job, inputs: Any) -> str:
    return folder.value("ticket", (inputs, job.ledger.unit), str, secrets.token_hex)
