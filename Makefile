# Every target sets up what it needs in .venv. A C++20 compiler and Python 3.11 or newer are enough.
PYTHON ?= python3
BIN := .venv/bin
export PATH := $(CURDIR)/$(BIN):$(PATH)

CXX_SOURCES := $(wildcard csrc/*/*.cpp csrc/*/*.h)

.PHONY: build demo test test-full test-package lint format bench clean

build: .venv/built

.venv/requirements: requirements-dev.txt
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet -r requirements-dev.txt
	touch $@

.venv/built: .venv/requirements pyproject.toml CMakeLists.txt $(CXX_SOURCES) $(wildcard csrc/*)
	@echo "Building the extension. From nothing, this takes about five minutes on two cores."
	$(BIN)/python -m pip install --quiet --no-build-isolation --no-deps --editable . \
		--config-settings=build-dir=build/dev --config-settings=cmake.define.SYSTOLIC_WERROR=$(or $(WERROR),OFF)
	touch $@

demo: build
	$(BIN)/python examples/demo.py

test: build
	$(BIN)/python -m pytest $(ARGS)

test-full: build
	$(BIN)/python -m pytest -m full -v -s $(ARGS)

test-package:
	PYTHON=$(PYTHON) tools/check_package.sh

lint: .venv/requirements
	@$(BIN)/clang-format --dry-run --Werror $(CXX_SOURCES)
	$(BIN)/python tools/check_layers.py
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

format: .venv/requirements
	@$(BIN)/clang-format -i $(CXX_SOURCES)
	$(BIN)/ruff check --fix-only --quiet .
	$(BIN)/ruff format --quiet .

bench: build
	$(BIN)/python benchmarks/run.py $(ARGS)

clean:
	rm -rf .venv build
