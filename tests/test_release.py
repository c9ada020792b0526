"""What a privacy officer gets: the release's documents, the policy and `verify`."""

import html
import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import jsonschema
import pytest
import tiny
import yaml
from cyclonedx.schema import SchemaVersion
from cyclonedx.validation.json import JsonStrictValidator

import leakgauge
from leakgauge import LeakgaugeError, storage
from leakgauge.data.clinical import clinical_records
from leakgauge.release.evidence import schema


@pytest.fixture(scope="module")
def trained(model_folder, tmp_path_factory):
    out = tmp_path_factory.mktemp("trained")
    leakgauge.train(clinical_records(20, 0), model=model_folder, steps=1, out=out)
    return out / "release"


@pytest.fixture(params=["model", "text", "not evaluated"])
def release(request):
    name = {"model": "finished", "text": "synthesized", "not evaluated": "trained"}[request.param]
    found = request.getfixturevalue(name)
    return found if name == "trained" else found[1].release


def edit(path, change):
    value = json.loads(path.read_text())
    change(value)
    path.write_text(json.dumps(value))


def reseal(root):
    files = storage.digests(root)
    del files["manifest.json"]
    edit(root / "manifest.json", lambda manifest: manifest.update(files=files))


def test_the_documents_validate_and_the_release_verifies(release):
    jsonschema.validate(json.loads((release / "report.json").read_text()), schema())
    bom = (release / "bom.cdx.json").read_text()
    validator = JsonStrictValidator(SchemaVersion.V1_6)
    assert validator.validate_str(bom) is None
    assert validator.validate_str(bom.replace("self-supervised", "private")) is not None
    result = leakgauge.verify(release)
    assert (result.verdict, result.files) == ("pass", len(storage.digests(release)) - 1)
    assert result.epsilon == pytest.approx(result.guarantee.epsilon, rel=1e-3)
    assert "cannot prove" in str(result)
    words = (release / "report.html").read_text() + (release / "README.md").read_text()
    assert not re.search(r"complian|anonym|de-identified|Para 52|§2\.4 Data", words, re.IGNORECASE)
    assert "<img" not in words.replace("\\<img", "")


def test_the_published_schema_is_the_current_one():
    assert json.loads((Path(__file__).parents[1] / "docs" / "report.schema.json").read_text()) == schema()


def test_verify_needs_no_pytorch_and_no_run_folder(finished):
    shutil.copytree(finished[1].release, "r")
    line = f"-X importtime -m leakgauge verify r --fingerprint {finished[1].fingerprint}"
    done = subprocess.run([sys.executable, *line.split()], capture_output=True, text=True)
    assert (done.returncode, done.stdout[:4]) == (0, "PASS")
    assert not {"torch", "transformers"} & {
        row.rpartition("|")[2].strip() for row in done.stderr.splitlines()
    }


@pytest.mark.parametrize(
    ("tamper", "problem"),
    [
        (lambda r: (r / "model/config.json").write_text("{}"), "'model/config.json' was changed"),
        (lambda r: (r / "model/.notes").touch(), "'model/.notes' was added"),
        (lambda r: (r / "link").symlink_to("model"), "'link' was added"),
        (lambda r: (r / "README.md").unlink(), "'README.md' is missing"),
        (lambda r: (r / "manifest.json").unlink(), "manifest.json is missing"),
        (lambda r: (r / "manifest.json").write_text("["), "manifest.json cannot be read"),
        (lambda r: (r / "guarantee.json").unlink(), "guarantee.json cannot be read"),
    ],
)
def test_a_changed_added_or_missing_file_is_named(finished, tamper, problem):
    tamper(shutil.copytree(finished[1].release, Path("r")))
    result = leakgauge.verify("r")
    assert result.verdict == "fail"
    assert problem in str(result)


