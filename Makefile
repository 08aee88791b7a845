PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/.installed

.PHONY: demo test lint docs wheel-check bench

demo: $(INSTALLED)
	$(BIN)/python -m examples.demo

test: $(INSTALLED)
	$(BIN)/python -m pytest $(ARGS)

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# Writes build/docs/index.html, and fails on a warning.
docs: $(INSTALLED)
	$(BIN)/python -m sphinx --fail-on-warning --fresh-env --quiet --conf-dir docs . build/docs

# Installs a wheel with only its declared dependencies, and runs the README's example on it.
# ARGS="--git --hf" installs from a git URL instead, and then tries the hf extra too.
wheel-check: $(INSTALLED)
	bash .ci/wheel-check $(BIN)/python $(ARGS)

# For example: make bench ARGS="W1 R1 --data data"
bench: $(INSTALLED)
	$(BIN)/python -m pip install -q -c constraints.txt -e ".[bench]"
	$(BIN)/python -m benchmarks.run $(ARGS)

$(INSTALLED): pyproject.toml setup.cfg constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install -q -c constraints.txt -e ".[dev]"
	touch $@
