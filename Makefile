CONFIG ?= configs/demo.yaml
RANKS ?= 1
ARGS ?=
PYTHON ?= python3
VENV ?= .venv

BIN := $(VENV)/bin
PEERS := .venv-peers
TOOLS := .tools
INSTALL := -m pip install --quiet --constraint constraints.txt

# Without --multi_gpu, accelerate starts one process on a machine that has no GPU, whatever it is told.
ACCELERATE := $(BIN)/accelerate launch --multi_gpu --num_processes $(RANKS) --num_machines 1 \
	--mixed_precision no --dynamo_backend no --main_process_port 0
LAUNCH := $(if $(filter 1,$(RANKS)),$(BIN)/python,$(ACCELERATE))

.PHONY: help shards slurm test lint chaos interop bench bench-gpu docs tools

help: ## List these targets
	@awk -F ':.*## ' '/^[a-z-]+:.*## / { printf "make %-10s %s\n", $$1, $$2 }' $(MAKEFILE_LIST)

shards: $(VENV)/.installed ## Run a job here: CONFIG=job.yaml RANKS=2 ARGS="key.path=value ..."
	$(LAUNCH) -m distcap.generate "$(CONFIG)" $(ARGS)

test: $(VENV)/.installed-dev ## Run the tests: ARGS are passed to pytest
	$(BIN)/python -m pytest --numprocesses auto --maxprocesses 4 --dist loadfile $(ARGS)

lint: $(VENV)/.installed-dev ## Run ruff, mypy and import-linter
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

tools: $(TOOLS)/bin/minio ## Install MinIO, for the S3 tests (needs micromamba)

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

# torch goes first and alone, so that no other package's range picks its build.
$(VENV)/.installed: pyproject.toml constraints.txt | $(BIN)/python
	$(BIN)/python $(INSTALL) torch
	$(BIN)/python $(INSTALL) --editable ".[s3,peft,hdf5,plot]"
	@touch $@

$(VENV)/.installed-dev: $(VENV)/.installed
	$(BIN)/python $(INSTALL) --editable ".[dev]"
	@touch $@

$(TOOLS)/bin/minio:
	micromamba create --yes --quiet --prefix "$(CURDIR)/$(TOOLS)" --channel conda-forge minio-server
