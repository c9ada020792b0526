from typing import TYPE_CHECKING, Any

from leakgauge.commands.config import resolve
from leakgauge.options import Spending as CommandOptions
from leakgauge.workflow import read

if TYPE_CHECKING:
    from leakgauge.reporting.run_results import TrainResult

ARGUMENTS = ("data", "--config")


def train(data: read.Source, **keywords: Any) -> "TrainResult":
    """One model on all the records, with no audit."""
    options = resolve(CommandOptions, keywords)
    records = read.to_spend_on(data, options)
    from leakgauge.workflow.train import train_model

    return train_model(records, options, read.out_folder(data, options))
