from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from leakgauge.commands.config import resolve
from leakgauge.commands.synthesize import FOR_ECHO
from leakgauge.errors import UsageError
from leakgauge.options import Gated, Synthesis, option
from leakgauge.workflow import read

if TYPE_CHECKING:
    from leakgauge.reporting.plan_result import PlanResult

ARGUMENTS = ("data", "--config")


class CommandOptions(Synthesis):
    fixed = frozenset({"no_privacy"})
    out: Path | None = option(None, "run folder in which to store the policy and a page for an assessment")
    tune_on: Path | None = option(None, "file of public text like yours, on which to search for settings")


def plan(data: read.Source, **keywords: Any) -> "PlanResult":
    """What `run` would do or, given one of its options, `synthesize`. It uses the exact counts and spends
    nothing. With `out`, it stores the policy there and writes a page for an impact assessment.
    """
    options = resolve(CommandOptions, keywords, FOR_ECHO)
    records = read.to_spend_on(data, options, options.label)
    of_a_run = {*Gated.model_fields, *FOR_ECHO, "echo", "task", "tune_on"}
    text = not options.classifies and (options.echo or bool(options.model_fields_set - of_a_run))
    if text and options.tune_on:
        raise UsageError("--tune-on searches settings for a model or a classifier, not for synthetic text")
    game = read.check_synthesis(records, options) if text else None
    from leakgauge.workflow.plan import plan_run
    from leakgauge.workflow.search import search_settings

    result = plan_run(records, options, text, game)
    return (
        replace(result, search=search_settings(records, options, options.tune_on))
        if options.tune_on
        else result
    )
