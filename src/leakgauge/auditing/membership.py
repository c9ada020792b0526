"""All attacks on one model, as estimates and one test; and the members that they single out."""

from collections.abc import Mapping

import numpy as np
from numpy.typing import NDArray

from leakgauge.auditing import statistics
from leakgauge.auditing.combined import combined
from leakgauge.auditing.detection import ATTACK_ALPHA, detect
from leakgauge.auditing.findings import Exposed, Membership
from leakgauge.auditing.sample import Sample
from leakgauge.models.stats import Passes
from leakgauge.privacy.gauges import Scores

SHOWN_RECORDS, SHOWN_TOKENS = 10, 300


def measure(scores: Mapping[str, Scores], member: NDArray[np.bool_]) -> Membership:
    sides = {name: (values[member], values[~member]) for name, values in scores.items()}
    return Membership(
        {name: statistics.attack_result(*both, fitted=name == "combined") for name, both in sides.items()},
        statistics.advantage(sides),
        detect(scores, member, ATTACK_ALPHA, ["combined"]),
    )


def attack_model(
    scores: Mapping[str, Scores], passes: Passes, sample: Sample, shown: bool = True
) -> tuple[Membership, tuple[Exposed, ...]]:
    """Adds the combined attack, which is fitted on these records and so must steer no release."""
    own = combined(scores, passes, sample)
    return measure({"combined": own, **scores}, sample.member), _most_exposed(
        own, passes, sample
    ) if shown else ()


def _most_exposed(scores: Scores, passes: Passes, sample: Sample) -> tuple[Exposed, ...]:
    members, shift, shown = np.flatnonzero(sample.member), np.nan_to_num(passes.shift, neginf=0), []
    totals = passes.target.sum(shift)
    for unit in members[np.argsort(-scores[members])[:SHOWN_RECORDS]]:
        record = max(np.flatnonzero(sample.owner == unit), key=lambda index: totals[index])
        at = np.flatnonzero(passes.target.record == record)[:SHOWN_TOKENS]
        tokens = sample.tokens[at].tolist()
        # A token may hold part of a character, or lose its space when alone, so prefixes are decoded.
        prefixes = sample.tokenizer.batch_decode([tokens[:end] for end in range(1, len(tokens) + 1)])
        ends = [0, *(len(prefix.rstrip("\ufffd")) for prefix in prefixes)]
        pieces = (prefixes[-1][ends[i] : ends[i + 1]] for i in range(len(tokens)))
        outranks = float((scores[~sample.member] < scores[unit]).mean())
        shown.append(Exposed(outranks, tuple(zip(pieces, shift[at].tolist(), strict=True))))
    return tuple(shown)
