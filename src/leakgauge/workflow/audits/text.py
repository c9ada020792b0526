"""`audit-text`: attacks that see only synthetic text. PyTorch is imported only if one needs a model."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from leakgauge import storage
from leakgauge.auditing import excess, statistics
from leakgauge.auditing.controls import controls
from leakgauge.auditing.findings import Exposed
from leakgauge.auditing.membership import measure
from leakgauge.auditing.text import echo, members
from leakgauge.auditing.text.members import Overlap
from leakgauge.data.identifiers import Identifier
from leakgauge.data.labelled import searchable
from leakgauge.data.shapes import Data
from leakgauge.errors import UsageError
from leakgauge.options import TextAttacks
from leakgauge.privacy.gauges import Scores
from leakgauge.reporting.audit_result import AuditResult
from leakgauge.session.folder import open_run
from leakgauge.workflow.audits import conclusion
from leakgauge.workflow.audits.game import Game, read_game
from leakgauge.workflow.audits.text_tools import Tools, open_tools
from leakgauge.workflow.reports import write_reports


def audit_files(
    name: str, synthetic: Data, inside: Data, outside: Data, options: TextAttacks, out: Path
) -> AuditResult:
    conclusion.check_files(inside, outside)
    units, named, member = [], [], []
    for data in (inside, outside):
        cells, by_unit = data.identifiers(options.identifiers), defaultdict(list)
        for index in {digest: index for index, digest in enumerate(data.row_digests)}.values():  # copies once
            by_unit[data.people[index] if data.people else index].append(index)
        units += [[searchable(data.records[index]) for index in unit] for unit in by_unit.values()]
        named += [[cell for index in unit for cell in cells[index]] for unit in by_unit.values()]
        member += [data is inside] * len(by_unit)
    overlap = members.overlap_of(units, np.array(member), _texts(synthetic))
    conclusion.check_sample(overlap.sample, options.unit)
    notes = conclusion.file_notes(inside.notes, outside.notes, inside.person_column)
    with open_run(out) as folder:
        tools = open_tools(folder, options, by_default=False)
        result, exposed = audit_members(name, overlap, named, tools, [*synthetic.notes, *notes])
        write_reports(result, exposed)
    return result


def audit_planted(
    name: str, corpora: Sequence[Data], root: Path, options: TextAttacks, out: Path
) -> AuditResult:
    game, texts = read_game(root), list(map(_texts, corpora))
    if len(corpora) != len(game.trained):
        raise UsageError(
            f"{root} has {len(game.trained) - 1} references; give --references with their text, in order"
        )
    if len(set(map(storage.digest, texts))) < len(texts):
        raise UsageError("two of the synthetic files hold the same text; each needs its own generator")
    with open_run(out) as folder:
        result = audit_game(name, game, texts, open_tools(folder, options, by_default=True))
        write_reports(result, ())
    return result


def audit_members(
    name: str,
    overlap: Overlap,
    named: Sequence[Sequence[Identifier]],
    tools: Tools,
    notes: Sequence[str] = (),
) -> tuple[AuditResult, tuple[Exposed, ...]]:
    sample, options = overlap.sample, tools.options
    scores = members.attacks(overlap, tools.embed)
    if options.fine_tune_attack:
        passes = tools.imitate(overlap.synthetic_texts, overlap.texts, paired=True)
        scores["fine_tuned"] = sample.by_unit(passes.base.loss - passes.target.loss)
    result = conclusion.conclude(
        "text",
        (name, None),
        measure(scores, sample.member),
        sample.member,
        options.unit,
        options,
        tools.folder.private / "audit.html",
        [f"{len(overlap.synthetic_texts):,} synthetic records were searched.", *notes, *tools.notes],
        controls(sample, None),
        excess.compare(members.copies(overlap, named), None, sample),
    )
    return result, members.most_exposed(overlap, scores["rare_ngrams"])


def audit_game(
    name: str, game: Game, corpora: Sequence[Sequence[str]], tools: Tools, likelihoods: Sequence[Scores] = ()
) -> AuditResult:
    """The target's corpus and likelihoods come first."""
    texts, options = [canary.text for canary in game.canaries], tools.options
    trained: NDArray[np.bool_] = np.array(game.trained)
    attacked = measure(game_attacks(texts, corpora, trained[1:], tools), trained[0])
    if likelihoods:  # shown for comparison: whoever has only the text cannot run it, so it is in no test
        own = echo.calibrated(likelihoods)
        model = statistics.attack_result(own[trained[0]], own[~trained[0]])
        attacked = replace(attacked, attacks=attacked.attacks | {"model": model})
    note = (
        f"{len(texts):,} {game.kind} canaries of {game.words} words, each included on a coin and repeated "
        f"{game.repeats} time(s); {len(corpora) - 1} reference(s); {len(corpora[0]):,} synthetic records."
    )
    report = tools.folder.private / "audit.html"
    return conclusion.conclude(
        "text", (name, None), attacked, trained[0], "canary", options, report, [note, *tools.notes]
    )


def game_attacks(
    canaries: Sequence[str], corpora: Sequence[Sequence[str]], trained: NDArray[np.bool_], tools: Tools
) -> dict[str, Scores]:
    """The target's corpus comes first. `trained` says which canaries each reference saw."""
    scores = echo.text_attacks(canaries, corpora, trained, tools.embed)
    if tools.options.fine_tune_attack:
        losses = [tools.imitate(corpus, canaries, paired=False).target.loss for corpus in corpora]
        scores["fine_tuned"] = -echo.beyond(losses)
    return scores


def _texts(data: Data) -> list[str]:
    return list(map(searchable, data.records))
