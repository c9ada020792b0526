PYTHON ?= python3
UV ?= $(or $(shell command -v uv),.uv/bin/uv)
BIN := .venv/bin

.PHONY: demo test lint pytest setup gpu-check

demo: setup
	$(BIN)/leakgauge demo $(ARGS)

test: setup
	$(MAKE) --jobs 2 --output-sync lint pytest gpu-check ARGS=--small

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports --no-logo
	$(BIN)/mypy

pytest: setup
	$(UV) pip install --quiet --python .venv --constraint constraints.txt bitsandbytes
	OMP_NUM_THREADS=1 $(BIN)/pytest -q -n 2 --dist worksteal

# On the Python that the machine has, since a GPU's machine seldom lets one install another.
gpu-check:
	$(or $(wildcard $(BIN)/python),$(PYTHON)) benchmarks/gpu_check.py $(ARGS)

setup: .venv/installed

# uv takes the Python that .python-version names, whichever one `python3` is.
.venv/installed: pyproject.toml constraints.txt .python-version | $(UV)
	$(UV) venv --quiet --clear --seed .venv
	$(UV) pip install --quiet --compile-bytecode --python .venv --constraint constraints.txt --editable ".[dev]"
	touch $@

.uv/bin/uv:
	$(PYTHON) -m venv .uv
	.uv/bin/pip install --quiet uv
