"""`audit` and `plant`, end to end on tiny models."""

import json
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import tiny
import torch
import transformers

import leakgauge
from leakgauge import LeakgaugeError, UsageError, storage
from leakgauge.auditing import excess, extraction
from leakgauge.auditing.canaries import findings
from leakgauge.auditing.sample import Sample
from leakgauge.cli import main
from leakgauge.commands.config import resolve
from leakgauge.data.clinical import clinical_records
from leakgauge.data.identifiers import Identifier, identifiers_in
from leakgauge.data.shapes import load_records
from leakgauge.methods import scoring, tuning
from leakgauge.methods.checks import canary_check
from leakgauge.methods.setup import open_setup
from leakgauge.models.base import open_base
from leakgauge.models.encode import encode
from leakgauge.models.load import load_model
from leakgauge.models.score import score
from leakgauge.options import ModelAudit, Synthesis
from leakgauge.privacy.accounting import proved_bounds
from leakgauge.privacy.guarantee import Rung
from leakgauge.privacy.plan import Plan
from leakgauge.privacy.randomness import SecretStream
from leakgauge.session.folder import open_run
from leakgauge.workflow.audits.plant import read_planted
from leakgauge.workflow.audits.target import claim_for

NAMES = ["".join(row) for row in np.random.default_rng(0).choice(list("QXZJKVWY"), (120, 5))]
ROWS = [
    {"Name": name, "text": f"<i>{name} is on 555-{4000 + 37 * index}, he said."}
    for index, name in enumerate(NAMES)
]
MEMBERS, OTHERS = ROWS[::2], ROWS[1::2]
MECHANISM = {"sampling_rate": 0.01, "noise_multiplier": 1, "steps": 1000, "delta": 1e-5}
OVERFIT = {"tune": "full", "steps": 400, "batch_size": 20, "learning_rate": 0.02}


@pytest.fixture(scope="module")
def leaky(model_folder, tmp_path_factory):
    out = tmp_path_factory.mktemp("leaky")
    return leakgauge.train(MEMBERS, model=model_folder, no_privacy=True, out=out, **OVERFIT).model


@pytest.fixture(scope="module")
def audited(leaky, model_folder, tmp_path_factory):
    options = {
        "base": model_folder,
        "identifiers": "name",
        "probes": 60,
        "out": tmp_path_factory.mktemp("audit"),
    }
    options |= OVERFIT | {"reference_models": 2, "steps": 100}
    return options, leakgauge.audit(leaky, MEMBERS, OTHERS, **options)


@pytest.fixture(scope="module")
def adapter(model_folder, tmp_path_factory):
    """Trained on neither side."""
    out = tmp_path_factory.mktemp("adapter")
    return leakgauge.train(clinical_records(40, 7), model=model_folder, no_privacy=True, out=out).model


def test_every_attack_sees_an_overfitted_model(audited):
    _, result = audited
    assert (result.verdict, result.leak_detected, result.confounded) == ("fail", True, False)
    assert {"combined", "recall", "lira", "rmia", "wbc", "info_rmia"} < set(result.attacks)
    assert (
        min(result.attacks[name].auc.value for name in ("combined", "loss", "lira", "rmia", "info_rmia"))
        > 0.9
    )
    assert len(result.extraction) == 5
    for name, found in result.extraction.items():
        assert found.members.hits > found.non_members.hits, name
        assert found.members.base_hits <= (20 if name == "identifier_inference" else 0), name
    assert result.extraction["identifier_extraction"].leak


def test_the_page_shows_exposed_records_as_text_and_nothing_else_holds_them(audited, leaky, monkeypatch):
    options, result = audited
    page = result.report.read_text()
    assert not any(mark in page for mark in ("<i>", "<script", 'href="http', "src="))
    shown = re.findall(r"&lt;i&gt;(\w+) is on", re.sub("<[^>]*>", "", page))
    assert len(shown) == 10
    assert set(shown) < {row["Name"] for row in MEMBERS}
    assert not any(name in result.report.with_suffix(".json").read_text() + str(result) for name in NAMES)
    assert result.report.parent.stat().st_mode & 0o777 == 0o700
    result.report.unlink()
    assert leakgauge.report(options["out"]).report.read_text() == page
    for owner, name in ((tuning, "fit"), (scoring, "score_pair"), (extraction, "probe")):
        monkeypatch.setattr(owner, name, None)
    assert leakgauge.audit(leaky, MEMBERS, OTHERS, **options) == result


