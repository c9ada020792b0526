"""The types keep exact figures out of a release, and a guarantee is any list of spends."""

import json
import re
import shutil
from dataclasses import asdict
from pathlib import Path

import pytest
from mypy import api
from test_release import edit, reseal

import leakgauge
from leakgauge.privacy import accounting
from leakgauge.privacy.guarantee import price
from leakgauge.privacy.plan import Event, Spend

SOURCE = Path(leakgauge.__file__).parent
PROGRAM = """
from leakgauge.auditing.gates import Readings
from leakgauge.privacy.noised import Declared, Noised
from leakgauge.release.contents import Release

def build(planned: Release, answer: Noised[Readings], exact: float) -> None:
    parts = planned.specification, planned.guarantee, planned.base
    Release(*parts, readings=(answer,))
    Release(*parts, readings=(Readings(exact, exact),))  # refused
    Release(*parts, readings=(Declared(Readings(exact, exact)),))  # refused
    Release(*parts, readings=(Noised(Readings(exact, exact), "paid"),))  # refused
"""


def test_mypy_rejects_a_release_that_is_built_from_an_exact_figure():
    Path("program.py").write_text(PROGRAM)
    # The numerical libraries' types play no part, and take a minute to read.
    Path("mypy.ini").write_text(
        "[mypy]\nfollow_imports = skip\n[mypy-leakgauge.*]\nfollow_imports = silent\n"
    )
    report, _, _ = api.run(["--strict", "program.py"])
    refused = [number for number, line in enumerate(PROGRAM.splitlines(), 1) if line.endswith("refused")]
    assert [int(number) for number in re.findall(r"program.py:(\d+): error.*\[arg-type\]", report)] == refused
    assert "Found 3 errors" in report


def test_only_the_session_makes_a_receipt():
    makers = [path.name for path in SOURCE.rglob("*.py") if "Receipt(" in path.read_text()]
    assert makers == ["private.py"]


def test_any_list_of_spends_is_priced():
    training, reading = Event(0.01, 1, 1000), Event(1, 5, 2)
    composed = [Spend("model", training), Spend("means", reading)]
    assert price(composed, 1e-5) == accounting.epsilon([training, reading], 1e-5)
    added = Spend("count", Event(1, accounting.gaussian_noise(0.5, 1e-6), 1), own_delta=1e-6)
    assert price([added, *composed], 1e-5) == pytest.approx(0.5 + price(composed, 9e-6), abs=1e-3)
    # A lone key passes this threshold once in 2,300 draws, twice over.
    keys = Spend("keys", reading, threshold=1 + 5 * 3.33)
    assert price([keys], 1e-3) == pytest.approx(accounting.epsilon([reading], 1e-3 - 2 * 4.342e-4), rel=1e-3)


def test_verify_prices_a_mechanism_that_it_has_never_heard_of(finished):
    root = shutil.copytree(finished[1].release, Path("r"))
    before = json.loads((root / "guarantee.json").read_text())["guarantee"]
    assert [spend["name"] for spend in before["spends"]] == ["count", "model", "model", "gauges"]
    for name in ("guarantee.json", "report.json"):
        edit(
            root / name,
            lambda value: value["guarantee"]["spends"].append(asdict(Spend("new", Event(1, 2, 1)))),
        )
    reseal(root)
    result = leakgauge.verify(root)
    assert result.epsilon > before["epsilon"] + 0.2
    assert "The plan costs epsilon" in result.problems[0]
