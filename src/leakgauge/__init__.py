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
    from leakgauge.commands.export import export
    from leakgauge.commands.ledger import ledger
    from leakgauge.commands.plan import plan
    from leakgauge.commands.plant import plant
    from leakgauge.commands.report import report
    from leakgauge.commands.run import run
    from leakgauge.commands.sign import sign
    from leakgauge.commands.synthesize import synthesize
    from leakgauge.commands.train import train
    from leakgauge.commands.verify import verify
    from leakgauge.integrations.trainer import PrivateTrainer
    from leakgauge.integrations.trl import PrivateSFTTrainer as PrivateSFTTrainer

__all__ = [
    "LeakgaugeError",
    "PrivateTrainer",
    "UsageError",
    "account",
    "audit",
    "audit_text",
    "demo",
    "export",
    "ledger",
    "plan",
    "plant",
    "report",
    "run",
    "sign",
    "synthesize",
    "train",
    "verify",
]

_INTEGRATIONS = {"PrivateTrainer": "trainer", "PrivateSFTTrainer": "trl"}  # the second needs an extra

# PyTorch reads this at its first allocation. Huge pages spare large tensors most of their page faults.
os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")


def __getattr__(name: str) -> Any:
    """Commands load on first use, so that `--help` does not wait for the numerical libraries."""
    if name in _INTEGRATIONS:
        return getattr(import_module(f"leakgauge.integrations.{_INTEGRATIONS[name]}"), name)
    if name not in __all__:
        raise AttributeError(f"module 'leakgauge' has no attribute {name!r}")
    return getattr(import_module(f"leakgauge.commands.{name}"), name)


def __dir__() -> list[str]:
    return __all__
