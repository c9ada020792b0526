"""`train`: one model on all the records, with no audit."""

from pathlib import Path

from leakgauge.data.shapes import Data
from leakgauge.methods import design, queries, tuning
from leakgauge.options import Spending
from leakgauge.privacy.noised import Declared
from leakgauge.release.contents import Release
from leakgauge.release.policy import store_policy
from leakgauge.reporting.run_results import TrainResult
from leakgauge.workflow.evaluate import evaluate
from leakgauge.workflow.prepare import base_model, census, open_job, scheduled
from leakgauge.workflow.publish import publish


def train_model(data: Data, options: Spending, out: Path) -> TrainResult:
    with open_job(data, options, out) as job:
        session, setup, folder = job.session, job.setup, job.session.folder
        if options.no_privacy:
            records = session.confidential()
            recipe = design.ordinary_recipe(
                scheduled(job, options, records.exact_census), records.summary.usable
            )
            trained = tuning.tuned(folder, setup, records.units, recipe, "model")
            path, guarantee, spent = trained.folder, None, None
        else:
            with session.ledger.lock():
                counts = census(session, options).value
                charge = queries.models_charge(
                    options, design.design_training(scheduled(job, options, counts), counts)
                )
                guarantee = session.pay(charge).value.guarantee
            specification = store_policy(folder, options, text=False)
            model = session.spend(queries.model(folder, setup, charge, 0))
            publish(folder, Release(specification, Declared(guarantee), base_model(setup), (model,)))
            trained, path, spent = model.value, folder.release / "model", session.ledger.spent()
        log = tuning.read_log(trained.folder.parent)
        return TrainResult(
            path,
            guarantee,
            log.tokens_per_second,
            session.confidential().summary,
            log,
            spent,
            evaluate(job, trained),
        )
