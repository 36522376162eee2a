PYTHON ?= python3
BIN = .venv/bin
PEERS = .venv-peers/bin
PROMPT = "When Mary and John went to the store, John gave a drink to"

.PHONY: demo test lint test-peers bench

demo: .venv/installed  ## Why does GPT-2 say " Mary"?
	$(BIN)/pathsum explain gpt2 $(PROMPT) --target " Mary" --versus " John"

test: .venv/installed
	$(BIN)/pytest

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

test-peers: .venv-peers/installed  ## Compare with TransformerLens, in an environment of its own.
	$(PEERS)/pytest tests/peers

bench: .venv/installed .venv-peers/installed  ## All benchmarks, or some: make bench ONLY="speed recall"
	$(BIN)/python benchmarks/run.py $(ONLY)

.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable ".[dev]"
	touch $@

.venv-peers/installed: pyproject.toml tests/peers/requirements.txt
	$(PYTHON) -m venv .venv-peers
	$(PEERS)/pip install --quiet --requirement tests/peers/requirements.txt --editable .
	touch $@
