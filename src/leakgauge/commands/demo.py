from typing import TYPE_CHECKING, Any, ClassVar

from pydantic import model_validator

from leakgauge.commands.config import resolve
from leakgauge.data.clinical import clinical_records, clinical_tickets
from leakgauge.options import ENCODER, Reading, Run, option
from leakgauge.workflow import read

if TYPE_CHECKING:
    from leakgauge.reporting.run_results import RunResult

ARGUMENTS = ("--config",)

_QUICK: dict[str, Any] = {"model": ENCODER, "task": "classify", "label": "ward", "tune": "lora", "epochs": 1}
_QUICK |= {"ladder": None, "sweep": False, "no_baseline": True, "canary_count": 300, "public_count": False}
_QUICK |= {"records": 1500, "holdout": 0.4, "out": "leakgauge-demo-quick", "operator": "The demo"}
_QUICK |= {"data_name": "Generated clinical records", "purpose": "Sending each record to its ward"}


class CommandOptions(Run):
    fixed = frozenset(Reading.model_fields) - {"out"} | {"record_level", "method", "records_per_user"}
    fixed |= {"identifiers", "no_privacy", "sweep", "eval", "task", "label", "labels"}
    presets: ClassVar[dict[str, Any]] = {
        "model": "distilbert/distilgpt2",
        "tune": "full",
        "delta": 1e-5,
        "public_count": True,
    }
    presets |= {
        "ladder": (8, 2, 0.5),
        "holdout": 0.5,
        "probes": 8,
        "max_advantage": 0.25,  # 500 held-out records can show little less
        "sweep": True,
        "out": "leakgauge-demo",
    }
    records: int = option(1000, "number of records to generate", ge=10, le=1_000_000)
    quick: bool = option(False, "a small classifier in place of the paper's experiment: two minutes or less")

    @model_validator(mode="before")
    @classmethod
    def _the_papers_settings(cls, given: dict[str, Any]) -> dict[str, Any]:
        return (
            cls.presets
            | ({"ladder": None} if "epsilon" in given else {})
            | (_QUICK if given.get("quick") else {})
            | given
        )


def demo(**keywords: Any) -> "RunResult":
    """The LLM-CEG experiment on generated clinical records or, with `quick`, a classifier of them."""
    options = resolve(CommandOptions, keywords)
    data = (clinical_tickets if options.quick else clinical_records)(options.records, options.seed)
    from leakgauge.workflow.run import run_model

    return run_model(
        read.to_spend_on(data, options, options.label),
        options,
        read.out_folder(data, options),
        with_paper=True,
    )
