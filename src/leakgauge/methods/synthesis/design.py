"""How a release of text divides its budget. It follows from the options and the census alone."""

import math
from dataclasses import replace

from leakgauge.auditing import gates
from leakgauge.methods import design
from leakgauge.methods.design import Design
from leakgauge.methods.synthesis import table
from leakgauge.methods.synthesis.columns import KEYS_A_CELL
from leakgauge.options import Synthesis
from leakgauge.privacy import accounting
from leakgauge.privacy.budget import KEY_DELTA, Budget
from leakgauge.privacy.census import Census
from leakgauge.privacy.plan import GaugePlan

# Factors on the noise of the statistics that tell most of single units. More noise costs no privacy.
BLURS = (1.0, 1.35, 1.9, 3.0)
RECORDS_READ = 16  # of each user
_GAUGE_SHARES = 0.12, 0.3  # the most of the squared signal, with a measured and with a proved limit
# Of the squared signal that the gauges leave, among the statistics that the options call for.
WORDING = {"tokens": 7.0, "tokens by label": 50, "token pairs": 11, "lengths": 2}
_COLUMNS = {"column values": 8.0, "column ranges": 4, "columns": 3, "choice of pairs": 3} | {
    f"pairs of columns {number + 1}": 16 / table.ROUNDS for number in range(table.ROUNDS)
}


def design_text(options: Synthesis, census: Census, embedded: bool) -> Design:
    """`embedded` says whether there is an encoder for the class means."""
    budget, units, rungs = design.budget_of(options), census.units, len(options.ladder or [0])
    rates = design.split_rates(options, units) if options.tunes else design.ample_rates(options, units)
    floors, (epsilon, delta) = design.floors(units, *rates, budget), budget.rest
    # With a ladder the user has given the models their epsilons, and the rest should add little to them.
    signal = 1 / accounting.gaussian_noise(
        epsilon * (0.5 if options.ladder else 0.997), delta * (1 - 2 * KEY_DELTA)
    )

    def gauges_for(blurs: int, factor: float, share: float) -> GaugePlan:
        advantages = blurs + rungs * options.tunes
        least = math.sqrt((rungs + advantages / factor**2) / share) / signal
        # Less noise than this would gain little, beside the chance in who was held out.
        return GaugePlan(max(least, 0.2 * math.sqrt(floors[1])), rungs, *floors, 1.0, factor, advantages)

    gauges = gauges_for(len(BLURS), 1, _GAUGE_SHARES[0])
    resolution = gates.advantage_resolution(gauges)
    if design.needs_proof(options, resolution):
        signal = min(signal, 0.997 * design.proved_signal(options, budget))
        gauges = gauges_for(1, 3, _GAUGE_SHARES[1])
    spare = signal**2 - gauges.spend.event.steps / gauges.spend.event.noise_multiplier**2
    budget = _with_statistics(
        budget, options, embedded, rungs, spare / (2 if options.tunes and not options.ladder else 1)
    )
    if options.tunes:
        return design.with_models(options, census, budget, gauges, rates, resolution)
    return replace(design.priced(options, census, budget, gauges, rates, resolution), audit_cap=RECORDS_READ)


def blurs_of(planned: Design) -> tuple[float, ...]:
    return BLURS[: planned.gauges.advantages - len(planned.recipes)]


def _with_statistics(
    budget: Budget, options: Synthesis, embedded: bool, rungs: int, squared_signal: float
) -> Budget:
    shares = WORDING | ({"labels": 5, "accuracy": 3} if options.label else {})
    shares |= _COLUMNS if options.columns else {"class means": 22} if options.label and embedded else {}
    shares |= {"mean embedding": 4} if embedded else {}
    steps = {
        "column values": KEYS_A_CELL * len(options.columns),
        "choice of pairs": table.ROUNDS,
        "accuracy": rungs,
    }
    parts = {name: share / sum(shares.values()) * squared_signal for name, share in shares.items()}
    return budget.with_statistics(parts, steps, {"column values", *["labels"] * (not options.labels)})
