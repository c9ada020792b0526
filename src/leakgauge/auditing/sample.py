"""The units that an audit looks at, and which of them the model was trained on."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from leakgauge.models.encode import Example
from leakgauge.models.types import Tokenizer
from leakgauge.privacy.gauges import Scores


@dataclass(frozen=True)
class Sample:
    units: Sequence[Sequence[Example]]  # the records of each
    member: NDArray[np.bool_]  # of each unit
    tokenizer: Tokenizer
    unit: Literal["record", "user"] = "record"
    classified: bool = False  # each record's one target is its label

    @cached_property
    def examples(self) -> list[Example]:
        return [example for records in self.units for example in records]

    @cached_property
    def owner(self) -> NDArray[np.int64]:
        """Each record's unit."""
        return np.repeat(np.arange(len(self.units)), [len(records) for records in self.units])

    @cached_property
    def original(self) -> NDArray[np.int64]:
        """For each unit, the first that has the same text. Copies are one writer."""
        texts, first = iter(self.texts), dict[frozenset[str], int]()
        keys = (frozenset(islice(texts, len(records))) for records in self.units)
        return np.array([first.setdefault(key, unit) for unit, key in enumerate(keys)])

    @cached_property
    def first_on_its_side(self) -> NDArray[np.bool_]:
        first = np.unique(2 * self.original + self.member, return_index=True)[1]
        return np.isin(np.arange(len(self.units)), first)

    @cached_property
    def tokens(self) -> NDArray[np.int32]:
        """The scored tokens, end to end."""
        return np.concatenate([example.targets for example in self.examples])

    @cached_property
    def texts(self) -> list[str]:
        """What each record's scored tokens spell, or all that a classifier reads."""
        targets = [(each.inputs if self.classified else each.targets).tolist() for each in self.examples]
        return list(self.tokenizer.batch_decode(targets, skip_special_tokens=True))

    @cached_property
    def labels(self) -> NDArray[np.int64]:
        """A classifier's. One that it cannot give has -1."""
        return self.tokens.astype(np.int64)

    def by_unit(self, values: Scores) -> Scores:
        """The mean over each unit's records. Not a number is the lowest score."""
        means: Scores = np.bincount(self.owner, values) / np.bincount(self.owner)
        return np.nan_to_num(means, nan=-np.inf)

    def sides(self, scores: Scores) -> tuple[Scores, Scores]:
        return scores[self.member], scores[~self.member]
