"""Reports as single HTML pages, with no script and nothing to fetch; and the model card."""

import re
from collections.abc import Sequence
from functools import cache
from typing import Any

import yaml
from jinja2 import Environment, PackageLoader, StrictUndefined, select_autoescape

from leakgauge.auditing.findings import Exposed
from leakgauge.privacy import accounting
from leakgauge.release.evidence import Evidence
from leakgauge.release.policy import ATTACKS, DECLARED
from leakgauge.reporting import paper, plain, wording
from leakgauge.reporting.audit_result import AuditResult
from leakgauge.reporting.plan_result import PlanResult
from leakgauge.reporting.run_results import Quoted, RunResult, SynthesisResult


@cache
def _environment() -> Environment:
    environment = Environment(
        loader=PackageLoader("leakgauge.reporting"),
        autoescape=select_autoescape(),
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(bound=wording.bound, interval=wording.interval, n="{:,}".format, md=_markdown)
    environment.globals.update(
        wording=wording, plain=plain, ATTACKS=ATTACKS, DECLARED=DECLARED, paper=paper, accounting=accounting
    )
    return environment


def _markdown(text: str) -> str:
    """On one line, with nothing that Markdown would read as markup."""
    return re.sub(r"[\\`*_{}\[\]<>()#+!|~&$:@]", r"\\\g<0>", " ".join(text.split()))


def _render(template: str, **values: Any) -> str:
    return _environment().get_template(template).render(**values)


def render_evidence(evidence: Evidence) -> str:
    """The page for release. It is given the evidence and nothing else."""
    return _render("evidence.html", e=evidence)


def render_card(evidence: Evidence) -> str:
    """A model hub reads the header, and refuses a base model that it does not know."""
    made, header = evidence.implementation, dict[str, object](tags=["differential-privacy"])
    if evidence.dissemination.synthetic is None:
        classifies = evidence.specification.policy.product == "classifier"
        header["library_name"] = (
            "peft" if made.trainings[0].recipe.lora_r and not classifies else "transformers"
        )
        header["pipeline_tag"] = "text-classification" if classifies else "text-generation"
        header |= {"base_model": made.base_model} if len(made.revision) == 40 else {}  # a commit
    return f"---\n{yaml.safe_dump(header)}---\n\n{_render('card.md', e=evidence)}\n"


def render_plan(result: PlanResult, evidence: Evidence) -> str:
    return _render("plan.html", e=evidence, r=result)


def render_page(result: RunResult | SynthesisResult | AuditResult, quoted: Sequence[Exposed] | Quoted) -> str:
    from leakgauge.reporting import charts

    if isinstance(result, AuditResult):
        return _render("audit.html", r=result, exposed=quoted, charts=charts)
    run, text = (result.run, result) if isinstance(result, SynthesisResult) else (result, None)
    exposed = quoted.by_model if isinstance(quoted, Quoted) else quoted
    shared = {"s": text, "quoted": quoted, "exposed": exposed, "charts": charts}
    return (
        _render("report.html", r=run, e=run.evidence, **shared) if run else _render("ordinary.html", **shared)
    )
