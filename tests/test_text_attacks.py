"""Attacks on synthetic text, against slow references and planted copies."""

import json
import math
import subprocess
import sys
from collections import Counter
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import linalg

import leakgauge
from leakgauge import LeakgaugeError, UsageError
from leakgauge.auditing import excess
from leakgauge.auditing.membership import measure
from leakgauge.auditing.text import echo, members, ngrams, rare, similarity, utility
from leakgauge.data.labelled import Labelled
from leakgauge.models import embed

TEXTS = st.lists(st.lists(st.sampled_from("abcd"), max_size=7).map(" ".join), min_size=1, max_size=6)


def prose(count, seed):
    """Independent texts of one kind, with words of Zipf's frequencies."""
    generator = np.random.default_rng(seed)
    return [
        " ".join(f"w{n}" for n in generator.zipf(1.3, generator.integers(8, 20)) % 5000) + "."
        for _ in range(count)
    ]


def grams(words, order):
    return [tuple(words[i : i + order]) for i in range(len(words) - order + 1)]


def test_the_papers_vector():
    queries, corpus = ngrams.numbered([["a b c e"], ["a b c", "a b d"]], ngrams.paper_words)
    assert ngrams.log_likelihood(queries, ngrams.count_in(queries, [corpus])[0], 2) == pytest.approx(
        [-4.68213], abs=1e-5
    )


@given(TEXTS, TEXTS, st.integers(1, 4))
def test_n_gram_likelihoods_equal_a_padded_count(asked, texts, order):
    padded = [["<"] * (order - 1) + text.split() + [">"] * (order - 1) for text in texts]
    counts = Counter(gram for words in padded for gram in grams(words, order))
    contexts = Counter(gram[:-1] for gram in counts.elements())
    size = len({word for words in padded for word in words}) + 1
    expected = [
        sum(math.log((counts[g] + 1) / (contexts[g[:-1]] + size)) for g in grams(text.split(), order))
        for text in asked
    ]
    queries, corpus = ngrams.numbered([asked, texts], str.split)
    assert ngrams.log_likelihood(queries, ngrams.count_in(queries, [corpus])[0], order) == pytest.approx(
        expected
    )


@given(TEXTS, st.integers(1, 4))
def test_counts_among_others_leave_out_the_whole_unit(texts, order):
    owner, (queries,) = np.arange(len(texts)) // 2, ngrams.numbered([texts], str.split)
    expected = [
        sum(
            grams(other.split(), order).count(gram)
            for other, o in zip(texts, owner, strict=True)
            if o != unit
        )
        for text, unit in zip(texts, owner, strict=True)
        for gram in grams(text.split(), order)
    ]
    assert (
        ngrams.count_in_others(queries, owner).occurrences[order - 1][queries.left >= order].tolist()
        == expected
    )


def all_grams(texts):
    return [gram for text in texts for order in range(1, 5) for gram in grams(text.split(), order)]


@given(TEXTS, TEXTS)
def test_rare_n_grams_among_members_equal_a_loop(asked, texts):
    expected, synthetic = [], set(all_grams(texts))
    for index, text in enumerate(asked):
        others = Counter(all_grams(asked[:index] + asked[index + 1 :]))
        weights = [(gram, 1 / (1 + others[gram]) ** 2) for gram in all_grams([text])]
        expected.append(sum(w for gram, w in weights if gram in synthetic) / (sum(w for _, w in weights) + 2))
    queries, corpus = ngrams.numbered([asked, texts], str.split)
    counts = ngrams.count_in(queries, [corpus])[0], ngrams.count_in_others(queries, np.arange(len(asked)))
    assert rare.against_others(queries, *counts) == pytest.approx(expected)


@given(TEXTS, st.lists(TEXTS, min_size=1, max_size=4), st.integers(0, 99))
def test_rare_n_grams_of_canaries_equal_a_loop(asked, corpora, seed):
    trained = np.random.default_rng(seed).random((len(corpora) - 1, len(asked))) < 0.5
    counts, expected = [Counter(all_grams(texts)) for texts in corpora], []
    for text, seen in zip(asked, trained.T, strict=True):
        clean, echoes = [c for c, saw in zip(counts[1:], seen, strict=True) if not saw], np.zeros(len(counts))
        for gram in all_grams([text]):
            usual = np.mean([c[gram] for c in clean] or [0])
            echoes += np.log1p([c[gram] for c in counts]) / (1 + 0.3 * usual)
        expected.append(math.log((echoes[0] + 2) / (np.mean(echoes[1:].tolist() or [0]) + 2)))
    queries, *numbered = ngrams.numbered([asked, *corpora], str.split)
    target, *references = ngrams.count_in(queries, numbered)
    assert rare.against_references(queries, target, references, trained) == pytest.approx(expected, abs=1e-9)


