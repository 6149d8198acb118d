PYTHON ?= python3
BIN := .venv/bin
OFFLINE := cluster/offline.sh
INSTALL := $(BIN)/pip install --quiet --no-compile --constraint constraints.txt

.PHONY: demo test lint cluster slurm release oldest newest

demo: .venv/ready
	$(OFFLINE) $(BIN)/python examples/transformer.py --trials 16

test: .venv/ready
	$(OFFLINE) $(BIN)/python -m pytest --numprocesses 2 --dist loadfile $(ARGS)

lint: .venv/ready
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

cluster: .venv/ready
	PATH="$(CURDIR)/$(BIN):$$PATH" $(OFFLINE) cluster/local.sh python examples/accuracy_vs_latency.py

# Needs root and Debian's slurm-wlm and munge, so it is not part of CI.
slurm: .venv/ready
	PATH="$(CURDIR)/$(BIN):$$PATH" cluster/local-slurm.sh python -m tests.slurm_job

release: .venv/ready
	.ci/release

oldest newest: .venv/ready
	.ci/versions $@ $(ARGS)

.venv/ready: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(INSTALL) torch
	$(INSTALL) --editable ".[dev]"
# Compile bytecode on all cores (pip uses one), skipping files that this project never imports.
	-$(BIN)/python -W ignore -m compileall -qq -j0 -x '/tests?/|transformers/models/' .venv/lib
	touch $@
