PYTHON ?= python3
BIN := .venv/bin

.PHONY: install demo test lint format generate bench-round bench-train

install: .venv/.installed

.venv/.installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@

demo: install
	$(BIN)/neurofed demo

test: install
	$(BIN)/pytest --numprocesses 2 --dist loadfile

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/buf lint protos
	$(BIN)/python scripts/generate.py --check

format: install
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .

generate: install
	$(BIN)/python scripts/generate.py

# Each peer is installed apart from the project.
.venv-flower/.installed:
	$(PYTHON) -m venv .venv-flower
	.venv-flower/bin/pip install --quiet flwr==1.42.0
	touch $@

# Without its pinned torch, so that both loops run on the same one.
.venv-flightcase/.installed: | install
	$(BIN)/pip install --quiet --no-deps --upgrade --target .venv-flightcase flightcase==0.1.20 tqdm
	touch $@

bench-round: install .venv-flower/.installed
	$(BIN)/python benchmarks/round.py --flower-python .venv-flower/bin/python

bench-train: install .venv-flightcase/.installed
	PYTHONPATH=.venv-flightcase $(BIN)/python benchmarks/training.py