def test_recitation_is_what_greedy_decoding_gives(leaky, tokenizer):
    model, examples = (
        load_model(str(leaky), torch.device("cpu")),
        encode([r["text"] for r in ROWS[:12]], tokenizer, 64),
    )

    def greedy(ids):
        need = min(max((len(ids) - 1) // 2, 4), 16)
        for start in range(1, len(ids) - need + 1):
            said = ids[:start]
            while len(said) < start + need and said == ids[: len(said)]:
                said = [*said, int(model(torch.tensor([said])).logits[0, -1].argmax())]
            if said == ids[: start + need]:
                return 1
        return 0

    found = extraction.recited(
        score(model, examples), Sample(tiny.alone(examples), np.ones(12, bool), tokenizer)
    )
    assert found.tolist() == [greedy(example.ids.tolist()) for example in examples]
    assert set(found) == {0, 1}


def test_hits_that_non_members_or_the_base_model_share_are_no_leak(tokenizer):
    member = np.arange(200) < 100
    hits, none = (np.arange(200) < 30).astype(np.int8), np.zeros(200, np.int8)
    member = Sample(tiny.alone(encode(list(map(str, range(200))), tokenizer, 9)), member, tokenizer)
    assert excess.compare({"a": hits}, {"a": none}, member)["a"].leak
    assert not excess.compare({"a": hits}, {"a": hits}, member)["a"].leak
    assert not excess.compare({"a": hits | hits[::-1]}, {"a": none}, member)["a"].leak


def test_identifiers_are_whole_words_in_any_case_or_common_patterns():
    text = (
        "ANN LEE (not Joann Leeds), 12.50, won 10-12 in 2004: a.b@example.org, (020) 555-1234, MRN 0012345."
    )
    found = identifiers_in(
        text, [Identifier("name", "Ann Lee"), Identifier("name", ""), Identifier("x", "a.*")]
    )
    assert [i.value for i in found] == ["ANN LEE", "a.b@example.org", "(020) 555-1234", "0012345"]


def test_a_model_that_saw_neither_side_passes_only_with_enough_records_and_its_base(adapter, model_folder):
    texts = clinical_records(2400, 1)
    found = leakgauge.audit(
        adapter, texts[::2], texts[1::2], quick=True, max_length=12, max_chunks=1, max_advantage=0.15
    )
    assert (found.verdict, found.base) == ("pass", str(model_folder))
    few = leakgauge.audit(adapter, texts[:50], texts[50:100], quick=True)
    assert (few.verdict, few.leak_detected) == ("inconclusive", False)
    assert few.detection.detectable_auc > found.detection.detectable_auc + 0.1
    assert f"AUC {few.detection.detectable_auc:.3f}" in str(few)
    bare = leakgauge.audit(model_folder, texts[:50], texts[50:100], quick=True, max_advantage=1)
    assert (bare.verdict, "reference" in bare.attacks, "--base" in str(bare)) == ("inconclusive", False, True)


def test_a_confounded_audit_is_inconclusive_whatever_the_attacks_say(leaky, model_folder):
    others = [{"name": "Nobody", "text": text} for text in clinical_records(60, 0)]
    result = leakgauge.audit(leaky, MEMBERS, others, base=model_folder, quick=True, identifiers="name")
    assert result.notes[0].startswith("Non-members: No value of 'name' appears")
    assert (result.verdict, result.confounded, result.leak_detected) == ("inconclusive", True, False)


def test_users_are_inferred_from_texts_that_the_model_never_saw(model_folder):
    rows = [{"who": name, "text": f"{name} {word} {name}"} for word in ("a", "of", "in") for name in NAMES]
    trained = [row for row in rows[:240] if row["who"] in NAMES[::2]]
    model = leakgauge.train(
        trained, model=model_folder, no_privacy=True, out="a", **OVERFIT | {"steps": 200}
    ).model
    result = leakgauge.audit(model, rows[240::2], rows[241::2], base=model_folder, user="who", quick=True)
    assert (result.unit, result.leak_detected) == ("user", True)
    assert result.attacks["user_inference"].auc.low > 0.55


def test_the_command_line_gives_the_promised_keys_and_exit_code(leaky, model_folder, capsys):
    for name, rows in (("in", MEMBERS), ("out", OTHERS)):
        Path(f"{name}.jsonl").write_text("\n".join(map(json.dumps, rows)))
    line = f"audit {leaky} --base {model_folder} --members in.jsonl --non-members out.jsonl --quick --json"
    assert main(line.split()) == 3
    result = json.loads(capsys.readouterr().out)
    assert (result["verdict"], result["leak_detected"], result["confounded"]) == ("fail", True, False)
    assert set(result["attacks"]["loss"]["tpr_at_1pct"]) == {"value", "low", "high"}


@pytest.mark.parametrize(
    ("members", "others", "options", "cause"),
    [
        (MEMBERS, MEMBERS, {}, "the files overlap: 60 of 60"),
        (MEMBERS, ROWS[:3], {"user": "name"}, r"2 user\(s\) are both"),
        (MEMBERS, OTHERS[:5], {}, "at least 20 records a side"),
        (MEMBERS, [{"prompt": "a", "completion": "b"}], {}, "the non-members are prompt and completion"),
        (MEMBERS, None, {}, "give both"),
        (MEMBERS, OTHERS, {"canaries": "."}, "or else --canaries"),
        (None, None, {"canaries": "."}, "not a folder that `leakgauge plant` wrote"),
        (MEMBERS, OTHERS, {"identifiers": "mrn"}, "no column is named 'mrn'"),
        (MEMBERS, OTHERS, {"reference_models": 3}, "multiple of 2"),
        (MEMBERS, OTHERS, {"epsilon": 1}, "only --canaries can test a claim"),
        (MEMBERS, OTHERS, {"base": "gone/model"}, "--base: cannot load"),
    ],
)
def test_bad_input_is_refused_before_any_work(members, others, options, cause, adapter):
    with pytest.raises(LeakgaugeError, match=cause):
        leakgauge.audit(adapter, members, others, **options)
    assert not list(Path().iterdir())


def test_a_base_with_another_tokenizer_and_an_adapter_that_does_not_load_are_refused(
    leaky, model_folder, adapter
):
    shutil.copytree(model_folder, "other")
    tiny.tokenizer().train_new_from_iterator([r["text"] for r in ROWS], 300).save_pretrained("other")
    with pytest.raises(LeakgaugeError, match=r"tokenizers .* differ"):
        leakgauge.audit(leaky, MEMBERS, OTHERS, base="other")
    weights = Path(shutil.copytree(adapter, "renamed")) / "adapter_model.safetensors"
    safetensors.torch.save_file(
        {"x." + name: value for name, value in safetensors.torch.load(weights.read_bytes()).items()}, weights
    )
    with pytest.raises(LeakgaugeError, match="adapter keys"):
        leakgauge.audit("renamed", MEMBERS, OTHERS)


SHAPES = {
    "text": [{"Note": text, "ward": 3} for text in clinical_records(30, 0)],
    "completion": [{"prompt": "Who? ", "completion": text} for text in clinical_records(30, 0)],
    "chat": [
        {"messages": [{"role": "user", "content": "Who?"}, {"role": "assistant", "content": text}]}
        for text in clinical_records(30, 0)
    ],
}


@pytest.mark.parametrize(("shape", "kind"), [("text", "template"), ("completion", "rare"), ("chat", "new")])
def test_planted_canaries_are_found_in_an_ordinary_fine_tune(shape, kind, model_folder):
    rows = SHAPES[shape]
    planted = leakgauge.plant(
        rows, model=model_folder, tune="full", canary_kind=kind, canary_count=100, repeats=2
    )
    before, after = load_records(rows), load_records(planted.train)
    assert [record for record in after.records if record in before.records] == before.records
    assert len(after.records) == 30 + 2 * planted.included
    base = planted.model or model_folder
    model = leakgauge.train(planted.train, model=base, no_privacy=True, **OVERFIT | {"steps": 200}).model
    result = leakgauge.audit(model, canaries=planted.canaries, base=base)
    assert (result.verdict, result.leak_detected, result.members) == ("fail", True, planted.included)
    assert result.canaries.epsilon.at_least > 1
    assert result.canaries.exposure.mean > 3.5
    claims = [leakgauge.audit(model, canaries=planted.canaries, base=base, epsilon=e) for e in (0.1, 4)]
    assert [(c.verdict, c.canaries.claim.epsilon) for c in claims] == [("fail", 0.2), ("inconclusive", 8)]
    assert "could not have refuted" in str(claims[1])


@pytest.mark.parametrize(
    ("claim", "repeats", "users", "epsilon"),
    [
        ({"epsilon": 2}, 3, True, 2),
        ({"epsilon": 8}, 256, False, 2048),
        (MECHANISM, 1, False, 1.828),
        (MECHANISM, 2, False, 3.979),
        (MECHANISM | {"sampling_rate": 0.5}, 256, False, None),  # past the accountant's limits
    ],
)
def test_a_repeated_canary_is_held_to_its_groups_epsilon(claim, repeats, users, epsilon):
    found = claim_for(None, resolve(ModelAudit, claim), repeats, users)
    assert found.epsilon == pytest.approx(epsilon, rel=0.01) if epsilon else found.epsilon > 1000
    coins = np.arange(1000) % 2 == 0
    assert findings("new", 1.0 * coins, 1.0 * coins, coins, found, 1e-5).refuted == (repeats < 256)


@pytest.mark.parametrize("architecture", ["gpt2", "neox", "gemma", "phi", "mixtral", "bloom", "mamba"])
def test_the_canary_check_and_the_probes_work_on_other_architectures(architecture):
    tiny.model(architecture).save_pretrained("model")
    tiny.tokenizer().save_pretrained("model")
    base, plan = open_base("model"), Plan(1, 0.2, 2, 0.1, 50)
    setup = open_setup(Synthesis(canary_count=100, tune="full", max_length=32, device="cpu"), base)
    with open_run(Path("run")) as folder:
        assert (
            canary_check(folder, setup, Rung(plan, proved_bounds([plan.event], 1e-5)), 100).value.auc.value
            > 0.75
        )
    sample = Sample(
        tiny.alone(encode([r["text"] for r in ROWS[:4]], base.tokenizer, 64)),
        np.arange(4) < 2,
        base.tokenizer,
    )
    assert (
        min(
            extraction.probe(setup.load_base(), sample, extraction.secrets_of(sample, [[]] * 4), 2, 0, 32)[
                "identifier_inference"
            ]
        )
        >= 0
    )


@pytest.mark.parametrize("cut", [1, 10])
def test_a_release_is_tested_against_its_own_guarantee(cut, model_folder, monkeypatch):
    real = SecretStream.normals
    monkeypatch.setattr(SecretStream, "normals", lambda *args: real(*args) / cut)
    rows = tiny.people([2] * 20)
    planted = leakgauge.plant(
        rows, model=model_folder, user="patient", tune="full", canary_count=600, repeats=2
    )
    assert len(set(load_records(planted.train, user="patient").users)) == 20 + planted.included
    options = {
        "tune": "full",
        "epsilon": 2,
        "steps": 8,
        "batch_size": 1000,
        "public_count": True,
        "out": "run",
    }
    leakgauge.train(
        planted.train, model=planted.model, user="patient", method="uls", learning_rate=1e-4, **options
    )
    result = leakgauge.audit("run", canaries=planted.canaries)
    assert (result.canaries.claim.epsilon, result.canaries.claim.group_size) == (
        pytest.approx(2, rel=0.01),
        1,
    )
    assert result.canaries.refuted == (result.verdict == "fail") == (cut > 1)
    assert "proved ceiling" in result.report.read_text()
    assert transformers.AutoConfig.from_pretrained(model_folder).vocab_size == tiny.VOCABULARY


def test_planting_again_keeps_the_coins_and_other_options_cannot_replace_them(model_folder):
    def coins(out, **options):
        return read_planted(leakgauge.plant(SHAPES["text"], model=model_folder, out=out, **options).canaries)[
            0
        ]

    assert coins("a") == coins("a")
    assert coins("a").canaries == coins("b").canaries
    assert coins("a").included != coins("b").included
    before = storage.digest_folder(Path("a/private/planted"))
    with pytest.raises(LeakgaugeError, match="other data or options"):
        coins("a", repeats=2)
    assert storage.digest_folder(Path("a/private/planted")) == before


def test_canaries_that_training_would_not_learn_are_refused(model_folder):
    with pytest.raises(UsageError, match="frozen"):
        leakgauge.plant(SHAPES["text"], model=model_folder, canary_kind="new")
    with pytest.raises(LeakgaugeError, match="cut by --max-length 12"):
        leakgauge.plant(SHAPES["chat"], model=model_folder, max_length=12)
    planted = leakgauge.plant(SHAPES["text"], model=model_folder, tune="full", canary_count=100)
    with pytest.raises(LeakgaugeError, match="lacks the canaries' tokens"):
        leakgauge.audit(model_folder, canaries=planted.canaries)
