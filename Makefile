# `make demo PYTHON=/opt/python3.12/bin/python` chooses the Python from which $(VENV) is made.
PYTHON ?= python3.11 python3.12 python3.13 python3 python
# `make test-full-install` uses this one.
NEWEST_PYTHON ?= python3.13
VENV ?= .venv
BIN := $(VENV)/bin
UV_INSTALL := $(BIN)/uv pip install -q --python $(BIN)/python --no-deps
# uv compiles no bytecode, and without it every start takes seconds longer where Python may not write
# its own. The libraries' tests and Vertex AI's client are a third of the code, and are never imported.
# As with pip, a library's file that this Python cannot compile is no error.
COMPILE_LIBRARIES := $(BIN)/python -W ignore -m compileall -qq -j 0 \
	-x '/tests/|_test\.py|/aiplatform' $(VENV)/lib || true
# `make bench SIZE=full`, or `make bench CASES="yt8m har"`
SIZE ?= quick
CASES ?=
CLUSTER_TESTS := $(addprefix tests/beam_jobs/runners/,test_dask_faults.py test_portable.py test_dataflow.py \
	test_object_stores.py test_dask_trouble.py test_no_shared_disk.py remote) tests/beam_jobs/stores
CRASH_TESTS := tests/beam_jobs/output/test_faults.py
BEAM := $(shell sed -n 's/^apache-beam==//p' requirements.txt)
PRISM := .prism/$(BEAM)/prism
CONDA ?= micromamba
SEAWEEDFS := 4.18
WEED := .seaweedfs/$(SEAWEEDFS)/bin/weed

# Each candidate is run, because being on the PATH is not enough: pyenv has a command for every
# version, which fails unless that version is active, and Debian packages ensurepip separately.
IS_SUPPORTED := import ensurepip, sys; sys.exit(not (3, 11) <= sys.version_info < (3, 14))
FOUND_PYTHON = $(shell for python in $(PYTHON); do \
	$$python -c '$(IS_SUPPORTED)' 2>/dev/null && echo $$python && break; done)
NO_PYTHON = shardmill needs Python 3.11, 3.12 or 3.13 with its venv module (on Debian and Ubuntu, \
	the package python3-venv). These commands were tried: $(PYTHON). Install such a Python, or \
	name one with PYTHON=/path/to/python

.PHONY: check demo docs prism test test-cluster test-crashes test-docs test-faults test-flink test-full-install \
	test-hosts test-install test-interop test-loaders test-prism lint bench requirements

demo: $(VENV)/.installed
	$(BIN)/shardmill demo

check: lint
	$(BIN)/pytest -n 2 --dist loadfile --quick -rfE $(addprefix --ignore ,$(CLUSTER_TESTS))

test: $(VENV)/.dev-installed
	$(BIN)/pytest -n 2 --dist loadfile $(addprefix --ignore ,$(CLUSTER_TESTS) $(CRASH_TESTS))

test-cluster: $(VENV)/.dev-installed
	$(BIN)/pytest -n 2 --dist loadfile $(CLUSTER_TESTS)

test-crashes: $(VENV)/.dev-installed
	$(BIN)/pytest -n 2 $(CRASH_TESTS)

docs: $(VENV)/.dev-installed
	$(BIN)/python docs/generate.py
	NO_MKDOCS_2_WARNING=1 $(BIN)/mkdocs build
	@echo "The site starts at out/site/index.html."

test-docs: $(VENV)/.dev-installed
	NO_MKDOCS_2_WARNING=1 $(BIN)/mkdocs build
	$(BIN)/pytest -n 2 tests/docs

test-faults: $(VENV)/.dev-installed
	$(BIN)/pytest $(CRASH_TESTS) --kills 50
	$(BIN)/pytest -n 2 tests/beam_jobs/launch/test_model.py --steps 1000
	$(BIN)/pytest -n 2 tests/beam_jobs/stores/test_sweep.py --requests all

test-flink: $(VENV)/.dev-installed
	$(BIN)/python -m tests.beam_jobs.runners.flink_cluster
	$(BIN)/pytest tests/beam_jobs/runners/test_flink.py --flink

# The tests make the namespaces of their hosts themselves.
test-hosts: $(VENV)/.dev-installed $(WEED)
	$(BIN)/pytest tests/hosts --weed=$(WEED)

$(WEED):
	$(CONDA) create -q -y -p $(abspath .seaweedfs/$(SEAWEEDFS)) -c conda-forge seaweedfs=$(SEAWEEDFS)

test-install: $(VENV)/.dev-installed .wheels/.downloaded
	$(BIN)/pytest tests/install --ignore tests/install/test_full_install.py

# The full distribution gets the newest libraries that setup.py allows, in a folder outside the
# checkout. The tests reach no registry, so it is installed for them.
test-full-install: $(VENV)/.dev-installed
	folder=$$(mktemp -d) && trap 'rm -rf "$$folder"' EXIT && \
		$(NEWEST_PYTHON) -m venv --without-pip "$$folder/venv" && \
		$(BIN)/uv build -q --python "$$folder/venv/bin/python" --out-dir "$$folder" && \
		$(BIN)/uv pip install -q --python "$$folder/venv/bin/python" \
			"$$(echo "$$folder"/*.whl)[dask,geotiff,s3]" && \
		$(BIN)/pytest tests/install/test_full_install.py --full-python="$$folder/venv/bin/python"

# The tests reach no registry, so what the light install needs is fetched for them.
.wheels/.downloaded: reader/pyproject.toml requirements.txt $(BIN)/pip | $(VENV)/.installed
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

# The other tools must open a conversion without shardmill and without a network.
test-interop: $(VENV)/.dev-installed .interop/.installed
	unshare --map-root-user --net sh -c 'ip link set lo up && $(BIN)/pytest tests/interop'

.interop/.installed: tests/interop/requirements.txt | $(VENV)/.installed
	rm -rf $(@D)
	$(BIN)/uv venv -q --python $(BIN)/python $(@D)
	$(BIN)/uv pip install -q --python $(@D)/bin/python --no-deps -r $<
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

# After a change to setup.py. Versions that are pinned already stay as they are. With --universal,
# a pin gets a marker where the supported Pythons need different versions.
PIN := $(BIN)/uv pip compile -q --no-header --no-annotate --universal --python-version 3.11
requirements: $(VENV)/.dev-installed
	$(PIN) setup.py --all-extras -o requirements-dev.txt
	$(PIN) setup.py --extra geotiff --extra gcs --extra s3 -c requirements-dev.txt -o requirements.txt
	$(PIN) tests/interop/requirements.in -o tests/interop/requirements.txt

$(BIN)/pip:
	$(or $(FOUND_PYTHON),$(error $(NO_PYTHON))) -m venv $(VENV)

$(VENV)/.installed: requirements.txt setup.py | $(BIN)/pip
	@echo "Installing TensorFlow and Beam into $(VENV). The first time, this takes a few minutes."
	$(BIN)/pip install -q -c requirements-dev.txt uv
	$(UV_INSTALL) -r requirements.txt -e .
	$(COMPILE_LIBRARIES)
	$(BIN)/python -m compileall -q beam_jobs transforms schemas shardmill
	touch $@

$(VENV)/.dev-installed: $(VENV)/.installed requirements-dev.txt
	$(UV_INSTALL) -r requirements-dev.txt
	$(COMPILE_LIBRARIES)
	$(BIN)/pip check
	touch $@
