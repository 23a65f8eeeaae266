# Each target makes the environment that it needs, in $(VENV).
PYTHON ?= python3
VENV ?= .venv
# Further requirements, such as PINS=jax==0.11.2
PINS ?=
BIN = $(VENV)/bin
INSTALL = $(BIN)/python -m pip install --quiet --no-compile $(PINS)
# Packages are installed uncompiled, so without bytecode every process would compile them anew.
unexport PYTHONDONTWRITEBYTECODE

PYTEST = $(BIN)/python -m pytest -q -n 2 --dist worksteal

.PHONY: demo demo-torch test test-all test-stacks test-environment lint bench

demo: $(VENV)/has-demo
	$(BIN)/python -m jax_opt.demo $(ARGS)

demo-torch: $(VENV)/has-demo-torch
	$(BIN)/python -m torch_bridge.demo $(ARGS)

test: test-environment
	$(PYTEST) -m "not slow and not later_case" $(ARGS)

test-all: test-environment
	$(PYTEST) $(ARGS)

test-stacks: $(VENV)/has-stacks
	$(PYTEST) tests/stacks $(ARGS)

test-environment: $(VENV)/has-test $(VENV)/cuda-compiler

lint: $(VENV)/has-lint $(VENV)/has-test
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy

bench: $(VENV)/has-bench
	$(BIN)/python -m bench $(ARGS)

$(BIN)/python:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "halfstep needs Python 3.11 or later: make PYTHON=python3.12")'
	$(PYTHON) -m venv $(VENV)

$(VENV)/has-%: pyproject.toml | $(BIN)/python
	$(INSTALL) --editable '.[$*]'
	@touch $@

# Lets the tests compile for an H100 on a Linux machine without one. Asked for as jax's extra, the
# plugin holds jax back to the newest release that has one.
$(VENV)/cuda-compiler: $(VENV)/has-test
	if [ "$$(uname)" = Linux ]; then $(INSTALL) 'jax[cuda13-local]' 'nvidia-cuda-nvcc>=13'; fi
	@touch $@
