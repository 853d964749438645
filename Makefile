MODEL ?= HuggingFaceTB/SmolLM2-360M-Instruct
PYTHON ?= python3
VENV ?= .venv

BIN := $(VENV)/bin
INSTALLED := $(VENV)/installed

.PHONY: run test test-full lint install

run: $(INSTALLED)
	$(BIN)/tokenlane serve $(MODEL) $(ARGS)

test: $(INSTALLED)
	$(BIN)/pytest -q

test-full: $(INSTALLED)
	$(BIN)/pytest -q -m ""

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

install: $(INSTALLED)

$(INSTALLED): pyproject.toml setup.py constraints.txt $(wildcard engine/kernels/*.[ch])
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install -c constraints.txt -e '.[dev]'
	touch $@
