from typing import TYPE_CHECKING, Any

from leakgauge.commands.config import resolve
from leakgauge.errors import UsageError
from leakgauge.options import Run
from leakgauge.workflow import read

if TYPE_CHECKING:
    from leakgauge.reporting.run_results import RunResult

ARGUMENTS = ("data", "--config")


class CommandOptions(Run):
    fixed = frozenset({"no_privacy"})


def run(data: read.Source, **keywords: Any) -> "RunResult":
    """Train, attack, gauge and adjust; then report, and release the model that passes."""
    options = resolve(CommandOptions, keywords)
    if not options.classifies and any(keywords.get(name) for name in ("label", "labels")):
        raise UsageError("--label and --labels need --task classify; for synthetic text, use `synthesize`")
    records = read.to_spend_on(data, options, options.label if options.classifies else None)
    from leakgauge.workflow.run import run_model  # PyTorch loads only once the input is accepted

    return run_model(records, options, read.out_folder(data, options))
