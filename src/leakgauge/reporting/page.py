"""The report as one HTML page, with no script and nothing to fetch."""

from collections.abc import Sequence

from jinja2 import Environment, PackageLoader, StrictUndefined

from leakgauge.auditing.findings import Exposed
from leakgauge.privacy import accounting
from leakgauge.reporting import charts, paper, wording
from leakgauge.reporting.results import AuditResult, RunResult


def render_page(result: RunResult | AuditResult, exposed: Sequence[Exposed]) -> str:
    environment = Environment(
        loader=PackageLoader("leakgauge", "reporting"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(bound=wording.bound, interval=wording.interval)
    environment.globals.update(r=result, exposed=exposed, wording=wording)
    if isinstance(result, AuditResult):
        claim = result.canaries.claim if result.canaries else None
        roc = charts.roc("All attacks", result.attacks, claim.event if claim else None, result.non_members)
        return environment.get_template("audit.html").render(roc=roc)
    guarantee = result.guarantee
    rungs = dict(zip((trial.name for trial in result.private_trials), guarantee.rungs, strict=False))
    events, gauges = {name: rung.plan.event for name, rung in rungs.items()}, guarantee.gauges
    return environment.get_template("report.html").render(
        rungs=rungs,
        gauge_epsilon=gauges and accounting.epsilon([gauges.event], guarantee.delta),
        tradeoff=charts.tradeoff(result),
        rocs=[charts.roc(t.name, t.attacks, events.get(t.name), result.held_out) for t in result.trials],
        caps=result.comparison and charts.noise_by_cap(result.comparison, guarantee.rungs[0].plan),
        paper=paper,
    )
