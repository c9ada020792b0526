"""The units that an audit looks at, and which of them the model was trained on."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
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

    @cached_property
    def examples(self) -> list[Example]:
        return [example for records in self.units for example in records]

    @cached_property
    def owner(self) -> NDArray[np.int64]:
        """Each record's unit."""
        return np.repeat(np.arange(len(self.units)), [len(records) for records in self.units])

    @cached_property
    def tokens(self) -> NDArray[np.int32]:
        """The scored tokens, end to end."""
        return np.concatenate([example.targets for example in self.examples])

    @cached_property
    def texts(self) -> list[str]:
        """What each record's scored tokens spell."""
        targets = [example.targets.tolist() for example in self.examples]
        return list(self.tokenizer.batch_decode(targets, skip_special_tokens=True))

    def by_unit(self, values: Scores) -> Scores:
        """The mean over each unit's records. Not a number is the lowest score."""
        means: Scores = np.bincount(self.owner, values) / np.bincount(self.owner)
        return np.nan_to_num(means, nan=-np.inf)

    def sides(self, scores: Scores) -> tuple[Scores, Scores]:
        return scores[self.member], scores[~self.member]
