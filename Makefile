PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --quiet --no-compile --constraint constraints.txt --editable
# On every core, where pip uses one. Like pip, it passes over files written for another Python.
COMPILE := $(BIN)/python -W ignore -m compileall -qq -j 0 -x '/tests/' .venv/lib || true

.PHONY: setup reports published lab test mypy pytest benchmark api

setup: .venv/installed

.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(INSTALL) .
	$(COMPILE)
	$(BIN)/fewbits compile
	touch $@

.venv/installed-test: .venv/installed
	$(INSTALL) '.[test]'
	$(COMPILE)
	touch $@

reports: .venv/installed
	$(BIN)/fewbits run $(ARGS)

published: .venv/installed-test
	$(BIN)/fewbits run --profile full --out reports/published $(ARGS)

lab: .venv/installed
	PATH="$(CURDIR)/$(BIN):$$PATH" $(BIN)/jupyter lab notebooks $(ARGS)

test: .venv/installed-test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports --no-cache
	$(MAKE) --no-print-directory --jobs 2 mypy pytest

mypy: .venv/installed-test
	$(BIN)/mypy

pytest: .venv/installed-test
	$(BIN)/pytest -n auto --maxprocesses 4 --dist loadgroup $(ARGS)

benchmark: .venv/installed-test
	$(BIN)/fewbits run speed $(ARGS)

api: .venv/installed-test
	$(BIN)/python tests/helpers/api_page.py
