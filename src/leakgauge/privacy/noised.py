"""The two kinds of value that a release may hold. An exact figure is neither, so mypy keeps it out."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NewType

# Names the ledger's charge for an answer. Only the private session makes one.
Receipt = NewType("Receipt", str)


@dataclass(frozen=True)
class Noised[T]:
    """An answer that was paid for."""

    value: T
    receipt: Receipt

    def then[R](self, process: Callable[[T], R]) -> "Noised[R]":
        """Post-processing is free, if it looks at no private record."""
        return Noised(process(self.value), self.receipt)


@dataclass(frozen=True)
class Declared[T]:
    """What follows from the options, public text and noised answers alone."""

    value: T


type Public[T] = Noised[T] | Declared[T]
