MODEL ?= HuggingFaceTB/SmolLM2-360M-Instruct
PYTHON ?= python3
VENV ?= .venv

BIN := $(VENV)/bin
INSTALLED := $(VENV)/installed
# The GPU targets install nothing, since a GPU machine often has its own torch and no network.
GPU_PYTHON := PYTHONPATH=src$${PYTHONPATH:+:$$PYTHONPATH} $(or $(wildcard $(BIN)/python),$(PYTHON))
GPU_TESTS := -q --confcutdir=tests/gpu
COMPILATION := tests/gpu/test_compilation.py

.PHONY: run test test-full lint install
.PHONY: test-kernels interpret-kernels compile-kernels test-gpu bench-gpu

run: $(INSTALLED)
	$(BIN)/tokenlane serve $(MODEL) $(ARGS)

# One thread each: kernels that share a core stall at every barrier.
test: $(INSTALLED)
	OMP_NUM_THREADS=1 $(BIN)/pytest -q -n 2 --dist loadfile

test-full: $(INSTALLED)
	$(BIN)/pytest -q -m ""
	$(MAKE) test-kernels ARGS='-m ""'

# Two processes, since Triton decides on import whether it interprets or compiles.
test-kernels: $(INSTALLED)
	$(MAKE) -j2 --output-sync --no-print-directory interpret-kernels compile-kernels

interpret-kernels:
	TRITON_INTERPRET=1 $(BIN)/pytest $(GPU_TESTS) tests/gpu --ignore=$(COMPILATION) $(ARGS)

compile-kernels:
	$(BIN)/pytest $(GPU_TESTS) $(COMPILATION) $(ARGS)

test-gpu:
	$(GPU_PYTHON) -m pytest $(GPU_TESTS) tests/gpu --ignore=$(COMPILATION) -m "" $(ARGS)

bench-gpu:
	$(GPU_PYTHON) benchmarks/gpu.py $(ARGS)

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

install: $(INSTALLED)

$(INSTALLED): pyproject.toml setup.py constraints.txt $(wildcard engine/backends/cpu/kernels/*.[ch])
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install -c constraints.txt -e '.[dev]'
	touch $@
