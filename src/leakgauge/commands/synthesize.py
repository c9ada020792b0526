from pathlib import Path
from typing import TYPE_CHECKING, Any

from leakgauge.commands.config import resolve
from leakgauge.options import Synthesis, option
from leakgauge.workflow import read

if TYPE_CHECKING:
    from leakgauge.reporting.run_results import SynthesisResult

ARGUMENTS = ("data", "--config")
FOR_ECHO = ("canary_kind", "repeats", "reference_models")


class CommandOptions(Synthesis):
    fixed = frozenset({"task", "eval"})

    out: Path | None = option(None, "run folder (default: leakgauge-NAME-synthetic, after the data file)")


def synthesize(data: read.Source, **keywords: Any) -> "SynthesisResult":
    """Run, then write synthetic records from the model that passes, and audit that text."""
    options = resolve(CommandOptions, keywords, FOR_ECHO)
    records = read.to_spend_on(data, options, options.label)
    read.check_synthesis(records, options)
    from leakgauge.workflow.synthesize import run_text

    return run_text(records, options, read.out_folder(data, options, "-synthetic"))
