"""Every `leakgauge` command and Python example in the manual runs, page by page, on a tiny model."""

import ast
import csv
import json
import re
import shlex
import shutil
import subprocess
from importlib import import_module
from pathlib import Path

import pytest
import tiny
import transformers

import leakgauge
from leakgauge import cli
from leakgauge.commands import config
from leakgauge.data.clinical import clinical_records
from leakgauge.options import flag

ROOT = Path(__file__).parents[1]
PAGES = {path.name: path.read_text() for path in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")))}
BLOCKS = {name: re.findall(r"```(sh|python|yaml)\n(.*?)```", text, re.S) for name, text in PAGES.items()}
WITH_OPTIONS = [
    import_module(f"leakgauge.commands.{name.replace('-', '_')}")
    for name in cli.COMMANDS
    if name not in ("report", "verify", "sign", "ledger")
]
SMALL = {"steps": 12, "batch_size": 64, "learning_rate": 0.05, "max_length": 16, "max_chunks": 1, "probes": 0}
SMALL |= {"public_count": True, "lora_r": 16, "min_gain": 0}
SMALL |= {"holdout": 0.5, "canary_count": 100, "no_baseline": True, "max_advantage": 0.9}


def write_files():
    texts = clinical_records(3000, 0)
    rows = [{"patient_id": f"P{i // 2}", "ward": "ab"[i % 2], "note": text} for i, text in enumerate(texts)]
    tables = {"january": rows[:400], "february": rows[400:800]}
    tables["notes"] = rows[800:]  # enough for the true gain to pass its gate by many deviations
    for index, name in enumerate(
        ("train", "held_out", "synthetic", "target", "ref-1", "ref-2", "ref-3", "ref-4")
    ):
        tables[name] = [
            {"name": f"N{i}", "mrn": i, "note": text} for i, text in enumerate(texts[index::8][:60])
        ]
    tables |= {"tickets": tiny.tickets(600), "tested": tiny.tickets(60, 1), "public": rows[:200]}
    for name, table in tables.items():
        with Path(f"{name}.csv").open("w", newline="") as file:
            csv.writer(file).writerows([table[0], *(row.values() for row in table)])
    chats = ({"messages": [{"role": "assistant", "content": text}]} for text in texts[:200])
    Path("chats.jsonl").write_text("\n".join(map(json.dumps, chats)))


@pytest.fixture
def small(model_folder, encoder_folder, shared_control, monkeypatch):
    def resolve(kind, keywords, *rest, **more):
        given = config.resolve(kind, keywords, *rest, **more).model_dump()  # as the page has them
        own = (
            SMALL | {"model": model_folder} | ({"steps": 2} if given.get("tune_on") else {"encoder": "none"})
        )
        own |= (
            {"model": encoder_folder, "learning_rate": None, "steps": 2}
            if given.get("task") == "classify"
            else {}
        )
        own |= {"base": model_folder} if given.get("base") else {}
        own |= {"model": given["model"]} if Path(given["model"]).is_dir() else {}
        own |= {"count": 40} if kind.__module__.endswith("synthesize") else {}
        own |= {"max_length": 64, "max_chunks": 8} if kind.__module__.endswith(("plant", "audit")) else {}
        own |= {} if given.get("ladder", True) else {"ladder": [given["epsilon"] * 0.9]}
        return config.resolve(kind, keywords | {k: v for k, v in own.items() if k in kind.offered()})

    for module in WITH_OPTIONS:
        if "model" in module.CommandOptions.model_fields:
            monkeypatch.setattr(module, "resolve", resolve)
    write_files()
    shutil.copytree(model_folder, "my-model")
    classifier = transformers.AutoModelForSequenceClassification.from_pretrained(
        encoder_folder, id2label={0: "billing", 1: tiny.MARKUP}
    )
    classifier.classifier.bias.data[0] = 9
    classifier.save_pretrained(shutil.copytree(encoder_folder, "my-classifier"))
    subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", "my-key"], check=True)
    adapter = tiny.make_trainable(tiny.model("llama"), 2, 0).model
    adapter.peft_config["default"].base_model_name_or_path = str(model_folder)
    adapter.save_pretrained("my-adapter", save_embedding_layers=False)


@pytest.mark.skipif(not shutil.which("ssh-keygen"), reason="OpenSSH is not installed")
@pytest.mark.parametrize("page", [name for name, blocks in BLOCKS.items() if blocks])
def test_a_pages_commands_run(page, finished, small):
    ran = 0
    if page == "review-a-release.md":
        leakgauge.sign(shutil.copytree(finished[1].release, "received"), "my-key")
        shutil.copy("my-key.pub", "their-key.pub")
    for language, code in BLOCKS[page]:
        if language == "yaml":
            Path("study.yaml").write_text(code)
        elif language == "python":
            exec(code, {})
        for line in re.findall(r"^leakgauge (.*)", code, re.M) if language == "sh" else ():
            assert cli.main(shlex.split(line, comments=True)) in (0, 3, 4), line
            ran += 1
    assert ran


def test_the_benchmarks_import_only_names_that_exist():
    for path in ROOT.glob("benchmarks/*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ImportFrom) and node.module.startswith("leakgauge"):
                exec(ast.unparse(node), {})


def test_links_lead_somewhere_and_every_option_is_described():
    for name, text in PAGES.items():
        for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", text):
            path = ROOT / ("" if name == "README.md" else "docs") / (target or name)
            assert path.exists(), (name, target)
            headings = re.findall(r"^#+ (.*)", path.read_text(), re.M) if anchor else [""]
            assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings], (
                name,
                anchor,
            )
    described = set(re.findall(r"--[a-z-]+", "".join(PAGES.values())))
    assert {flag(name) for module in WITH_OPTIONS for name in module.CommandOptions.offered()} <= described
