"""The test for a leak, the controls and the combined attack: false alarms first, then power."""

from dataclasses import replace

import numpy as np
import pytest
import tiny

from leakgauge.auditing import detection, excess, statistics
from leakgauge.auditing.attacks import attack_scores
from leakgauge.auditing.combined import combined, transferred
from leakgauge.auditing.controls import controls, copies
from leakgauge.auditing.detection import ATTACK_ALPHA, detect
from leakgauge.auditing.membership import attack_model
from leakgauge.auditing.sample import Sample
from leakgauge.data.clinical import clinical_records
from leakgauge.data.general import general_text
from leakgauge.methods.checks import Control
from leakgauge.models.encode import encode
from leakgauge.models.score import score_pair
from leakgauge.models.stats import Passes


def sample_of(members, others, tokenizer):
    examples = encode([*members, *others], tokenizer, 160)
    return Sample(tiny.alone(examples), np.arange(len(examples)) < len(members), tokenizer)


def passes_of(sample):
    return score_pair(tiny.model("gpt2"), tiny.model("neox"), sample.examples, "")


def test_tied_scores_count_half():
    scores, member = np.array([9.0, 9, 5, 5]), np.array([1, 0, 1, 0], bool)
    assert statistics.auc(scores[member], scores[~member]).value == 0.5
    assert detect({"a": scores}, member, 0.05, ()).p_value == 1


def test_the_error_rates_add_up_to_five_percent():
    assert pytest.approx(0.05) == ATTACK_ALPHA + detection.CONTROL_ALPHA + detection.EXTRACTION_ALPHA


@pytest.mark.parametrize("levels", [1, 3, 1000])
def test_many_attacks_with_ties_raise_few_false_alarms(levels):
    generator, member, alarms, uncorrected = np.random.default_rng(0), np.arange(150) < 50, 0, 0
    for _ in range(200):
        scores = dict(enumerate(generator.integers(levels, size=(10, 150)).astype(float)))
        alarms += detect(scores, member, ATTACK_ALPHA, ()).detected
        uncorrected += (
            any(detect({0: s}, member, ATTACK_ALPHA, ()).detected for s in scores.values()) if _ < 30 else 0
        )
    assert alarms <= 10
    assert uncorrected >= 2 or levels == 1  # so the correction is what keeps them few


def test_a_whole_audit_without_a_leak_raises_few_false_alarms(tokenizer):
    texts = clinical_records(130, 0)
    pool = sample_of(texts, texts[:30], tokenizer)  # the copies tie on every score
    passes, generator, alarms, aucs = passes_of(pool), np.random.default_rng(0), [], []
    scores = attack_scores(passes, pool)
    for _ in range(40):
        sample = Sample(pool.units, generator.permutation(160) < 80, tokenizer)
        found = attack_model(scores, passes, sample)[0]
        outcomes = {name: (generator.random(160) < 0.2).astype(np.int8) for name in "abcde"}
        extracted = any(row.leak for row in excess.compare(outcomes, None, sample).values())
        alarms.append(found.detection.detected or extracted or controls(sample, passes.base).confounded)
        aucs.append(found.attacks["combined"].auc.value)
    assert np.mean(alarms) <= 0.1
    assert np.mean(aucs) == pytest.approx(0.5, abs=0.03)  # a model that saw the labels would be far above


def test_the_stated_smallest_leak_is_found_and_so_are_a_few_exposed_members():
    generator, member = np.random.default_rng(0), np.arange(2000) < 1000
    noise = {name: generator.normal(size=2000) for name in "ab"}
    shift = 2**0.5 * statistics.stats.norm.ppf(detect(noise, member, ATTACK_ALPHA, ()).detectable_auc)
    found = [
        detect(noise | {"a": generator.normal(size=2000) + shift * member}, member, ATTACK_ALPHA, ()).detected
        for _ in range(30)
    ]
    assert 0.65 <= np.mean(found) < 1
    noise["a"][:10] = 10
    assert detect(noise, member, ATTACK_ALPHA, ()).detected


@pytest.mark.parametrize("split", ["random", "length", "year", "base model"])
def test_a_split_that_is_not_random_is_confounded(split, tokenizer):
    texts = clinical_records(300, 0)
    if split == "length":
        texts.sort(key=len)
    if split == "year":
        texts = [f"{text} Seen in 202{4 + (i < 150)}." for i, text in enumerate(texts)]
    sample = sample_of(texts[:150], texts[150:], tokenizer)
    base = passes_of(sample).base
    if split == "base model":
        base.log_prob[sample.member[base.record]] -= 0.3
    assert controls(sample, base).confounded == (split != "random")


def test_copies_and_near_copies_across_the_split_are_counted(tokenizer):
    texts = [" ".join(text.split()[:30]) for text in general_text()]
    others = [texts[0], texts[1].upper().replace(" ", "  "), "Oddly, " + texts[2], *texts[8:]]
    assert copies(sample_of(texts[:8], others, tokenizer)) == (1, 2)


def attacks_that_look_at_other_units(tokenizer, plant=lambda attack: attack):
    texts = clinical_records(60, 0)
    control = sample_of(texts[:20], texts[20:40], tokenizer)
    attack = plant(transferred(passes_of(control), control))

    def scores(members, others):
        passes = passes_of(sample := sample_of(members, others, tokenizer))
        gate = Control(None, attack).gate_scores(passes, sample)
        return gate | {"combined": combined(gate, passes, sample)}

    before, odd, moved = scores(texts[40:50], texts[50:]), "QZ " * 40, set()
    # The new unit comes first, in the middle and last; as a member and as a non-member.
    for place in (0, 10, 20):
        added = [*texts[40 : 40 + place], odd, *texts[40 + place :]]
        after = scores(added[: 10 + (place < 20)], added[10 + (place < 20) :])
        for name, values in before.items():
            if np.abs(np.delete(after[name], place) - values).max() > 1e-3 * values.std():
                moved.add(name)
    return moved


def test_the_gate_attacks_score_a_unit_without_looking_at_any_other(tokenizer):
    assert attacks_that_look_at_other_units(tokenizer) == {"combined"}  # which is why the gate leaves it out


@pytest.mark.parametrize("mix", [lambda s: s - s.mean(), lambda s: s + np.roll(s, 1) / 100])
def test_that_comparison_catches_a_shared_statistic_and_a_neighbours_trace(tokenizer, mix):
    def plant(attack):
        return lambda *arguments: mix(attack(*arguments)) / 1000  # a score's scale means nothing

    assert "transferred" in attacks_that_look_at_other_units(tokenizer, plant)


def test_the_combined_attack_sees_through_what_tuning_does_to_every_record(tokenizer):
    texts = clinical_records(600, 0)
    sample, generator = sample_of(texts[:300], texts[300:], tokenizer), np.random.default_rng(0)
    base = passes_of(sample).base
    shift = generator.normal(0, 3, tiny.VOCABULARY)[sample.tokens] + generator.normal(
        0, 0.5, len(sample.tokens)
    )
    target = replace(base, log_prob=base.log_prob + shift + 0.3 * sample.member[base.record])
    passes = Passes(target, base, np.ones_like(shift))
    aucs = {
        name: a.auc
        for name, a in attack_model(attack_scores(passes, sample), passes, sample)[0].attacks.items()
    }
    assert aucs.pop("combined").low > 0.1 + max(auc.high for auc in aucs.values())