def test_jaccard_equals_a_loop_over_sets():
    asked, texts = [*prose(70, 0), ""], [*prose(2100, 1), ""]
    sets = [set(text.split()) for text in texts]
    expected = [
        sorted((len(own & other) / max(len(own | other), 1) for other in sets), reverse=True)[:25]
        for own in (set(text.split()) for text in asked)
    ]
    np.testing.assert_allclose(
        similarity.jaccard(*ngrams.numbered([asked, texts], str.split)), expected, 1e-6
    )


def test_calibration_takes_the_mean_of_probabilities_not_of_logs():
    logs = np.log([[0.3], [0.1], [0.5], [0.2], [0.4]]) - 2000
    assert np.exp(echo.calibrated(list(logs))) == pytest.approx([1])


def test_embeddings_ignore_padding_and_distances_match_the_textbook(model_folder):
    encoder, texts = embed.load_encoder(str(model_folder), torch.device("cpu")), prose(60, 0)
    vectors = embed.embed(encoder, texts)
    alone = encoder.model(torch.tensor([encoder.tokenizer(texts[3]).input_ids])).last_hidden_state[0].mean(0)
    np.testing.assert_allclose(vectors[3], (alone / alone.norm()).detach(), atol=1e-5)
    assert similarity.cosine(vectors[:5], vectors)[:, 0] == pytest.approx(1, abs=1e-5)
    a, b = vectors[:30, :8], vectors[30:, :8]
    spread = np.trace(np.cov(a.T) + np.cov(b.T) - 2 * linalg.sqrtm(np.cov(a.T) @ np.cov(b.T)).real)
    assert utility.frechet(a, b) == pytest.approx(spread + np.square(a.mean(0) - b.mean(0)).sum(), rel=1e-3)


@pytest.mark.parametrize(
    "disguise", [str, str.upper, lambda t: "  " + t.replace(" ", " \n "), lambda t: t.replace(" ", "")]
)
def test_three_percent_of_copies_are_caught_whatever_their_case_or_spacing(disguise):
    inside, outside = prose(500, 0), prose(500, 1)
    result = leakgauge.audit_text(prose(485, 2) + [disguise(text) for text in inside[:15]], inside, outside)
    assert (result.verdict, result.leak_detected, result.confounded) == ("fail", True, False)
    assert (
        result.extraction["whole_copy"].members.hits,
        result.extraction["whole_copy"].non_members.hits,
    ) == (15, 0)
    assert inside[0][:-1] not in str(result) + result.report.with_suffix(".json").read_text()


def test_independent_text_raises_few_alarms():
    real, generator = [[text] for text in prose(200, 0)], np.random.default_rng(0)
    found = members.overlap_of(real, np.arange(200) < 100, prose(1000, 1))
    scores, outcomes, alarms = members.attacks(found, None), members.copies(found, [[]] * 200), 0
    for member in (generator.permutation(200) < 100 for _ in range(40)):
        copied = any(
            row.leak for row in excess.compare(outcomes, None, replace(found.sample, member=member)).values()
        )
        alarms += copied or measure(scores, member).detection.detected
    assert alarms <= 4


def test_the_command_passes_independent_text_without_pytorch():
    for seed, name in enumerate("abc"):
        Path(f"{name}.txt").write_text("\n".join(prose(1500, seed)))
    line = "-X importtime -m leakgauge audit-text a.txt --members b.txt --non-members c.txt --json"
    done = subprocess.run([sys.executable, *line.split()], capture_output=True, text=True)
    result = json.loads(done.stdout)
    assert (done.returncode, result["verdict"], result["leak_detected"]) == (0, "pass", False)
    assert set(result["attacks"]["loss"]["auc"]) == {"value", "low", "high"}
    assert "torch" not in {row.rpartition("|")[2].strip() for row in done.stderr.splitlines()}
    page = Path(result["report"]).read_text()
    assert leakgauge.report("leakgauge-audit-text").report.read_text() == page


def test_identifiers_count_for_users_and_only_beyond_the_non_members():
    def rows(seed):
        return [
            {"who": f"{seed}-{i // 2}", "name": f"N{seed}x{i // 2} Lee", "text": f"N{seed}x{i // 2} Lee: {t}"}
            for i, t in enumerate(prose(80, seed))
        ]

    def audit(named):
        text = [f"{t} {row['name'].lower()}" for t, row in zip(prose(len(named), 2), named, strict=True)]
        return leakgauge.audit_text(text, rows(0), rows(1), user="who", identifiers="name")

    one_side, both = audit(rows(0)[:40]), audit(rows(0)[:40] + rows(1)[:40])
    assert (one_side.unit, one_side.members, one_side.extraction["identifier_extraction"].members.hits) == (
        "user",
        40,
        20,
    )
    assert [r.extraction["identifier_extraction"].leak for r in (one_side, both)] == [True, False]


