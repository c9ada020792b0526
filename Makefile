PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test lint pytest setup

demo: setup
	$(BIN)/leakgauge demo $(ARGS)

test: setup
	$(MAKE) --jobs 2 --output-sync lint pytest

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports --no-logo
	$(BIN)/mypy

pytest: setup
	OMP_NUM_THREADS=1 $(BIN)/pytest -q -n 2 --dist worksteal

setup: .venv/installed

.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --no-compile --constraint constraints.txt --editable ".[dev]"
	touch $@
