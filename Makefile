PYTHON ?= python3
BIN := .venv/bin
C_SOURCES := $(shell find src -name '*.c' -o -name '*.h')

.PHONY: demo test lint lab

demo: .venv/installed system
	$(BIN)/tailcause demo

test: .venv/for-tests system
	$(BIN)/pytest

lint: .venv/for-tests
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

lab: .venv/for-tests system
	$(BIN)/tailcause lab run

.PHONY: system
system:
	@scripts/system-packages $(MAKECMDGOALS)

.venv/installed: pyproject.toml hatch_build.py $(C_SOURCES)
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --editable .
	touch $@

# NVIDIA's wheels go in a folder of their own, where they cannot replace PyTorch's.
.venv/for-tests: .venv/installed tests/requirements.txt tests/nvidia-requirements.txt
	$(BIN)/pip install --quiet --requirement tests/requirements.txt
	$(BIN)/pip install --quiet --upgrade --no-deps --target .venv/nvidia \
		--requirement tests/nvidia-requirements.txt
	touch $@
