import gc
import json
import subprocess
import sys
from pathlib import Path

import pytest
import tiny
import transformers

import leakgauge
from leakgauge import UsageError
from leakgauge.cli import main
from leakgauge.commands.config import resolve
from leakgauge.data.clinical import clinical_records
from leakgauge.options import Gated, Spending

ACCOUNT = "account --sampling-rate 0.01 --steps 1000 --delta 1e-5 --noise-multiplier 1"


@pytest.fixture
def call(model_folder, capsys):
    Path("notes.txt").write_text("\n".join(clinical_records(120, 0)))
    Path("model").symlink_to(model_folder)

    def run(line):
        capsys.readouterr()
        return main(line.split()), *capsys.readouterr()

    return run


@pytest.mark.parametrize("line", ["--help", "run --help", ACCOUNT, "run missing.csv"])
def test_quick_answers_do_not_import_torch(line):
    done = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "leakgauge", *line.split()], capture_output=True, text=True
    )
    assert done.returncode == ("missing" in line)
    imported = {row.rpartition("|")[2].strip() for row in done.stderr.splitlines()}
    assert "leakgauge.cli" in imported
    assert not {"torch", "transformers"} & imported


def test_json_is_one_object_with_the_promised_keys(call):
    assert json.loads(call(ACCOUNT + " --json")[1])["epsilon"] == pytest.approx(1.83, abs=0.01)
    plan = json.loads(call("plan notes.txt --model model --json")[1])
    assert (plan["data"]["records"], plan["data"]["users"], plan["guarantee"]["unit"]) == (
        120,
        None,
        "record",
    )
    _, out, err = call("train notes.txt --model model --steps 2 --json")
    assert Path(json.loads(out)["model"]).is_dir()
    assert json.loads(out)["tokens_per_second"] > 0
    assert "2/2" in err


@pytest.mark.parametrize(
    ("options", "code", "verdict"),
    [("--holdout 0.3", 4, "inconclusive"), ("--min-gain 0.49 --holdout 0.8", 3, "fail")],
)
def test_the_exit_code_follows_the_verdict(call, monkeypatch, options, code, verdict):
    monkeypatch.setattr("leakgauge.privacy.queries._noised", lambda *_: 0.0)
    found, out, _ = call(f"run notes.txt --model model --steps 2 --public-count --probes 0 --json {options}")
    result = json.loads(out)
    assert (found, result["verdict"], result["release"]) == (code, verdict, None)
    assert result["trials"][0]["epsilon"] is None
    assert (
        set(result["trials"][1]["advantage"])
        == set(result["trials"][1]["perplexity"])
        == {"value", "low", "high"}
    )
    assert call("report leakgauge-notes")[:2] == (0, f"Report: {result['report']}\n")


@pytest.mark.parametrize(
    ("line", "code", "cause"),
    [
        ("run missing.csv", 1, "missing.csv: no such file"),
        ("run notes.txt --text body", 1, "no column is named 'body'; the columns are 'text'"),
        ("run notes.txt --model nobody/nothing", 1, "cannot load the model"),
        ("run notes.txt --model .", 1, "cannot load the model"),
        ("run notes.txt --model model --general-text gone.txt", 1, "gone.txt"),
        ("run notes.txt --config gone.yaml", 1, "gone.yaml"),
        ("run long.jsonl --model model --max-length 2", 1, "no scored token is left"),
        ("run long.jsonl --model model", 1, "at least 10 records"),
        ("report .", 1, "not the folder of a finished run"),
        ("run notes.txt --epsilon 0", 2, "--epsilon 0"),
        ("run notes.txt --epsilon nan", 2, "--epsilon nan"),
        ("run notes.txt --ladder 8,x", 2, "--ladder x"),
        ("run notes.txt --delta 1", 2, "--delta 1"),
        ("run notes.txt --encoding rot13", 2, "no such text encoding"),
        ("run notes.txt --prompt a", 2, "--completion"),
        ("train notes.txt --no-privacy --epsilon 1", 2, "contradict"),
        ("run notes.txt --no-privacy", 2, "unrecognized"),
        ("run notes.txt --user who", 1, "no column is named 'who'"),
        ("run notes.txt --method uls", 2, "need --user"),
        ("run notes.txt --user a --record-level", 2, "contradict"),
        ("run notes.txt --budget 4", 1, "--budget 4 would be passed"),
        ("run chats.csv", 2, "--user 'Patient ID' to protect whole people, or --record-level"),
        ("run chats.csv --model model --user patient_id", 1, "no column is named"),
        ("account --steps 1", 2, "required"),
        ("run notes.txt --epsilon 1 --epsilon 8", 2, "--epsilon is given twice"),
        ("run notes.txt --sweep --sweep", 2, "--sweep is given twice"),
        ("run notes.txt --config twice.yaml", 2, "gives --max-length twice"),
        ("train notes.txt --ladder 8,2", 2, "unrecognized"),
        ("verify . --epsilon 1", 2, "unrecognized"),
        ("run notes.txt --ladder 8,2 --epsilon 8", 2, "costs epsilon at least 8.15"),
    ],
)
def test_bad_input_gets_one_line_and_leaves_nothing(call, line, code, cause):
    Path("long.jsonl").write_text(json.dumps({"prompt": "a long question " * 5, "completion": "yes"}))
    Path("twice.yaml").write_text("max-length: 8\nmax_length: 9\n")
    Path("chats.csv").write_text("Patient ID,text\n1,a\n1,b\n")
    found, out, err = call(line)
    assert (found, out, len(err.splitlines())) == (code, "", 1)
    assert cause in err
    assert not list(Path().glob("leakgauge-*"))


def test_a_commands_help_shows_its_own_options_only():
    for command, own, other in (("train", "--clip-norm", "--ladder"), ("audit", "--base", "--budget")):
        done = subprocess.run(
            [sys.executable, "-m", "leakgauge", command, "--help"], capture_output=True, text=True
        )
        assert own in done.stdout
        assert other not in done.stdout


def test_an_encoder_is_refused(call):
    config = transformers.BertConfig(
        vocab_size=tiny.VOCABULARY,
        hidden_size=16,
        num_hidden_layers=1,
        num_attention_heads=2,
        initializer_range=0.5,
    )
    transformers.BertForMaskedLM(config).save_pretrained("bert")
    tiny.tokenizer().save_pretrained("bert")
    code, _, err = call("train notes.txt --model bert")
    assert code == 1
    assert "not a causal language model" in err


def test_flags_override_the_config_and_a_misspelt_option_is_refused():
    Path("a.yaml").write_text("max-length: 64\ndelta: 1e-6\nsteps: 5\nladder: [4, 1]\n")
    settings = resolve(Gated, {"config": "a.yaml", "steps": "9"})
    assert (settings.max_length, settings.delta, settings.steps, settings.ladder) == (64, 1e-6, 9, (4, 1))
    assert resolve(Spending, {"config": "a.yaml"}).steps == 5  # the ladder is for another command
    Path("a.yaml").write_text("epsilom: 1\n")
    with pytest.raises(UsageError, match="did you mean 'epsilon'"):
        resolve(Gated, {"config": "a.yaml"})


def test_a_refused_file_leaves_the_callers_garbage_collector_on():
    with pytest.raises(leakgauge.LeakgaugeError):
        leakgauge.plan([])
    assert gc.isenabled()