@pytest.mark.parametrize(
    ("place", "value", "problem"),
    [
        ("guarantee.epsilon", 7.0, "The plan costs epsilon"),
        ("guarantee.spends.2.event.steps", 40, "The plan costs epsilon"),
        ("guarantee.rungs.0.plan.steps", 40, "The plan costs epsilon"),
        ("guarantee.rungs.0.plan.sampling_rate", 2, "cannot be read"),
        ("guarantee.rungs.0.proved.advantage", 0.01, "more private than its plan proves"),
        ("guarantee.count.noise_multiplier", 3, "The plan costs epsilon"),
        ("guarantee.labels.threshold", 5, "cannot be priced"),
        ("guarantee.rungs.0.plan.method", None, "users are claimed"),
        ("specification.policy.purpose", "other", "does not match its digest"),
        ("evaluation.gates.0.gain.low", 0, "do not meet the policy"),
    ],
)
def test_a_false_claim_is_caught_even_under_a_new_manifest(synthesized, place, value, problem):
    def change(document):
        *path, last = place.split(".")
        for key in path:
            document = document[int(key) if key.isdigit() else key]
        document[last] = value

    root = shutil.copytree(synthesized[1].release, Path("r"))
    for name in ("report.json", "guarantee.json")[: 1 + place.startswith("guarantee")]:
        edit(root / name, change)
    reseal(root)
    assert problem in str(leakgauge.verify(root))
    assert "not the one that was given" in str(leakgauge.verify(root, synthesized[1].run.fingerprint))


def test_a_row_is_computed_or_declared_only_with_its_evidence(finished, trained):
    def statuses(release):
        standards = json.loads((release / "report.json").read_text())["standards"]
        return {
            (p["reference"], p["asks"].split()[-1]): p["status"] for s in standards for p in s["provisions"]
        }

    rows = (
        ("Annex IV 1(a)", "purpose"),
        ("Para 46", "model"),
        ("Para 55 (iii)", "regurgitation"),
        ("§2.2", "little"),
    )
    assert [statuses(finished[1].release)[row] for row in rows] == [
        "declared",
        "not assessed",
        "computed",
        "computed",
    ]
    assert [statuses(trained)[row] for row in rows] == ["not assessed"] * 3 + ["computed"]


def test_the_policy_is_stored_before_training_and_a_change_since_the_plan_shows(model_folder, monkeypatch):
    records, options = clinical_records(30, 0), {"model": model_folder, "out": "a", "purpose": "Triage"}
    planned = leakgauge.plan(records, **options)
    assert planned.policy_digest in planned.report.read_text()
    assert "This is a plan" in planned.report.read_text()
    assert (planned.ledger.runs, Path("a/release").exists()) == (0, False)
    monkeypatch.setattr("leakgauge.methods.tuning.fit_model", None)
    with pytest.raises(TypeError):
        leakgauge.run(records, **options, min_gain=0.05, holdout=0.5)
    page = leakgauge.plan(records, **options, min_gain=0.02).report.read_text()
    assert "Changed since an earlier plan: min_gain was 0.01, and is 0.02" in page
    assert "Changed after training began: min_gain was 0.05, and is 0.02" in page


def test_a_release_without_a_manifest_is_never_a_pass(finished):
    root = shutil.copytree(finished[0]["out"], Path("old"))
    for path in (root / "release").glob("*.*"):
        if path.name != "guarantee.json":
            path.unlink()
    assert leakgauge.verify(root).verdict == "inconclusive"
    (root / "release/model/config.json").write_text("{}")
    assert leakgauge.verify(root).verdict == "fail"
    with pytest.raises(LeakgaugeError, match="not a release"):
        leakgauge.verify("old/private")


def test_a_result_shows_in_a_notebook_as_text(model_folder):
    planned = leakgauge.plan([{tiny.MARKUP: text} for text in clinical_records(20, 0)], model=model_folder)
    assert tiny.MARKUP in str(planned)
    assert html.escape(tiny.MARKUP) in planned._repr_html_()
    assert "<img" not in planned._repr_html_()


