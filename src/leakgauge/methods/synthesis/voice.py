"""How a model is asked for a record, and how it says that the record is over."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from leakgauge.data.labelled import Labelled
from leakgauge.methods.synthesis.features import Ints
from leakgauge.models.encode import encode
from leakgauge.models.types import Tokenizer

_BLANK_LABEL = "Example"
# Without it, a word and a colon read as the start of a program or of a file of settings.
_HEADING = "Things that people wrote, word for word\n\n"


@dataclass(frozen=True)
class Voice:
    """A tuned model has learned the template and the end-of-text token. Another goes on with one line."""

    tokenizer: Tokenizer
    template: str
    max_length: int
    tuned: bool

    @property
    def sharpness(self) -> float:
        """A factor on the logits, so that biases choose words only where they fit."""
        return 1 if self.tuned else 1.25

    @property
    def end(self) -> int:
        return int(self.tokenizer.eos_token_id)

    @cached_property
    def _pieces(self) -> list[str]:
        return list(self.tokenizer.batch_decode([[token] for token in range(len(self.tokenizer))]))

    @property
    def breaks(self) -> Ints:
        """The tokens that end a record."""
        lines = (
            token for token, piece in enumerate(self._pieces) if piece.startswith("\n") and not self.tuned
        )
        return np.array([self.end, *lines])

    @property
    def banned(self) -> Ints:
        """Unless the statistics call for them: line breaks, runs of spaces, and what does not print."""
        odd = (
            token
            for token, piece in enumerate(self._pieces)
            if not (self.tuned or (piece.isprintable() and "  " not in piece))
        )
        return np.array(
            [*self.tokenizer.all_special_ids, *self.tokenizer.added_tokens_decoder, *odd], np.int64
        )

    @property
    def word_starts(self) -> dict[int, str]:
        """The tokens that begin a word."""
        # Some tokenizers drop a leading space when they decode a token alone.
        after = self._tokens(["a"])[0]
        texts = self.decode([np.array([*after, token]) for token in range(len(self.tokenizer))])
        parts = {token: text.split() for token, text in enumerate(texts)}
        return {token: own[1].lower() for token, own in parts.items() if len(own) == 2}

    def prompt(self, label: str, values: Sequence[str] = ()) -> list[int]:
        """`values` are a row's, in its released columns. A tuned model has not learned to read them."""
        if self.tuned:
            asked = Labelled("", label).prompted(self.template)
        else:
            asked = Labelled(
                "", ", ".join(filter(None, [label, *values])).replace("_", " ") or _BLANK_LABEL
            ).prompted(_HEADING + self.template.rstrip())
        (example,) = encode([asked], self.tokenizer, self.max_length, 1024)
        return list(example.inputs[-(self.max_length // 2) :].tolist())

    def prompt_with(self, prompt: list[int], text: str) -> list[int]:
        return [*prompt, *self._tokens([text])[0]][-(self.max_length // 2) :]

    def tokens(self, texts: Sequence[str]) -> list[Ints]:
        """As the model would write them after its prompt."""
        return [np.array(own[: self.max_length], np.int64) for own in self._tokens(texts)]

    def _tokens(self, texts: Sequence[str]) -> list[list[int]]:
        spaced = [text if self.tuned else f" {text}" for text in texts]
        return (
            self.tokenizer(spaced, add_special_tokens=False, split_special_tokens=True).input_ids
            if texts
            else []
        )

    def decode(self, tokens: Sequence[Ints]) -> list[str]:
        rows = [own.tolist() for own in tokens]
        return list(
            self.tokenizer.batch_decode(rows, skip_special_tokens=True, clean_up_tokenization_spaces=False)
        )

    def texts(self, tokens: Sequence[Ints]) -> list[str]:
        return [text.strip() for text in self.decode(tokens)]
