PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin
NATIVE := $(shell find csrc tests -name '*.cpp' -o -name '*.h' -o -name '*.inl')

.PHONY: test lint build demo

test: lint build
	$(BIN)/python -m pytest -n 2

lint: $(VENV)/ready
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/clang-format --dry-run --Werror $(NATIVE)
	$(BIN)/mypy

build: $(VENV)/ready
	$(BIN)/python setup.py --quiet build_ext --inplace

demo: build
	$(BIN)/atom-fast demo

$(VENV)/ready: pyproject.toml constraints.txt
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@
