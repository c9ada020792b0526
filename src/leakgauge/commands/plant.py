from pathlib import Path
from typing import TYPE_CHECKING, Any

from leakgauge.commands.config import resolve
from leakgauge.options import Planting, Tuning, option
from leakgauge.workflow.read import Source, load

if TYPE_CHECKING:
    from leakgauge.reporting.results import PlantResult

ARGUMENTS = ("data", "--config")


class CommandOptions(Planting):
    fixed = frozenset(Tuning.model_fields) - {"model", "tune", "max_length", "seed"}
    out: Path = option(Path("leakgauge-canaries"), "folder for the copy")


def plant(data: Source, **keywords: Any) -> "PlantResult":
    """Write a copy of the data with canaries in it, to train on anywhere and then `audit` or `audit_text`."""
    options = resolve(CommandOptions, keywords, for_echo=("reference_models", "label"))
    records = load(data, options, options.label)
    from leakgauge.workflow.audits.plant import plant_canaries, plant_echo

    return (plant_echo if options.echo else plant_canaries)(records, options, options.out)
