PYTHON ?= python3
DOCKER ?= docker
HELM ?= helm
BUILD_OPTIONS ?=
BIN := .venv/bin
export NEUROFED_VERSION := $(shell sed -n 's/^version = "\(.*\)"/\1/p' pyproject.toml)

.PHONY: install demo test chaos test-deploy lint format generate images up down manifests
.PHONY: bench bench-round bench-link bench-train bench-preprocess bench-race bench-breadth

install: .venv/.installed

.venv/.installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@

demo: install
	$(BIN)/neurofed demo

test: install
	$(BIN)/pytest --numprocesses 2 --dist loadfile

chaos: install
	folder=$$(mktemp -d) && PYTHONPATH=tests $(BIN)/python -m support.chaos $$folder/chaos $(CHAOS_OPTIONS) && rm -r $$folder

test-deploy: install
	tests/deploy/run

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

images:
	for party in coordinator node; do \
	  $(DOCKER) build --file docker/Dockerfile --target $$party --tag neurofed-$$party:$(NEUROFED_VERSION) \
	    --build-arg VERSION=$(NEUROFED_VERSION) --build-arg REVISION=$(shell git rev-parse HEAD 2>/dev/null) \
	    $(BUILD_OPTIONS) . || exit; \
	done

up: images
	$(DOCKER) compose --file docker/compose.yaml up --detach
	@echo "Three synthetic sites start training in about a minute. Grafana is at http://localhost:3000"

down:
	$(DOCKER) compose --file docker/compose.yaml down --volumes

MANIFESTS ?= k8s/manifests
manifests:
	$(HELM) template neurofed k8s/neurofed --namespace neurofed > $(MANIFESTS)/coordinator.yaml
	$(HELM) template neurofed k8s/neurofed --namespace neurofed --values k8s/example-node-values.yaml > $(MANIFESTS)/node.yaml

# Each peer is installed apart from the project.
.venv-flower/.installed:
	$(PYTHON) -m venv .venv-flower
	.venv-flower/bin/pip install --quiet flwr==1.42.0
	touch $@

.venv-flare/.installed:
	$(PYTHON) -m venv .venv-flare
	.venv-flare/bin/pip install --quiet nvflare==2.9.0
	touch $@

# Without its pinned torch, so that both loops run on the same one.
.venv-flightcase/.installed: | install
	$(BIN)/pip install --quiet --no-deps --upgrade --target .venv-flightcase flightcase==0.1.20 tqdm
	$(BIN)/pip install --quiet --upgrade --target .venv-flightcase paramiko requests
	touch $@

.venv-ants/.installed:
	$(PYTHON) -m venv .venv-ants
	.venv-ants/bin/pip install --quiet antspyx==0.6.3
	touch $@

# One at a time, even with -j. The last two need real scans.
bench:
	for name in round link train breadth $(if $(BIDS),preprocess) $(if $(SITES),race); do $(MAKE) bench-$$name || exit; done

bench-round: install .venv-flower/.installed .venv-flare/.installed
	$(BIN)/python benchmarks/round.py neurofed masked flower flare bare

bench-link: install .venv-flower/.installed
	$(BIN)/python benchmarks/round.py 8bit 16bit neurofed flower --megabits 100 --sites 1 --rounds 4 --turns 1

bench-train: install .venv-flightcase/.installed
	PYTHONPATH=.venv-flightcase $(BIN)/python benchmarks/training.py

bench-breadth: install
	$(BIN)/python benchmarks/breadth.py

bench-preprocess: install .venv-ants/.installed
	$(BIN)/python benchmarks/preprocessing.py "$(or $(BIDS),$(error Give a folder of raw scans, as in BIDS=/data/ixi))" --ants-python .venv-ants/bin/python

bench-race: install .venv-flightcase/.installed
	$(BIN)/python benchmarks/race.py $(or $(SITES),$(error Give three preprocessed sites with ages, as in SITES="a b c"))
