"""`plan --tune-on` and `--eval`."""

import json
from pathlib import Path

import pytest
import tiny
import yaml

import leakgauge
from leakgauge import LeakgaugeError
from leakgauge.methods import search
from leakgauge.session import ledger


def written(rows):
    Path("public.json").write_text(json.dumps(rows))
    return "public.json"


def test_a_search_reads_no_private_record_has_the_runs_noise_and_spends_nothing(model_folder, monkeypatch):
    real, plans, tokens = search.fit_model, [], set()

    def fit_model(stage, setup, model, units, recipe, label):
        plans.append(recipe.plan)
        tokens.update(setup.base.tokenizer.decode(record.ids) for unit in units for record in unit)
        return real(stage, setup, model, units, recipe, label)

    monkeypatch.setattr(search, "fit_model", fit_model)
    options = {"model": model_folder, "max_length": 12, "max_chunks": 1, "steps": 4, "max_advantage": 0.9}
    result = leakgauge.plan(tiny.RECORDS[:1024], tune_on=written(tiny.clinical_records(200, 7)), **options)
    planned, best = result.guarantee.rungs[0].plan, result.search.best
    assert not any(tiny.SECRET in text for text in tokens)
    assert [p.noise_multiplier / p.divisor for p in plans] == pytest.approx(
        [planned.noise_multiplier / planned.divisor] * len(plans)
    )
    assert (best.loss, ledger.entries()) == (min(each.loss for each in result.search.tried), [])
    assert yaml.safe_load(result.search.config.read_text())["learning-rate"] == best.learning_rate
    trained = leakgauge.train(
        tiny.RECORDS[:200], config=result.search.config, max_length=12, eval="public.json"
    )
    assert trained.training.recipe.learning_rate == best.learning_rate
    assert (trained.evaluated.records, len(trained.training.losses)) == (200, 4)
    assert trained.evaluated.after.value != trained.evaluated.before.value


def test_a_classifiers_settings_are_searched_and_the_private_file_is_not_public(encoder_folder):
    options = {"model": encoder_folder, "task": "classify", "label": "queue", "steps": 2}
    result = leakgauge.plan(tiny.tickets(600), tune_on=written(tiny.tickets(200, 1)), **options)
    assert result.search.best.loss < 0.69
    with pytest.raises(LeakgaugeError, match="holds many of the private records"):
        leakgauge.plan(tiny.tickets(600), tune_on=written(tiny.tickets(200)), **options)
