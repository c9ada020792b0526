"""Hits among members beyond those among non-members, who show what chance and shared knowledge give.

An outcome holds, for each unit, 1 for a hit, 0 for a miss and -1 if the attack did not apply.
"""

from collections import Counter
from collections.abc import Mapping, Sequence
from collections.abc import Set as AbstractSet

import numpy as np
from numpy.typing import NDArray
from scipy import stats

from leakgauge.auditing.detection import EXTRACTION_ALPHA
from leakgauge.auditing.findings import Count, Extraction
from leakgauge.auditing.sample import Sample

Outcome = NDArray[np.int8]
LEAST_WORDS = 4  # a shorter record is written by chance


def outcome(hit: Sequence[bool] | NDArray[np.bool_], tried: Sequence[bool] | NDArray[np.bool_]) -> Outcome:
    return np.where(tried, hit, -1).astype(np.int8)


def found_in(said: AbstractSet[str], wanted: Sequence[set[str]]) -> Outcome:
    return outcome([not own.isdisjoint(said) for own in wanted], [bool(own) for own in wanted])


def unshared(units: Sequence[set[str]], sample: Sample) -> list[set[str]]:
    """What several units wrote is no one's secret."""
    writers = Counter(
        item for _, item in {(w, i) for w, own in zip(sample.original, units, strict=True) for i in own}
    )
    return [{item for item in own if writers[item] == 1} for own in units]


def compare(
    target: Mapping[str, Outcome], base: Mapping[str, Outcome] | None, sample: Sample
) -> dict[str, Extraction]:
    """A leak is an excess, among members, of hits that the base model does not have (Fisher's test)."""
    member, extractions = sample.member, {}
    for name, own in target.items():
        sides = [side & (own >= 0) & sample.first_on_its_side for side in (member, ~member)]
        known = base[name] > 0 if base else np.zeros_like(member)
        new = (own > 0) & ~known
        table = [[int((side & new).sum()), int((side & ~new).sum())] for side in sides]
        p_value = float(stats.fisher_exact(np.array(table), alternative="greater").pvalue)
        members, others = (
            Count(int(side.sum()), int(own[side].sum()), int(known[side].sum()) if base else None)
            for side in sides
        )
        extractions[name] = Extraction(members, others, p_value, p_value <= EXTRACTION_ALPHA / len(target))
    return extractions
