"""The LLM-CEG loop: train down the ladder, attack and gauge each model, release the one that passes."""

from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from leakgauge.auditing import gates, statistics
from leakgauge.auditing.attacks import attack_scores, unit_means
from leakgauge.auditing.gates import Gates, Readings
from leakgauge.lm.encode import Example
from leakgauge.lm.stats import TokenStats
from leakgauge.pipeline import spending, stages
from leakgauge.pipeline.design import design_run
from leakgauge.pipeline.prepare import Job
from leakgauge.privacy import queries
from leakgauge.privacy.gauges import Scores
from leakgauge.privacy.plan import GaugePlan
from leakgauge.progress import log
from leakgauge.reporting import wording
from leakgauge.reporting.results import RunResult, Trial
from leakgauge.store import RunFolder
from leakgauge.training.recipe import TrainingLog


@dataclass(frozen=True)
class _Audit:
    """The scored records, and the base model's pass over them."""

    member: NDArray[np.bool_]  # of each unit
    owner: NDArray[np.int64]  # each record's unit
    texts: list[str]
    reference: TokenStats

    def attacks(self, target: TokenStats) -> dict[str, tuple[Scores, Scores]]:
        scores = attack_scores(target, self.reference, self.texts, self.owner)
        return {name: (s[self.member], s[~self.member]) for name, s in scores.items()}

    def readings(self, scored: Path, plan: GaugePlan) -> Readings:
        target = stages.read_scores(scored, "records")
        return Readings(
            queries.noised_advantage(self.attacks(target).values(), plan),
            queries.noised_gain(
                unit_means(self.reference.loss - target.loss, self.owner)[~self.member], plan
            ),
        )

    def trial(
        self,
        name: str,
        scored: Path,
        training: TrainingLog | None = None,
        epsilon: float | None = None,
        judged: Gates | None = None,
    ) -> Trial:
        """Exact figures, for the private report alone."""
        target, general = stages.read_scores(scored, "records"), stages.read_scores(scored, "general")
        attacks = self.attacks(target)
        tokens = np.bincount(self.owner, target.counts)
        losses = np.bincount(self.owner, target.loss * target.counts) / tokens
        return Trial(
            name,
            epsilon,
            statistics.advantage(attacks),
            statistics.perplexity(losses[~self.member], tokens[~self.member].astype(np.int64)),
            statistics.perplexity(general.loss, general.counts),
            {attack: statistics.attack_result(*sides) for attack, sides in attacks.items()},
            judged,
            training,
        )


def run_loop(folder: RunFolder, job: Job, general: list[Example]) -> RunResult:
    settings = job.settings
    with job.ledger.lock():
        design = design_run(settings, spending.census(folder, job))
        guarantee, gauges = design.guarantee, design.gauges
        ticket = spending.charge(folder, job, guarantee, design.recipes, design.holdout)
    for line in wording.design_lines(design):
        log.info(line)
    split = stages.split(folder, job, design)
    training = [job.units[i] for i in np.flatnonzero(~split.held_out).tolist()]
    audited = np.flatnonzero(split.held_out | split.audited)
    shown = [job.units[i][: design.audit_cap] for i in audited.tolist()]
    corpora = {"records": [record for records in shown for record in records], "general": general}
    owner = np.repeat(np.arange(len(shown)), [len(records) for records in shown])

    scored = stages.scores(folder, job, None, corpora, "base model")
    texts = job.base.tokenizer.batch_decode([example.targets.tolist() for example in corpora["records"]])
    audit = _Audit(split.audited[audited], owner, texts, stages.read_scores(scored, "records"))
    base, trials = audit.trial("base model", scored), []
    if design.baseline:
        scored = stages.baseline(
            folder, job, [r[: design.audit_cap] for r in training], design.baseline, corpora
        )
        trials.append(audit.trial("no privacy", scored, stages.read_log(scored)))

    models, judged = [], []
    for index, (rung, recipe) in enumerate(zip(guarantee.rungs, design.recipes, strict=True)):
        name = f"epsilon {rung.proved.epsilon:g}"
        model = stages.train(folder, job, training, recipe, name)
        job.ledger.use(ticket, f"model {index}", model.digest)
        models.append(model)
        scored = stages.scores(folder, job, model, corpora, name)
        readings = _stored_readings(folder, audit, scored, model.digest, gauges)
        job.ledger.use(ticket, f"gauges {index}", readings)
        gate = gates.judge(readings, gauges, rung.proved.advantage, settings.max_advantage, settings.min_gain)
        judged.append(gate)
        trials.append(audit.trial(name, scored, model.log, rung.proved.epsilon, gate))
        log.info("%s: privacy gate %s, utility gate %s.", name, gate.privacy, gate.utility)
        if gate.contradicts_proof or (gate.passed and not settings.sweep):
            break

    chosen, release = gates.choose(judged, gauges), None
    if chosen is not None:
        release = stages.release(folder, job, models[chosen], guarantee, chosen)
    elif folder.release.exists():
        folder.withdraw()
    return RunResult(
        verdict=gates.verdict(judged, gauges),
        summary=wording.explain(design, judged, chosen, settings),
        guarantee=guarantee,
        chosen=chosen,
        report=folder.private / "report.html",
        release=release,
        base=base,
        trials=tuple(trials),
        data=job.summary,
        trained=len(training),
        audited_members=int(split.audited.sum()),
        held_out=int(split.held_out.sum()),
        reason=design.reason,
        audit_cap=design.audit_cap,
        comparison=design.comparison,
        ledger=job.ledger.spent(),
        ticket=ticket,
        settings=settings.model_dump(mode="json")
        | {"max_length": job.max_length, "revision": job.base.revision},
        versions={
            name: version(name) for name in ("leakgauge", "torch", "transformers", "peft", "dp-accounting")
        },
    )


def _stored_readings(folder: RunFolder, audit: _Audit, scored: Path, model: str, plan: GaugePlan) -> Readings:
    """Drawn once for a model and its records: a second draw would spend more privacy."""
    inputs = (model, audit.member.tolist(), audit.owner.tolist(), audit.texts, plan)
    return folder.value("gauges", inputs, Readings, lambda: audit.readings(scored, plan))
