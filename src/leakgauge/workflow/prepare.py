"""From the records as read to a private session. All that can fail without the data fails here."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from heapq import nsmallest
from pathlib import Path

from leakgauge.data.shapes import Data
from leakgauge.data.table import column_key
from leakgauge.errors import LeakgaugeError
from leakgauge.methods import checks, cost, queries
from leakgauge.methods.design import budget_of
from leakgauge.methods.setup import Setup, open_setup
from leakgauge.models.base import Base
from leakgauge.models.encode import Example, Units, encode, fingerprint
from leakgauge.options import Gated, Spending, Synthesis
from leakgauge.privacy.census import LEAST_UNITS, Census
from leakgauge.privacy.noised import Declared, Public
from leakgauge.progress import log
from leakgauge.release.contents import BaseModel
from leakgauge.reporting import wording
from leakgauge.session.folder import Key, is_run_folder, open_run
from leakgauge.session.ledger import Ledger
from leakgauge.session.private import PrivateSession, payments
from leakgauge.session.records import encode_units
from leakgauge.training.recipe import Recipe
from leakgauge.workflow import migration
from leakgauge.workflow.read import load_evaluation, load_general, without_collection

_SKETCH = 16  # two files that share half of their records share one of these 998 times in 1,000


@dataclass(frozen=True)
class Job:
    session: PrivateSession
    setup: Setup
    general: list[Example]  # on which a run measures perplexity
    evaluation: Data | None = None  # of --eval
    script: Key = field(default_factory=dict)  # what else the model of a user's script depends on


@dataclass(frozen=True)
class Script:
    """What a user's own training script brings in place of the options."""

    base: Base
    examples: Sequence[Example]  # one for each record
    tuner: Callable[[Path, Units, Recipe], None]
    key: Key


@contextmanager
def open_job(data: Data, options: Spending, out: Path, script: Script | None = None) -> Iterator[Job]:
    ledger, gated = ledger_for(data, options), isinstance(options, Gated)
    budget_of(options)
    if not (options.no_privacy or is_run_folder(out)):  # an earlier run may have paid
        ledger.check(options.top_epsilon, options.delta)
    setup = replace(open_setup(options, script.base), tuner=script.tuner) if script else open_setup(options)
    template = options.template if isinstance(options, Synthesis) else None
    if not options.no_privacy:
        checks.refuse_mixing(setup.base.config)
    units_of = without_collection()(
        partial(
            encode_units,
            data,
            setup.base,
            setup.max_length,
            options,
            template,
            encoded=script.examples if script else (),
        )
    )
    records = units_of(grouping="copies" if options.no_privacy else "distinct")
    if gated and len(records.units) < LEAST_UNITS:
        raise LeakgaugeError(
            f"a run needs at least {LEAST_UNITS} {options.unit}s, and there are {len(records.units)}"
        )
    general = _general_text(options, setup) if isinstance(options, Gated) and not options.classifies else []
    evaluation = load_evaluation(options)
    inputs: Key = {
        "the records": data.rows_digest,
        "the base model": setup.base.identity,
        "--user": ledger.unit,
        "--max-length": setup.max_length,
        "--max-chunks": options.max_chunks,
        "--template": template,
        "the tokens": fingerprint(records.units) if script else None,
    }
    with open_run(out) as folder:
        for line in wording.data_lines(records.summary):
            log.info(line)
        ledger = replace(
            ledger, earlier=frozenset({each.id for each in payments(folder)} | migration.tickets(folder))
        )
        session = PrivateSession(folder, records, inputs, ledger, options.spend_again)
        if options.time:  # while the ledger is not locked
            cost.measured_speed(folder, setup)
        if not options.no_privacy:
            if not isinstance(options, Synthesis) or options.tunes:
                checks.rehearse(folder, setup, gated)
            if migration.tickets(folder):
                session = (
                    migration.resume(folder, setup, options, units_of(grouping="rows"), inputs, ledger)
                    or session
                )
        yield Job(session, setup, general, evaluation, script.key if script else {})


def ledger_for(data: Data, options: Spending) -> Ledger:
    unit = f"user (column {column_key(options.user)!r})" if options.user else "record"
    sketch = tuple(digest.hex() for digest in nsmallest(_SKETCH, set(data.record_digests)))
    return Ledger(
        data.digest, options.dataset, unit, options.budget, len(set(data.people or data.row_digests)), sketch
    )


def census(session: PrivateSession, options: Spending) -> Public[Census]:
    """All that the settings may know of the data."""
    query = queries.census(options)
    return session.spend(query) if query else session.public_census()


def scheduled[T: Spending](job: Job, options: T, counts: Census) -> T:
    """--time, turned into epochs."""
    if not options.time:
        return options
    timed = cost.within_time(
        options, counts, cost.measured_speed(job.session.folder, job.setup), isinstance(options, Synthesis)
    )
    log.info("--time allows about %g epoch(s).", timed.epochs)
    return timed


def base_model(setup: Setup) -> Declared[BaseModel]:
    return Declared(BaseModel(setup.base.name, setup.base.revision, setup.base.commit, setup.base.quantize))


def _general_text(options: Gated, setup: Setup) -> list[Example]:
    passages = load_general(options).records
    general = [each for each in encode(passages, setup.base.tokenizer, setup.max_length) if len(each.ids)]
    if len(general) < 2:
        raise LeakgaugeError("--general-text needs at least two records, one a line")
    return general
