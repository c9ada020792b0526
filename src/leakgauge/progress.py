"""Progress goes to standard error, so that standard output holds only the result."""

import logging
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NoReturn

from tqdm.auto import tqdm

log = logging.getLogger("leakgauge")


def bar(description: str, total: int, unit: str) -> "tqdm[NoReturn]":
    """A bar with the time left; it is silent when the logger is above INFO."""
    return tqdm(
        desc=description,
        total=total,
        unit=unit,
        unit_scale=total > 10_000,
        smoothing=0.05,
        mininterval=0.2 if sys.stderr.isatty() else 20,
        maxinterval=60,
        disable=log.level > logging.INFO or not total,
    )


@contextmanager
def silenced() -> Iterator[None]:
    """For the inner steps of work that has a bar of its own."""
    level = log.level
    log.setLevel(max(level, logging.WARNING))
    try:
        yield
    finally:
        log.setLevel(level)
