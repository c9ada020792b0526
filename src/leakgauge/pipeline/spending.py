"""The ledger is charged before anything noised is drawn. Hold its lock from the census to the charge."""

import secrets
from typing import Any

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
    noised = folder.value("census", inputs, Census, lambda: queries.noised_census(job.sizes, plan))
    job.ledger.use(ticket, "census", noised)
    return noised


def charge(folder: RunFolder, job: Job, guarantee: Guarantee, *inputs: Any) -> str:
    """Pay for every planned model and gauge. `inputs` is whatever else would make them new ones."""
    ticket = _ticket(folder, job, (job.fingerprint, job.model_inputs, guarantee, inputs))
    count = guarantee.count
    epsilon, delta = (count.epsilon, count.delta) if count else (0, 0)
    job.ledger.charge(ticket, "models", (guarantee.epsilon - epsilon, guarantee.delta - delta), folder.root)
    return ticket


def _ticket(folder: RunFolder, job: Job, inputs: Any) -> str:
    return folder.value("ticket", (inputs, job.ledger.unit), str, secrets.token_hex)
