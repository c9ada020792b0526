"""From sensitive text to a differentially private language model, a verdict and a report."""

import os
from importlib import import_module
from typing import TYPE_CHECKING, Any

from leakgauge.errors import LeakgaugeError, UsageError

if TYPE_CHECKING:
    from leakgauge.pipeline.account import account
    from leakgauge.pipeline.commands import audit, demo, plan, plant, run, train
    from leakgauge.pipeline.report import report

__all__ = [
    "LeakgaugeError",
    "UsageError",
    "account",
    "audit",
    "demo",
    "plan",
    "plant",
    "report",
    "run",
    "train",
]

# PyTorch reads this at its first allocation. Huge pages spare large tensors most of their page faults.
os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")


def __getattr__(name: str) -> Any:
    """Commands load on first use, so that `--help` does not wait for the numerical libraries."""
    if name not in __all__:
        raise AttributeError(f"module 'leakgauge' has no attribute {name!r}")
    module = name if name in ("account", "report") else "commands"
    return getattr(import_module(f"leakgauge.pipeline.{module}"), name)
