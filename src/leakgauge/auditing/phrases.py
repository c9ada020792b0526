"""Text as runs of words, so that a copy is found whatever its letter case, spacing or punctuation."""

import re
import unicodedata

PHRASE_WORDS = 8
# Chinese and Japanese have no spaces, so each of their characters counts as a word.
_WORD = re.compile(r"[\u3040-\u30ff\u3400-\u9fff]|[^\W_\u3040-\u30ff\u3400-\u9fff]+")


def words(text: str) -> list[str]:
    return _WORD.findall(unicodedata.normalize("NFKC", text).casefold())


def phrases(text: str) -> set[str]:
    """Every run of eight words; a shorter text is one phrase."""
    spelled = words(text)
    starts = range(max(len(spelled) - PHRASE_WORDS + 1, 1) if spelled else 0)
    return {" ".join(spelled[start : start + PHRASE_WORDS]) for start in starts}
