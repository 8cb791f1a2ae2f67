PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
C_SOURCES := $(wildcard model/pipit_model/kernels/cpu/csrc/*)
PROTOS := $(wildcard proto/pipit_proto/*/*.proto)
INSTALL := $(BIN)/pip install --quiet --constraint constraints.txt --editable
STUBS_TO ?= proto
WHEELS := build/wheels

.PHONY: serve test test-slow lint stubs check-stubs wheels check-install test-ray gpu-check load soak

# As in: make serve ARGS="HuggingFaceTB/SmolLM2-135M-Instruct --port 9000"
serve: $(VENV)/.installed
	$(BIN)/pipit serve $(ARGS)

test: $(VENV)/.installed-dev
	$(BIN)/pytest -m 'not slow' $(ARGS)

test-slow: $(VENV)/.installed-dev
	$(BIN)/pytest -m slow $(ARGS)

lint: $(VENV)/.installed-dev check-stubs
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	MYPYPATH=clients/load $(BIN)/mypy clients/load/*.py clients/examples/grpc_stub.py
	$(BIN)/lint-imports --no-cache

stubs: $(VENV)/.installed-dev
	$(BIN)/python -m grpc_tools.protoc --proto_path=proto \
		--plugin=protoc-gen-mypy_grpc=$(BIN)/protoc-gen-mypy_grpc \
		--plugin=protoc-gen-mypy=$(BIN)/protoc-gen-mypy \
		$(foreach kind,python grpc_python,--$(kind)_out=$(STUBS_TO)) \
		$(foreach kind,mypy mypy_grpc,--$(kind)_out=quiet:$(STUBS_TO)) $(PROTOS)

check-stubs: $(VENV)/.installed-dev
	@fresh=$$(mktemp -d) && trap 'rm -r $$fresh' EXIT && $(MAKE) -s stubs STUBS_TO=$$fresh && \
	for stub in $$(cd $$fresh && find . -type f); do \
		cmp $$fresh/$$stub proto/$$stub || { echo "Run: make stubs"; exit 1; }; \
	done

# Both distributions, into dist/. auditwheel names the oldest glibc that they run on.
wheels:
	rm -rf $(WHEELS) deploy/light/build
	$(PYTHON) -m venv $(WHEELS)
	$(WHEELS)/bin/pip install --quiet --constraint constraints.txt auditwheel build patchelf
	$(WHEELS)/bin/python -m build --outdir $(WHEELS) .
	$(WHEELS)/bin/python -m build --outdir $(WHEELS) --wheel deploy/light
	PATH="$(CURDIR)/$(WHEELS)/bin:$$PATH" auditwheel repair --wheel-dir dist $(WHEELS)/*.whl

check-install:
	.ci/check-install
	.ci/check-client-install
	.ci/check-macos-build

test-ray: $(VENV)/.installed-dev
	$(INSTALL) '.[dev,ray]'
	PYTHON=$(BIN)/python .ci/test-ray $(ARGS)

load: $(VENV)/.installed-dev
	$(BIN)/python clients/load/run.py $(ARGS)

soak: $(VENV)/.installed-dev
	$(BIN)/python -m tests.operations.soak --minutes 10 $(ARGS)

# It installs nothing, since a machine with a GPU often has torch and no network.
gpu-check:
	$(if $(wildcard $(VENV)/.installed-dev),$(BIN)/python,$(PYTHON)) -m benchmarks.gpu_check $(ARGS)

$(BIN)/pip:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.installed: pyproject.toml constraints.txt setup.py $(C_SOURCES) | $(BIN)/pip
	@echo "Installing Pipit into $(VENV). The first time takes a few minutes."
	$(INSTALL) .
	@touch $@

$(VENV)/.installed-dev: pyproject.toml constraints.txt setup.py $(C_SOURCES) | $(BIN)/pip
	@echo "Installing Pipit and its test tools into $(VENV). The first time takes a few minutes."
	$(INSTALL) '.[dev]'
	@touch $@ $(VENV)/.installed
