PYTHON ?= python3
BIN := .venv/bin
# The oldest versions that pyproject.toml allows.
OLDEST := torch==2.11.0 triton==3.6.0

# Python then keeps the bytecode of what the tests import, which is quicker than pip compiling all of torch.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-oldest lint

demo: .venv/installed
	$(BIN)/gemsgen build specs/
	$(BIN)/python examples/demo.py
	$(BIN)/gemsgen validate --quick sigmoid hardswish pow trace

test: .venv/installed
	$(BIN)/python -m pytest -q -n auto --maxprocesses 8 --dist worksteal

test-oldest: .venv-oldest/installed
	.venv-oldest/bin/python -m pytest -q -n auto --maxprocesses 8 --dist worksteal

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --no-compile --constraint constraints.txt --editable '.[dev,triton]'
	touch $@

.venv-oldest/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv-oldest
	.venv-oldest/bin/python -m pip install --quiet --no-compile --editable '.[dev,triton]' $(OLDEST) $(shell grep -oE '^(hypothesis|transformers)[^ ]*' constraints.txt)
	touch $@
