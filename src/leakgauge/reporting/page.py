"""The report as one HTML page, with no script and nothing to fetch."""

from jinja2 import Environment, PackageLoader, StrictUndefined

from leakgauge.privacy import accounting
from leakgauge.reporting import charts, paper, wording
from leakgauge.reporting.results import RunResult


def render_page(result: RunResult) -> str:
    environment = Environment(
        loader=PackageLoader("leakgauge", "reporting"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(bound=wording.bound, interval=wording.interval)
    guarantee = result.guarantee
    rungs = dict(zip((trial.name for trial in result.private_trials), guarantee.rungs, strict=False))
    gauges = guarantee.gauges
    return environment.get_template("report.html").render(
        r=result,
        rungs=rungs,
        gauge_epsilon=gauges and accounting.epsilon([gauges.event], guarantee.delta),
        tradeoff=charts.tradeoff(result),
        rocs=[charts.roc(trial, rungs.get(trial.name), result.held_out) for trial in result.trials],
        caps=result.comparison and charts.noise_by_cap(result.comparison, guarantee.rungs[0].plan),
        attack_names=charts.ATTACK_NAMES,
        wording=wording,
        paper=paper,
    )
