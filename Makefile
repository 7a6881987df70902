# Each target installs its dependencies in $(VENV).
PYTHON ?= python$(shell cat .python-version)
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: demo test lint pytest test-long benchmarks docs stub

demo: $(VENV)/.installed
	$(BIN)/python examples/demo.py

test: $(VENV)/.installed-test
	$(MAKE) --no-print-directory --jobs 2 lint pytest

lint: $(VENV)/.installed-test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Many tests wait on processes and servers, so three at once keep two cores busy.
pytest: $(VENV)/.installed-test
	$(BIN)/pytest -q -n 3 --dist loadfile --no-loadscope-reorder

test-long: $(VENV)/.installed-test
	STREAMPCA_LONG_TESTS=1 $(BIN)/pytest -q -n auto --timeout 0

benchmarks: $(VENV)/.installed-peers
	$(BIN)/python -m benchmarks $(ARGS)

# A full rebuild, so that every broken link and malformed docstring is reported as an error.
docs: $(VENV)/.installed-docs
	$(BIN)/python -m sphinx --fail-on-warning --fresh-env --quiet --doctree-dir build/doctrees docs build/site

# Regenerate the keyword types after a change to the options.
stub: $(VENV)/.installed-test
	$(BIN)/python -m tests.options.keyword_stub

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.installed: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install -q -e .
	touch $@

# pip compiles bytecode on one core, including the libraries' tests, so compileall is faster.
# A module that fails to compile here is compiled on import.
$(VENV)/.installed-%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install -q --no-compile -e ".[$*]"
	$(BIN)/python -m compileall -qq -j 0 -x '/(tests|sympy|cfnlint|statsmodels)/' $(VENV)/lib || true
	touch $@
