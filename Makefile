CONFIG ?= configs/demo.yaml
RANKS ?= 1
ARGS ?=
PYTHON ?= python3
VENV ?= .venv

BIN := $(VENV)/bin
PEERS := .venv-peers
TOOLS := .tools
WITH_PEERS := DISTCAP_PEERS_PYTHON="$(abspath $(PEERS))/bin/python"
PYTEST := $(BIN)/python -m pytest --numprocesses auto --maxprocesses 4 --dist loadfile
CONSTRAINTS := constraints.txt
INSTALL := -m pip install --quiet --constraint $(CONSTRAINTS)

# Without --multi_gpu, accelerate starts one process on a machine that has no GPU, whatever it is told.
ACCELERATE := $(BIN)/accelerate launch --multi_gpu --num_processes $(RANKS) --num_machines 1 \
	--mixed_precision no --dynamo_backend no
LAUNCH := $(if $(filter 1,$(RANKS)),$(BIN)/python,$(ACCELERATE))

.PHONY: help shards slurm test test-slow test-floors lint chaos interop bench bench-gpu check-wheel docs tools

help: ## List these targets
	@awk -F ':.*## ' '/^[a-z-]+:.*## / { printf "make %-12s %s\n", $$1, $$2 }' $(MAKEFILE_LIST)

shards: $(VENV)/.installed ## Run a job here: CONFIG=job.yaml RANKS=2 ARGS="key.path=value ..."
	$(LAUNCH) -m distcap.generate "$(CONFIG)" $(ARGS)

# A variable's text as one shell word, whatever it holds.
quoted = '$(subst ','\'',$(value $1))'

slurm: $(VENV)/.installed ## Submit a job as a SLURM array: CONFIG=job.yaml TASKS=8 [ONLY=2,5 RANKS=2 ARGS="..." SBATCH="..."]
	@PATH="$$(cd $(BIN) && pwd):$$PATH" launch/submit.sh $(if $(value TASKS),--tasks $(call quoted,TASKS)) \
		$(if $(value ONLY),--only $(call quoted,ONLY)) \
		$(if $(filter-out file,$(origin RANKS)),--ranks $(call quoted,RANKS)) \
		$(call quoted,CONFIG) $(value ARGS) -- $(value SBATCH)

chaos: $(VENV)/.installed-dev ## Kill ranks at random for 100 rounds, on disk and on MinIO (the tests run a few)
	DISTCAP_CHAOS_ROUNDS=100 $(BIN)/python -m pytest tests/runtime/test_chaos.py $(ARGS)

test: $(VENV)/.installed-dev ## Run the quick tests: ARGS are passed to pytest
	$(PYTEST) -m "not slow and not interop" $(ARGS)

test-slow: $(VENV)/.installed-dev ## Run the tests that make test leaves out
	$(PYTEST) -m "slow and not interop" $(ARGS)

test-floors: ## Run the tests at the lowest versions that pyproject.toml allows
	mkdir -p .venv-floors && $(PYTHON) .ci/floors >.venv-floors/constraints.txt
	$(MAKE) test test-slow VENV=.venv-floors CONSTRAINTS=.venv-floors/constraints.txt

lint: $(VENV)/.installed-dev ## Run ruff, mypy and import-linter
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

interop: $(VENV)/.installed-dev $(PEERS)/.installed ## Test against the real SAELens, sparsify, delphi, speculators and SpecForge
	$(WITH_PEERS) $(BIN)/python -m pytest -m interop tests/interop $(ARGS)

bench: $(VENV)/.installed-dev $(PEERS)/.installed ## Run the benchmarks: ARGS names some, as in ARGS=gpt2
	$(WITH_PEERS) $(BIN)/python -m benchmarks $(ARGS)

bench-gpu: $(VENV)/.installed-dev ## Run the GPU benchmarks, with random weights
	$(BIN)/python -m benchmarks gpu-llama gpu-c4 gpu-gemma gpu-layerwise

check-wheel: ## Build the wheel, and try it in a new environment
	PYTHON=$(PYTHON) .ci/check-wheel

docs: $(VENV)/.installed-dev ## Write docs/job-file.md's tables from the schema
	$(BIN)/python -m tests.support.job_page

tools: $(TOOLS)/bin/minio ## Install MinIO, for the S3 tests (needs micromamba)

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

# torch goes first and alone, so that no other package's range picks its build.
$(VENV)/.installed: pyproject.toml $(CONSTRAINTS) | $(BIN)/python
	$(BIN)/python $(INSTALL) torch
	$(BIN)/python $(INSTALL) --editable ".[s3,peft,hdf5,xlsx,images,heic,audio,plot]"
	@touch $@

$(VENV)/.installed-dev: $(VENV)/.installed
	$(BIN)/python $(INSTALL) --editable ".[dev]"
	@touch $@

$(PEERS)/.installed: benchmarks/peers.txt pyproject.toml
	$(PYTHON) -m venv $(PEERS)
	$(PEERS)/bin/python -m pip install --quiet --constraint benchmarks/peers.txt torch
	$(PEERS)/bin/python -m pip install --quiet --requirement benchmarks/peers.txt --editable .
	$(PEERS)/bin/python -m pip install --quiet --no-deps eai-delphi==0.1.3 \
		speculators==0.9.0 hs-connectors==0.9.0 specforge==0.2.0
	@touch $@

$(TOOLS)/bin/minio:
	micromamba create --yes --quiet --prefix "$(CURDIR)/$(TOOLS)" --channel conda-forge minio-server
