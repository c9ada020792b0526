"""All attacks on one model, as estimates and one test; and the members that they single out."""

from collections.abc import Mapping

import numpy as np

from leakgauge.auditing import statistics
from leakgauge.auditing.combined import combined
from leakgauge.auditing.detection import ATTACK_ALPHA, detect
from leakgauge.auditing.findings import Exposed, Membership
from leakgauge.auditing.sample import Sample
from leakgauge.lm.stats import Passes
from leakgauge.privacy.gauges import Scores

_SHOWN_RECORDS, _SHOWN_TOKENS = 10, 300


def examine(
    scores: Mapping[str, Scores], passes: Passes, sample: Sample
) -> tuple[Membership, tuple[Exposed, ...]]:
    """Adds the combined attack, which is fitted on these records and so must steer no release."""
    scores = {"combined": combined(scores, passes, sample), **scores}
    sides = {name: sample.sides(values) for name, values in scores.items()}
    found = Membership(
        {name: statistics.attack_result(*both, fitted=name == "combined") for name, both in sides.items()},
        statistics.advantage(sides),
        detect(scores, sample.member, ATTACK_ALPHA, ["combined"]),
    )
    return found, _most_exposed(scores["combined"], passes, sample)


def _most_exposed(scores: Scores, passes: Passes, sample: Sample) -> tuple[Exposed, ...]:
    members, shift, shown = np.flatnonzero(sample.member), np.nan_to_num(passes.shift, neginf=0), []
    totals = passes.target.sum(shift)
    for unit in members[np.argsort(-scores[members])[:_SHOWN_RECORDS]]:
        record = max(np.flatnonzero(sample.owner == unit), key=lambda index: totals[index])
        at = np.flatnonzero(passes.target.record == record)[:_SHOWN_TOKENS]
        tokens = sample.tokens[at].tolist()
        # A token may hold part of a character, or lose its space when alone, so prefixes are decoded.
        prefixes = sample.tokenizer.batch_decode([tokens[:end] for end in range(1, len(tokens) + 1)])
        ends = [0, *(len(prefix.rstrip("\ufffd")) for prefix in prefixes)]
        pieces = (prefixes[-1][ends[i] : ends[i + 1]] for i in range(len(tokens)))
        outranks = float((scores[~sample.member] < scores[unit]).mean())
        shown.append(Exposed(outranks, tuple(zip(pieces, shift[at].tolist(), strict=True))))
    return tuple(shown)
