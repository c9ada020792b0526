"""Identifiers inside free text: the values of columns that the user names, and common patterns."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

_PATTERNS = {
    "e-mail address": re.compile(r"(?<![\w.+-])[\w.+-]{1,64}@[\w-]{1,63}(?:\.[\w-]{1,63}){1,8}"),
    "number in groups": re.compile(
        r"(?<![\w-])(?:\+\d{1,3} ?)?(?:\(\d{2,4}\) ?)?\d{2,4}(?:[-./]\d{2,4}){1,4}\b"
    ),
    "long number": re.compile(r"\b[A-Z]{0,3}\d{6,20}\b"),
}
_LEAST_DIGITS = 6  # fewer are scores, prices and doses
_LEAST_CHARACTERS = 3


@dataclass(frozen=True)
class Identifier:
    kind: str  # the column or the pattern
    value: str


def identifiers_in(text: str, named: Iterable[Identifier]) -> Iterator[Identifier]:
    """Each as the text spells it. Named values match whole words, in any letter case."""
    for identifier in named:
        if len(identifier.value) >= _LEAST_CHARACTERS and identifier.value.lower() in text.lower():
            for match in re.finditer(rf"(?<!\w){re.escape(identifier.value)}(?!\w)", text, re.IGNORECASE):
                yield Identifier(identifier.kind, match[0])
    for kind, pattern in _PATTERNS.items():
        for value in pattern.findall(text):
            if "@" in value or sum(map(str.isdigit, value)) >= _LEAST_DIGITS:
                yield Identifier(kind, value)
