"""From sensitive text to a differentially private language model, a verdict and a report."""

import os
from importlib import import_module
from typing import TYPE_CHECKING, Any

from leakgauge.errors import LeakgaugeError, UsageError

if TYPE_CHECKING:
    from leakgauge.pipeline.account import account
    from leakgauge.pipeline.commands import audit, audit_text, demo, plan, plant, run, synthesize, train
    from leakgauge.pipeline.report import report
    from leakgauge.pipeline.verify import verify

__all__ = [
    "LeakgaugeError",
    "UsageError",
    "account",
    "audit",
    "audit_text",
    "demo",
    "plan",
    "plant",
    "report",
    "run",
    "synthesize",
    "train",
    "verify",
]

# PyTorch reads this at its first allocation. Huge pages spare large tensors most of their page faults.
os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")


def __getattr__(name: str) -> Any:
    """Commands load on first use, so that `--help` does not wait for the numerical libraries."""
    if name not in __all__:
        raise AttributeError(f"module 'leakgauge' has no attribute {name!r}")
    module = name if name in ("account", "report", "verify") else "commands"
    return getattr(import_module(f"leakgauge.pipeline.{module}"), name)


def __dir__() -> list[str]:
    return __all__
