"""From sensitive text to a differentially private language model, a verdict and a report."""

import os
from importlib import import_module
from typing import TYPE_CHECKING, Any

from leakgauge.errors import LeakgaugeError, UsageError

if TYPE_CHECKING:
    from leakgauge.commands.account import account
    from leakgauge.commands.audit import audit
    from leakgauge.commands.audit_text import audit_text
    from leakgauge.commands.demo import demo
    from leakgauge.commands.plan import plan
    from leakgauge.commands.plant import plant
    from leakgauge.commands.report import report
    from leakgauge.commands.run import run
    from leakgauge.commands.synthesize import synthesize
    from leakgauge.commands.train import train
    from leakgauge.commands.verify import verify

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
    return getattr(import_module(f"leakgauge.commands.{name}"), name)


def __dir__() -> list[str]:
    return __all__
