"""`train`: one model on all the records, with no audit."""

from leakgauge.pipeline import design, release, spending, stages
from leakgauge.pipeline.policy import fix_policy
from leakgauge.pipeline.prepare import Job
from leakgauge.pipeline.report import versions
from leakgauge.reporting import dossier
from leakgauge.reporting.results import TrainResult
from leakgauge.store import RunFolder


def train_one(folder: RunFolder, job: Job) -> TrainResult:
    settings = job.settings
    if settings.no_privacy:
        model = stages.train(
            folder, job, job.units, design.ordinary_recipe(settings, job.summary.usable), "model"
        )
        return TrainResult(model.folder, None, model.log.tokens_per_second, job.summary, model.log, None)
    with job.ledger.lock():
        guarantee = design.design_training(settings, spending.census(folder, job))
        recipe = design.recipe_of(settings, guarantee.rungs[0].plan)
        ticket = spending.charge(folder, job, guarantee, recipe)
    specification = fix_policy(folder, settings, "model", "train")
    model = stages.train(folder, job, job.units, recipe, "model")
    job.ledger.use(ticket, "model 0", model.digest)
    made = dossier.implementation(job.base.name, job.base.revision, [model.log], versions())
    evidence = dossier.assemble("not evaluated", (), guarantee, specification, made, chosen=0)
    release.settle(folder, evidence, model.digest, model.copy_into)
    speed, spent = model.log.tokens_per_second, job.ledger.spent()
    return TrainResult(folder.release / "model", guarantee, speed, job.summary, model.log, spent)
