"""What tells members from non-members without the tuned model. If anything does, no attack means much."""

from collections import Counter, defaultdict
from itertools import compress

import numpy as np
from numpy.typing import NDArray
from scipy import sparse
from sklearn.feature_extraction.text import TfidfTransformer
from sklearn.linear_model import Ridge

from leakgauge.auditing import statistics
from leakgauge.auditing.combined import cross_fit
from leakgauge.auditing.detection import CONTROL_ALPHA, detect
from leakgauge.auditing.findings import Controls
from leakgauge.auditing.phrases import PHRASE_WORDS, phrases, words
from leakgauge.auditing.sample import Sample
from leakgauge.models.stats import TokenStats
from leakgauge.privacy.gauges import Scores

_HOLDERS = 50  # of a phrase; more would take quadratic time on a form's fixed words


def controls(sample: Sample, base: TokenStats | None) -> Controls:
    lengths = sample.by_unit(np.array([len(example.ids) for example in sample.examples], np.float64))
    scores = {"text_only": _text_only(sample), "length": lengths}
    if base is not None:
        scores["base_model"] = sample.by_unit(-base.loss)
    either_way = scores | {f"-{name}": -values for name, values in scores.items() if name != "text_only"}
    detection = detect(either_way, sample.member, CONTROL_ALPHA, ["text_only"])
    aucs = {name: statistics.auc(*sample.sides(s), fitted=name == "text_only") for name, s in scores.items()}
    return Controls(detection.detected, detection.p_value, aucs, *copies(sample))


def _text_only(sample: Sample) -> Scores:
    """A classifier on each unit's tokens (Das et al. 2024)."""
    tokens = np.concatenate([example.ids for example in sample.examples])
    units = np.repeat(sample.owner, [len(example.ids) for example in sample.examples])
    counts = sparse.csr_matrix((np.ones(len(tokens)), (units, np.unique(tokens, return_inverse=True)[1])))
    return cross_fit(Ridge(3), TfidfTransformer(sublinear_tf=True).fit_transform(counts), sample.member)


def duplicates(sample: Sample) -> NDArray[np.bool_]:
    """Which records are a non-member's, and a member's too."""
    member, keys = sample.member[sample.owner], [example.ids.tobytes() for example in sample.examples]
    known = set(compress(keys, member))
    return np.array([not own and key in known for key, own in zip(keys, member, strict=True)])


def copies(sample: Sample) -> tuple[int, int]:
    """The number of duplicates, and of other non-members' records that share most phrases with one other."""
    member, exact, holders = sample.member[sample.owner], duplicates(sample), defaultdict(list)
    for index, text in enumerate(dict.fromkeys(compress(sample.texts, member))):
        for phrase in phrases(text):
            holders[phrase].append(index)

    def is_near(text: str) -> bool:
        own = phrases(text)
        shared = Counter(index for phrase in own for index in holders.get(phrase, [])[:_HOLDERS])
        return len(words(text)) >= PHRASE_WORDS and 2 * max(shared.values(), default=0) > len(own)

    return int(exact.sum()), sum(map(is_near, compress(sample.texts, ~member & ~exact)))
