"""The replay test: with every noised answer fixed, all that is public is the same on neighbouring files."""

import json
from collections import Counter
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import tiny
import torch

import leakgauge
from leakgauge.data.clinical import clinical_records
from leakgauge.methods import checks
from leakgauge.privacy import census, queries
from leakgauge.privacy.mechanism import Mechanism
from leakgauge.privacy.noised import Declared
from leakgauge.workflow import decide

pytestmark = pytest.mark.usefixtures("shared_control")
SECRET = "Zyxwv"
LONG = f"{SECRET} " * 300


def replay(rows, out, monkeypatch, command=leakgauge.run, **options):
    def step(self, gradients, total):
        total.copy_(torch.linspace(-1, 1, len(total)) * self._plan.noise_multiplier / self._plan.divisor)

    counts = iter([1000, 100, 100, 500, 300, *[0] * len(census.BINS)])
    monkeypatch.setattr(Mechanism, "step", step)
    monkeypatch.setattr(queries, "_noised", lambda _, deviation: next(counts) if deviation > 5 else 0.4)
    monkeypatch.setattr(queries, "blurred", lambda values, _: 500 / (1 + np.arange(len(values)) % 97))
    Path(f"{out}.jsonl").write_text("\n".join(map(json.dumps, rows)))
    result = command(
        f"{out}.jsonl", out=out, max_length=24, ladder=(8, 6), max_advantage=0.9, no_baseline=True, **options
    )
    result = getattr(result, "run", result)
    files = {path.name: path.read_bytes() for path in Path(out, "release").rglob("*.*")}
    assert not any(SECRET.encode() in content for content in files.values())
    decisions = result.chosen, result.guarantee, result.comparison, result.audit_cap, result.summary
    return result.verdict, decisions, [trial.gates for trial in result.trials], files


def neighbours_replay_alike(method, model_folder, monkeypatch):
    options = {"model": model_folder, "tune": "full", "probes": 0, "canary_count": 100}
    if method == "text":  # the added record moves the labels' shares
        options |= {
            "command": leakgauge.synthesize,
            "label": "ward",
            "labels": "a,b",
            "count": 200,
            "encoder": model_folder,
        }
        rows = [{"ward": "ab"[i % 2], "text": text} for i, text in enumerate(clinical_records(199, 0))]
        added = [{"ward": "b", "text": LONG}]
    elif method:  # the added user moves the true median from 1 to 2
        options |= {"user": "patient", "method": method}
        rows, added = (
            tiny.people([1, 2] * 50),
            [{"patient": SECRET, "text": f"{i} {LONG}"} for i in range(40)],
        )
    else:
        rows, added = [{"text": text} for text in clinical_records(199, 0)], [{"text": LONG}]
    # The canary check's coins and noise are part of what is replayed. It sees no private record.
    real, drawn = checks.canary_check, {}
    monkeypatch.setattr(checks, "canary_check", lambda *args: drawn.setdefault(args[-2], real(*args)))
    first = replay(rows, "a", monkeypatch, **options)
    return first[0], first == replay([*added, *rows], "b", monkeypatch, **options)


@pytest.mark.parametrize("method", [None, "els", "uls", "auto", "text"])
def test_neighbouring_files_replay_to_the_same_release(method, model_folder, monkeypatch):
    assert neighbours_replay_alike(method, model_folder, monkeypatch) == ("pass", True)


def use_the_exact_count(monkeypatch):
    monkeypatch.setattr(queries, "noised_census", lambda sizes, *_: census.Census(len(sizes)))


def use_the_exact_median(monkeypatch):
    def noised(sizes, *_):
        return census.Census(1000, (0.0,) * (census.exact_census(sizes).median - 1) + (1.0,))

    monkeypatch.setattr(queries, "noised_census", noised)


def gate_on_exact_figures(monkeypatch):
    monkeypatch.setattr(queries, "noised_gain", lambda gains, _: 0.4 + float(np.mean(gains)))


def use_the_exact_label_counts(monkeypatch):
    monkeypatch.setattr(queries, "noised_keys", lambda votes, *_: dict(Counter(votes)))


def release_the_token_count(monkeypatch):
    real = decide.descend

    def descend(job, *args):
        decision, tokens = real(job, *args), job.session._records.summary.tokens
        base = Declared(replace(decision.release.base.value, revision=str(tokens)))
        return replace(decision, release=replace(decision.release, base=base))

    monkeypatch.setattr(decide, "descend", descend)


@pytest.mark.parametrize(
    ("plant", "method"),
    [
        (use_the_exact_count, None),
        (use_the_exact_median, "els"),
        (gate_on_exact_figures, "uls"),
        (release_the_token_count, None),
        (use_the_exact_label_counts, "text"),
    ],
)
def test_the_replay_catches_a_planted_fault(plant, method, model_folder, monkeypatch):
    plant(monkeypatch)
    assert not neighbours_replay_alike(method, model_folder, monkeypatch)[1]
