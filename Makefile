PYTHON ?= python3.11
VENV ?= .venv
BIN := $(VENV)/bin
# `make bench SIZE=full`, or `make bench CASES="yt8m har"`
SIZE ?= quick
CASES ?=
CLUSTER_TESTS := $(addprefix tests/beam_jobs/runners/,test_dask_faults.py test_portable.py test_dataflow.py \
	test_object_stores.py) tests/beam_jobs/stores
BEAM := $(shell sed -n 's/^apache-beam==//p' requirements.txt)
PRISM := .prism/$(BEAM)/prism
CONDA ?= micromamba

.PHONY: demo prism test test-cluster test-faults test-flink test-install test-loaders test-prism \
	lint bench requirements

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

test-install: $(VENV)/.dev-installed .wheels/.downloaded
	$(BIN)/pytest tests/install

# The tests reach no registry, so what the light install needs is fetched for them.
.wheels/.downloaded: reader/pyproject.toml requirements.txt | $(VENV)/.installed
	rm -rf $(@D)
	$(BIN)/pip download -q -d $(@D) -c requirements.txt ./reader setuptools
	touch $@

test-loaders: $(VENV)/.installed .loaders/.installed
	.loaders/bin/python -m pytest tests/loaders --full-python=$(abspath $(BIN))/python

# PyTorch is conda-forge's build for CPUs: PyPI's brings gigabytes of CUDA libraries.
.loaders/.installed: tests/loaders/conda.txt tests/loaders/requirements.txt reader/pyproject.toml
	rm -rf $(@D)
	$(CONDA) create -q -y -p $(abspath $(@D)) -c conda-forge --file tests/loaders/conda.txt
	$(@D)/bin/python -m pip install -q -r tests/loaders/requirements.txt -e ./reader
	touch $@

# Prism listens on every interface, so it gets a network that has only loopback.
test-prism: $(VENV)/.dev-installed $(PRISM)
	unshare --map-root-user --net sh -c 'ip link set lo up && \
		$(BIN)/pytest tests/beam_jobs/runners/test_prism.py --prism=$(abspath $(PRISM))'

prism: $(PRISM)

# Unoptimized, it builds sooner and is still fast enough for the tests.
$(PRISM):
	GOBIN=$(abspath $(@D)) go install -gcflags='all=-N -l' -ldflags='-s -w' \
		github.com/apache/beam/sdks/v2/go/cmd/prism@v$(BEAM)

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
