"""The figures that a release's pages state, set against its evidence.

The pages are read and not rendered again, so that an earlier version's wording still verifies.
"""

import html
import math
import re
from collections.abc import Iterator

from leakgauge.privacy.guarantee import Guarantee, round_up
from leakgauge.release.evidence import Evidence
from leakgauge.release.policy import DECLARED

_NUMBER = r"(\d[\d,]*(?:\.\d+)?(?:e[-+]?\d+)?)"
_STATEMENT = re.compile(rf"Epsilon {_NUMBER} at delta {_NUMBER} for (.*?) one (record|user)\b")


def check_page(name: str, page: str, evidence: Evidence) -> Iterator[str]:
    text, guarantee = _plain(name, page, evidence), evidence.guarantee
    true = round_up(guarantee.epsilon), float(f"{guarantee.delta:g}"), guarantee.unit
    stated = {(_value(epsilon), _value(delta), unit) for epsilon, delta, _, unit in _STATEMENT.findall(text)}
    if stated != {true}:
        yield f"{name} does not state the guarantee's epsilon, delta and unit, or states others."
    mentioned = set(map(_value, re.findall(rf"(?i)epsilon (?:of |is |at )?{_NUMBER}", text)))
    for figure in mentioned - _epsilons(evidence):
        yield f"{name} gives epsilon {figure:g}, which is not in the evidence."
    for pattern, least in _upper_bounds(evidence):
        for match in re.finditer(pattern.replace("#", _NUMBER), text):
            if _value(match[1]) < least * (1 - 1e-3):
                yield f"{name} says {match[0]!r}, but the evidence allows {round_up(least):g}."
    if name.endswith(".html") and re.findall(r"<h1>(.*?)</h1>", page) != [evidence.verdict.capitalize()]:
        yield f"{name} gives another verdict than the evidence."


def judged_advantage(guarantee: Guarantee, rung: int) -> float:
    """The proved one that the limit was held against. In format 1 that was the model's alone."""
    return guarantee.advantage or (guarantee.rungs[rung].proved.advantage if guarantee.rungs else 1)


def _plain(name: str, page: str, evidence: Evidence) -> str:
    """Without markup, and without what the operator or the model wrote."""
    if name.endswith(".html"):
        page = re.sub(r'(?s)<style>.*?</style>|<p class="(record|fail|aside|brief) said">.*?</p>', " ", page)
        page = html.unescape(re.sub(r"</?(strong|em|b|i|span)\b[^>]*>", "", re.sub(r"</t[dh]>", " |", page)))
    else:
        page = re.sub(r"\\(.)|\*", r"\1", page)
    text, policy = " ".join(page.split()), evidence.specification.policy
    declared = [getattr(policy, part) for part in DECLARED]
    declared += [evidence.specification.operator, evidence.specification.data_name]
    for said in filter(None, (*declared, evidence.implementation.base_model)):
        text = re.sub(rf"(?<=\|)( ?<td[^>]*>| ){re.escape(' '.join(said.split()))}", "", text)
    return " ".join(re.sub(r"</?[a-z][^>]*>", " ", text).split())


def _epsilons(evidence: Evidence) -> set[float]:
    guarantee, policy = evidence.guarantee, evidence.specification.policy
    planned = (policy.epsilon or guarantee.epsilon, *(policy.ladder or ()))
    known = {round_up(guarantee.epsilon), *(rung.proved.epsilon for rung in guarantee.rungs), *planned}
    return known | {float(f"{epsilon:g}") for epsilon in planned}


def _upper_bounds(evidence: Evidence) -> Iterator[tuple[str, float]]:
    """Phrases with a number, and the least that the number may be."""
    guarantee, chosen = evidence.guarantee, evidence.dissemination.released_rung or 0
    proved, judged = judged_advantage(guarantee, chosen), evidence.evaluation.gates
    yield "(?:here it is|Total [|]|in all is) #", guarantee.epsilon
    if guarantee.rungs:
        yield "trained at epsilon #", guarantee.rungs[chosen].proved.epsilon
    yield "at most # times as likely", math.exp(min(guarantee.epsilon, 20))
    yield "Epsilon # Delta", guarantee.epsilon
    yield "(?:plus a chance of|Delta) #", guarantee.delta
    yield "right more than # times", 50 + 50 * proved
    yield "now or later [|] [|] at most #", 50 + 50 * proved
    yield "(?:an advantage above|could reach) #", proved
    for number, rung in enumerate(guarantee.rungs, 1):
        row = rf"Model {number}(?: \(chosen\))? [|] "
        yield row + "# [|]", rung.proved.epsilon
        yield row + "[^|[]+ [|] # [|]", rung.proved.advantage
    if chosen < len(judged):
        yield "attacks tried [|] [|] at most #", 50 + 50 * min(judged[chosen].advantage.high, proved)
        yield "right at most # times", 50 + 50 * judged[chosen].advantage.high
        yield "an advantage of at most #, at 95", judged[chosen].advantage.high


def _value(figure: str) -> float:
    return float(figure.replace(",", ""))
