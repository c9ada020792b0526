from typing import TYPE_CHECKING, Any

from leakgauge.commands.config import resolve
from leakgauge.options import Gated
from leakgauge.workflow import read

if TYPE_CHECKING:
    from leakgauge.reporting.run_results import RunResult

ARGUMENTS = ("data", "--config")


class CommandOptions(Gated):
    fixed = frozenset({"no_privacy"})


def run(data: read.Source, **keywords: Any) -> "RunResult":
    """Train, attack, gauge and adjust; then report, and release the model that passes."""
    options = resolve(CommandOptions, keywords)
    records = read.to_spend_on(data, options)
    from leakgauge.workflow.run import run_model  # PyTorch loads only once the input is accepted

    return run_model(records, options, read.out_folder(data, options))
