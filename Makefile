PYTHON ?= python3
BIN := .venv/bin

.PHONY: run test lint install benchmarks

run: .venv/.installed
	$(BIN)/python app.py --open

test: .venv/.installed-dev
	-tests/get-tools.sh
	$(BIN)/pytest -n auto --dist loadgroup $(ARGS)

lint: .venv/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

install: .venv/.installed-dev

benchmarks: .venv/.installed-dev
	tests/get-tools.sh
	PATH="$(CURDIR)/.tools/bin:$$PATH" PYTHONPATH=benchmarks $(BIN)/python -m figures

# torch goes in first and alone, so that an index with a CPU build can supply that one.
.venv/.torch:
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet "torch==2.13.0"
	touch $@

.venv/.installed: pyproject.toml .venv/.torch
	$(BIN)/pip install --quiet --editable ".[all]"
	touch $@

.venv/.installed-dev: pyproject.toml .venv/.torch
	$(BIN)/pip install --quiet --editable ".[dev]"
	touch $@ .venv/.installed
