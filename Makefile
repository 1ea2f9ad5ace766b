PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --quiet --no-compile --editable
# Byte-compiling only what is imported halves the install, but needs Python to keep its own caches.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test lint docs notebooks benchmark

demo: .venv/package
	$(BIN)/python examples/pbc_unknown_causes.py

test: .venv/tools
	$(BIN)/python -m pytest -n 2 --dist worksteal

lint: .venv/tools
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

docs: .venv/tools
	$(BIN)/sphinx-build --quiet --fail-on-warning --conf-dir docs . output/site
	@echo "Open output/site/docs/index.html"

notebooks: .venv/tools
	PATH="$(CURDIR)/$(BIN):$$PATH" jupyter execute --inplace examples/*.ipynb

benchmark: .venv/package
	$(BIN)/python -m benchmarks.fits

$(BIN)/python:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 12))' || { \
		echo "pmjoint needs Python 3.12 or newer, and '$(PYTHON)' is $$($(PYTHON) --version 2>&1)."; \
		echo "Install a newer one and name it: make $(MAKECMDGOALS) PYTHON=python3.12"; exit 1; }
	$(PYTHON) -m venv .venv

.venv/package: pyproject.toml | $(BIN)/python
	$(INSTALL) . && touch $@

.venv/tools: pyproject.toml | $(BIN)/python
	$(INSTALL) '.[test,lint,docs]' && touch .venv/package $@