def test_sides_of_different_kinds_are_confounded_and_bad_calls_are_refused():
    inside = prose(100, 0)
    shifted = leakgauge.audit_text(inside, inside, [f"dear sir {text}" for text in prose(100, 1)])
    assert (shifted.verdict, shifted.confounded, shifted.leak_detected) == ("inconclusive", True, False)
    with pytest.raises(LeakgaugeError, match="overlap"):
        leakgauge.audit_text(inside, inside, inside)
    with pytest.raises(UsageError, match="--non-members"):
        leakgauge.audit_text(inside, inside)
    with pytest.raises(LeakgaugeError, match="plant --echo"):
        leakgauge.audit_text(inside, canaries=".")


def test_a_model_tuned_on_the_text_finds_its_sources(model_folder, monkeypatch):
    monkeypatch.setattr("leakgauge.methods.tuning.default_rate", lambda *_: 0.02)
    inside = ["".join(row) for row in np.random.default_rng(0).choice(list("QXZJKVWY"), (60, 10))]
    options = {"model": model_folder, "encoder": model_folder, "tune": "full", "fine_tune_attack": True}
    found = leakgauge.audit_text(inside[::2] * 80, inside[::2], inside[1::2], **options).attacks
    assert min(found["fine_tuned"].auc.value, found["embedding"].auc.low) > 0.6


def test_another_generator_is_audited_through_planted_files():
    rows = [{"Note": text, "kind": index % 2} for index, text in enumerate(prose(500, 0))]
    planted = leakgauge.plant(rows, echo=True, label="kind", repeats=3)
    files = [
        [json.loads(line) for line in path.read_text().splitlines()]
        for path in (planted.train, *planted.references)
    ]
    game = json.loads(planted.train.with_name("game.json").read_text())
    assert (planted.count, len(files), planted.kind) == (125, 5, "real")
    assert np.sum(game["trained"][1:], axis=0).tolist() == [2] * 125
    for own, included in zip(files, game["trained"], strict=True):
        counts = Counter(" ".join(row["Note"].split()[: game["words"]]) for row in own)
        assert [counts[canary["text"]] for canary in game["canaries"]] == [3 * coin for coin in included]
        assert {row["kind"] for row in own} == {0, 1}

    def generator(own, seed):
        """Repeats five words in a row of some records."""
        return prose(300, seed) + [" ".join(row["Note"].split()[2:7]) for row in own]

    target, *references = (generator(own, seed) for seed, own in enumerate(files, 10))
    options = {"canaries": planted.canaries, "encoder": "none"}
    found = leakgauge.audit_text(target, references=references, **options)
    assert found.verdict == "fail"
    assert min(found.attacks[name].auc.value for name in ("rare_ngrams", "2_gram", "4_gram")) > 0.7
    with pytest.raises(UsageError, match="4 references"):
        leakgauge.audit_text(target, references=references[:2], **options)
    with pytest.raises(UsageError, match="same text"):
        leakgauge.audit_text(target, references=[target, *references[1:]], **options)
    assert leakgauge.plant(rows, echo=True, label="kind", repeats=3) == planted


@pytest.mark.parametrize("echo", [False, True])
def test_planting_again_notices_a_change_in_any_column(echo, model_folder):
    rows, options = (
        [{"text": text, "ward": "a"} for text in prose(300, 0)],
        {"model": model_folder, "echo": echo},
    )
    leakgauge.plant(rows, **options)
    with pytest.raises(LeakgaugeError, match="other data"):
        leakgauge.plant([rows[0] | {"ward": "b"}, *rows[1:]], **options)


def test_utility_tells_useful_text_from_text_with_the_wrong_labels():
    def labelled(seed, names):
        return [
            Labelled(f"{text} {('hot', 'cold')[i % 2]}", names[i % 2])
            for i, text in enumerate(prose(200, seed))
        ]

    good, swapped, dull = (
        utility.utility(made, labelled(1, "ab"), labelled(2, "ab"), utility.linear_classifier, None)
        for made in (labelled(0, "ab"), labelled(0, "ba"), [Labelled("the same words", "a")] * 50)
    )
    assert (
        min(good.accuracy.synthetic.low, good.accuracy.real.low) > 0.9 > 0.1 > swapped.accuracy.synthetic.high
    )
    assert dull.accuracy.synthetic.value == dull.accuracy.commonest_label.value == 0.5
    assert (dull.synthetic.repeated, dull.real.repeated, dull.synthetic.words) == (0.98, 0, (3, 3, 3))
    assert dull.synthetic.distinct_pairs < 0.05 < 0.5 < dull.real.distinct_pairs
