"""What tells members from non-members without the tuned model. If anything does, no attack means much."""

import numpy as np
from scipy import sparse
from sklearn.feature_extraction.text import TfidfTransformer
from sklearn.linear_model import Ridge

from leakgauge.auditing import statistics
from leakgauge.auditing.combined import cross_fit
from leakgauge.auditing.detection import CONTROL_ALPHA, detect
from leakgauge.auditing.findings import Controls
from leakgauge.auditing.phrases import phrases
from leakgauge.auditing.sample import Sample
from leakgauge.lm.stats import TokenStats
from leakgauge.privacy.gauges import Scores


def controls(sample: Sample, base: TokenStats | None) -> Controls:
    lengths = sample.by_unit(np.array([len(example.ids) for example in sample.examples], np.float64))
    scores = {"text_only": _text_only(sample), "length": lengths}
    if base is not None:
        scores["base_model"] = sample.by_unit(-base.loss)
    either_way = scores | {f"-{name}": -values for name, values in scores.items() if name != "text_only"}
    found = detect(either_way, sample.member, CONTROL_ALPHA, ["text_only"])
    aucs = {name: statistics.auc(*sample.sides(s), fitted=name == "text_only") for name, s in scores.items()}
    return Controls(found.detected, found.p_value, aucs, *copies(sample))


def _text_only(sample: Sample) -> Scores:
    """A classifier on each unit's tokens (Das et al. 2024)."""
    tokens = np.concatenate([example.ids for example in sample.examples])
    units = np.repeat(sample.owner, [len(example.ids) for example in sample.examples])
    counts = sparse.csr_matrix((np.ones(len(tokens)), (units, np.unique(tokens, return_inverse=True)[1])))
    return cross_fit(Ridge(3), TfidfTransformer(sublinear_tf=True).fit_transform(counts), sample.member)


def copies(sample: Sample) -> tuple[int, int]:
    """How many non-members' records are a member's too, and how many more share most of their phrases."""
    sides = list(zip(sample.examples, sample.texts, sample.member[sample.owner], strict=True))
    whole = {example.ids.tobytes() for example, _, member in sides if member}
    known = {phrase for _, text, member in sides if member for phrase in phrases(text)}
    others = [text for example, text, member in sides if not member and example.ids.tobytes() not in whole]
    near = sum(2 * len(own & known) > len(own) for own in map(phrases, others))
    return sum(not member for *_, member in sides) - len(others), near
