PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/uv pip install --quiet --compile-bytecode

.PHONY: demo test lint bench

demo: .venv/demo.installed
	$(BIN)/python examples/flights/demo.py

test: .venv/dev.installed airflow-env browser
	$(BIN)/python -m pytest --numprocesses=auto --maxprocesses=4 --dist=loadfile

lint: .venv/dev.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: .venv/dev.installed
	$(BIN)/python -m benchmarks.etl $(ARGS)

$(BIN)/uv:
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet uv

.venv/%.installed: pyproject.toml | $(BIN)/uv
	$(INSTALL) --python $(BIN)/python --editable '.[$*]'
	touch $@

include make/*.mk
