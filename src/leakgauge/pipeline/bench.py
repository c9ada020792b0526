"""The split, and the attacks on it, by which every model of a run is judged."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from leakgauge.auditing import statistics
from leakgauge.auditing.attacks import attack_scores
from leakgauge.auditing.findings import Exposed
from leakgauge.auditing.gates import Readings
from leakgauge.auditing.membership import examine
from leakgauge.auditing.sample import Sample
from leakgauge.lm.encode import Example
from leakgauge.lm.stats import Passes
from leakgauge.pipeline import checks, stages
from leakgauge.pipeline.prepare import Job, Units
from leakgauge.privacy import queries
from leakgauge.privacy.gauges import Scores
from leakgauge.privacy.plan import GaugePlan
from leakgauge.reporting.results import Trial
from leakgauge.store import RunFolder


@dataclass(frozen=True)
class Bench:
    split: queries.Split
    training: Units
    audited: list[int]  # the units of the sample
    cap: int  # on each one's records
    sample: Sample
    corpora: stages.Corpora
    control: checks.Control

    def scores(self, passes: Passes) -> dict[str, Scores]:
        """Only attacks that score a unit without looking at any other."""
        return attack_scores(passes, self.sample) | {"transferred": self.control.attack(passes, self.sample)}

    def readings(self, folder: RunFolder, scored: Path, model: str, plan: GaugePlan) -> Readings:
        """Drawn once for a model and its records: a second draw would spend more privacy."""
        sample = self.sample

        def draw() -> Readings:
            passes = stages.read_passes(scored, "records")
            gains = sample.by_unit(passes.base.loss - passes.target.loss)[~sample.member]
            attacks = [sample.sides(scores) for scores in self.scores(passes).values()]
            return Readings(queries.noised_advantage(attacks, plan), queries.noised_gain(gains, plan))

        inputs = (model, sample.member.tolist(), sample.owner.tolist(), sample.texts, plan)
        return folder.value("gauges", inputs, Readings, draw)

    def trial(
        self, name: str, scored: Path, untuned: bool = False, shown: bool = False
    ) -> tuple[Trial, tuple[Exposed, ...]]:
        """Exact figures, for the private report alone. `untuned` takes the base model's side."""
        sample = self.sample
        passes, general = (stages.read_passes(scored, corpus) for corpus in ("records", "general"))
        if untuned:
            passes, general = Passes.alone(passes.base), Passes.alone(general.base)
        found, exposed = examine(self.scores(passes), passes, sample, shown)
        tokens = np.bincount(sample.owner, passes.target.counts)
        losses = np.bincount(sample.owner, passes.target.loss * passes.target.counts) / tokens
        perplexities = (
            statistics.perplexity(losses[~sample.member], tokens[~sample.member].astype(np.int64)),
            statistics.perplexity(general.target.loss, general.target.counts),
        )
        return Trial(
            name, None, found.advantage, *perplexities, found.attacks, None, None, found.detection
        ), exposed


def open_bench(
    folder: RunFolder, job: Job, holdout: float, audit_rate: float, cap: int, general: list[Example]
) -> Bench:
    split = stages.split(folder, job, holdout, audit_rate)
    training = [job.units[i] for i in np.flatnonzero(~split.held_out).tolist()]
    audited = np.flatnonzero(split.held_out | split.audited).tolist()
    shown = [job.units[i][:cap] for i in audited]
    sample = Sample(shown, split.audited[audited], job.base.tokenizer, job.settings.unit)
    corpora = {"records": sample.examples, "general": general}
    return Bench(split, training, audited, cap, sample, corpora, checks.positive_control(folder, job))
