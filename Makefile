PYTHON ?= python3.11
VENV ?= .venv
BIN := $(VENV)/bin
# `make bench SIZE=full`, or `make bench CASES="yt8m har"`
SIZE ?= quick
CASES ?=
CLUSTER_TESTS := tests/beam_jobs/runners/test_portable.py tests/beam_jobs/runners/test_dataflow.py

.PHONY: demo test test-cluster test-faults test-flink lint bench requirements

demo: $(VENV)/.installed
	$(BIN)/shardmill demo

test: $(VENV)/.dev-installed
	$(BIN)/pytest -n 2 --dist loadfile $(addprefix --ignore ,$(CLUSTER_TESTS))

test-cluster: $(VENV)/.dev-installed
	$(BIN)/pytest -n 2 --dist loadfile $(CLUSTER_TESTS)

test-faults: $(VENV)/.dev-installed
	$(BIN)/pytest tests/beam_jobs/output/test_faults.py --kills 50
	$(BIN)/pytest -n 2 tests/beam_jobs/launch/test_model.py --steps 1000
	$(BIN)/pytest -n 2 tests/beam_jobs/stores/test_sweep.py --requests all

test-flink: $(VENV)/.dev-installed
	$(BIN)/python -m tests.beam_jobs.runners.flink_cluster
	$(BIN)/pytest tests/beam_jobs/runners/test_flink.py --flink

lint: $(VENV)/.dev-installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: $(VENV)/.dev-installed
	$(BIN)/python -m benchmarks --size $(SIZE) $(CASES)

# After a change to setup.py. Versions that are pinned already stay as they are.
requirements: $(VENV)/.dev-installed
	$(BIN)/uv pip compile -q --no-header --no-annotate setup.py --all-extras -o requirements-dev.txt
	$(BIN)/uv pip compile -q --no-header --no-annotate setup.py --extra geotiff --extra gcs --extra s3 \
		-c requirements-dev.txt -o requirements.txt

$(VENV)/.installed: requirements.txt setup.py
	$(PYTHON) -m venv $(VENV)
	@echo "Installing TensorFlow and Beam into $(VENV). The first time, this takes a few minutes."
	$(BIN)/pip install -q --no-deps -r requirements.txt
	$(BIN)/pip install -q --no-deps -e .
	$(BIN)/python -m compileall -q beam_jobs transforms schemas shardmill
	touch $@

$(VENV)/.dev-installed: $(VENV)/.installed requirements-dev.txt
	$(BIN)/pip install -q --no-deps -r requirements-dev.txt
	$(BIN)/pip check
	touch $@
