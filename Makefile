# In 8 bits, the default model is quick on two cores. That needs the compiled kernels.
MODEL ?= HuggingFaceTB/SmolLM2-1.7B-Instruct \
	$(if $(shell find $(KERNELS) -name '*.so'),--set executor.weights=int8)
PYTHON ?= python3
VENV ?= .venv

BIN := $(VENV)/bin
SERVING := $(VENV)/installed-serving
INSTALLED := $(VENV)/installed
KERNELS := engine/backends/cpu/kernels
INPUTS := pyproject.toml setup.py constraints.txt $(wildcard $(KERNELS)/*.[ch])
GPU_TESTS := -q --confcutdir=tests/gpu
COMPILATION := tests/gpu/test_compilation.py
# Any Python can run this, however old.
CHECK_PYTHON := import sys; sys.version_info >= (3, 11) or sys.exit("Tokenlane needs Python 3.11 \
	or later, and $(PYTHON) is %d.%d. Name another: make run PYTHON=python3.12" % sys.version_info[:2])
RESOLVE := $(BIN)/uv pip compile -q pyproject.toml --all-extras
PLATFORMS := x86_64-manylinux_2_28 aarch64-manylinux_2_28 aarch64-apple-darwin

.PHONY: run test test-full lint install pins check-pins
.PHONY: test-kernels interpret-kernels compile-kernels test-gpu bench-gpu

run: $(SERVING)
	$(BIN)/tokenlane serve $(MODEL) $(ARGS)

# One thread each: kernels that share a core stall at every barrier.
test: $(INSTALLED)
	OMP_NUM_THREADS=1 $(BIN)/pytest -q -n 2 --dist loadfile --no-loadscope-reorder

test-full: $(INSTALLED)
	$(BIN)/pytest -q -m ""
	$(MAKE) test-kernels ARGS='-m ""'

# Two runs, since Triton decides on import whether it interprets or compiles.
test-kernels: $(INSTALLED)
	$(MAKE) -j2 --output-sync --no-print-directory interpret-kernels compile-kernels

interpret-kernels:
	OMP_NUM_THREADS=1 TRITON_INTERPRET=1 $(BIN)/pytest $(GPU_TESTS) -n 2 tests/gpu \
		--ignore=$(COMPILATION) $(ARGS)

compile-kernels:
	$(BIN)/pytest $(GPU_TESTS) $(COMPILATION) $(ARGS)

# These install nothing, since a GPU machine often has its own torch and no network.
test-gpu:
	$(or $(wildcard $(BIN)/python),$(PYTHON)) tools/check_gpu.py kernels model server

bench-gpu:
	$(or $(wildcard $(BIN)/python),$(PYTHON)) tools/check_gpu.py benchmark

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# It keeps the versions that still fit. To move one on: make pins ARGS='--upgrade-package torch'
pins:
	$(RESOLVE) --universal --python-version 3.11 --no-annotate \
		--custom-compile-command 'make pins' -o constraints.txt $(ARGS)

# Installs nothing. It takes only wheels, so that no platform needs to build a dependency.
check-pins: $(INSTALLED)
	@set -e; for platform in $(PLATFORMS); do for version in 3.11 3.12 3.13; do \
		echo "Resolving the pins for Python $$version on $$platform"; \
		MACOSX_DEPLOYMENT_TARGET=14.0 $(RESOLVE) -c constraints.txt --only-binary :all: \
			--python-version $$version --python-platform $$platform >/dev/null; \
	done; done

install: $(INSTALLED)

$(BIN)/pip:
	@$(PYTHON) -c '$(CHECK_PYTHON)'
	$(PYTHON) -m venv $(VENV)

$(SERVING): $(INPUTS) | $(BIN)/pip
	$(BIN)/pip install -c constraints.txt -e .
	touch $@

$(INSTALLED): $(INPUTS) | $(BIN)/pip
	$(BIN)/pip install -c constraints.txt -e '.[dev]'
	touch $@ $(SERVING)