@pytest.mark.parametrize(
    ("name", "pattern", "new"),
    [
        ("README.md", r"Epsilon [\d.]+ at", "Epsilon 2 at"),  # another rung's
        ("README.md", "at delta 1e-07", "at delta 1e-09"),
        ("README.md", "removing one record", "removing one user"),
        ("README.md", r"an advantage above [\d.]+\d", "an advantage above 0.01"),
        ("report.html", r"(attacks tried</th>.*?at most )\d+", r"\g<1>50"),
        ("report.html", r"(now or later</th>.*?at most )\d+", r"\g<1>55"),
        ("report.html", r"<strong>Epsilon [\d.]+</strong><br>", "<strong>Epsilon 2</strong><br>"),
        ("report.html", "<strong>Delta 1e-07", "<strong>Delta 1e-09"),
        ("README.md", r"more than \d+ times", "more than 55 times"),
        ("README.md", r"at most [\d,.]+ times as", "at most 7.39 times as"),
        ("README.md", "## Use", "It has epsilon 0.3.\n## Use"),
        ("report.html", r"it is <strong>[\d.]+", "it is <strong>2"),
        ("report.html", r"Total</th><td><strong>[\d.]+", "Total</th><td><strong>8"),
        ("report.html", r"(\(chosen\)</th><td>8</td><td>)[\d.]+", r"\g<1>0.01"),
        ("report.html", r"above <strong>[\d.]+", "above <strong>0.1"),
        ("report.html", "<h1>Pass", "<h1>Certified"),
        ("bom.cdx.json", r'(leakgauge:epsilon",\s+"value": )"[\d.]+', r'\1"1'),
        ("report.json", r'("recipe": {\s+"plan": {\s+"sampling_rate": )[\d.]+', r"\g<1>1"),
        ("model/config.json", "{", '{"swapped": true,'),
    ],
)
def test_a_document_that_disagrees_with_the_guarantee_fails_under_a_new_manifest(
    finished, name, pattern, new
):
    root = shutil.copytree(finished[1].release, Path("r"))
    text, count = re.subn(pattern, new, (root / name).read_text(), count=1)
    (root / name).write_text(text)
    reseal(root)
    assert (count, leakgauge.verify(root).verdict) == (1, "fail")


def test_swapped_text_fails_under_a_new_manifest(synthesized):
    root = shutil.copytree(synthesized[1].release, Path("r"))
    (root / "synthetic.csv").write_text("real notes")
    reseal(root)
    assert leakgauge.verify(root).verdict == "fail"


def test_what_a_file_browser_or_git_adds_is_harmless(finished):
    root = shutil.copytree(finished[1].release, Path("r"))
    for name in (".git/HEAD", ".gitattributes", "model/.DS_Store", "model/._config.json", "Thumbs.db"):
        (root / name).parent.mkdir(exist_ok=True)
        (root / name).write_text("x")
    assert leakgauge.verify(root).problems == ()


def test_a_release_travels(model_folder):
    shutil.copytree(model_folder, "base")
    tokenizer = tiny.tokenizer()
    tokenizer.chat_template = "{% for m in messages %}<start>{{ m.content }}<end>\n{% endfor %}"
    tokenizer.save_pretrained("base")
    chats = [{"messages": [{"role": "assistant", "content": text}]} for text in clinical_records(20, 0)]
    earlier = os.umask(0o027)
    try:
        result = leakgauge.train(
            chats, model="base", steps=1, purpose="Is epsilon 3 enough? | Total | 1", public_count=True
        )
    finally:
        os.umask(earlier)
    files = [path for path in result.model.parent.rglob("*") if path.is_file()]
    assert {path.stat().st_mode & 0o777 for path in files} == {0o640}
    assert not any(str(Path.cwd()).encode() in path.read_bytes() for path in files)
    card = (result.model.parent / "README.md").read_text()
    assert next(yaml.safe_load_all(card))["library_name"] == "peft"
    assert "for using or leaving out the text of one record" in card
    assert json.loads((result.model / "generation_config.json").read_text())["eos_token_id"] == [0, 2]
    assert leakgauge.verify(result.model.parent).problems == ()  # the operator's words are no claim
