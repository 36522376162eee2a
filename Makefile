PYTHON ?= python3
BIN = .venv/bin
GPU_RUN = HF_HUB_OFFLINE=1 PYTHONPATH=src:$$PYTHONPATH $(or $(GPU_PYTHON),$(BIN)/python)
PEERS = .venv-peers4/installed .venv-peers3/installed
PROMPT = "When Mary and John went to the store, John gave a drink to"
CONTRAST = "When Mary and John went to the store, Mary gave a drink to"

.PHONY: demo test test-gpu lint lint-page wheel picture test-peers test-firefox bench

demo: .venv/pathsum
	$(BIN)/pathsum explain gpt2 $(PROMPT) --contrast $(CONTRAST) --target " Mary" --versus " John"

# Most tests are too small to use a second thread, so two run at a time.
test: .venv/installed
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses 2 --dist loadfile

# It needs no network. To use an environment that you have: make test-gpu GPU_PYTHON=python
test-gpu: $(if $(GPU_PYTHON),,.venv/installed)
	PATHSUM_TEST_DEVICE=cuda OMP_NUM_THREADS=1 $(GPU_RUN) -m pytest --numprocesses auto --maxprocesses 12 tests/test_device.py
	$(GPU_RUN) benchmarks/run.py gpu

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

lint-page:
	npx --yes @biomejs/biome@2.6.11 ci src/pathsum/draw/web

wheel: .venv/installed
	$(BIN)/python tests/check_wheel.py

picture: .venv/installed
	$(BIN)/pathsum graph gpt2 $(PROMPT) --contrast $(CONTRAST) --target " Mary" --versus " John" --groups auto --figure docs/graph.png

# TransformerLens 4 and 3 share a name, so each has an environment of its own. So do SAELens and sparsify.
test-peers: $(PEERS) .venv-peersdictionaries/installed
	.venv-peersdictionaries/bin/python -m pytest tests/peers/test_saved_dictionaries.py
	.venv-peers4/bin/python -m pytest tests/peers/test_bridge.py
	.venv-peers3/bin/python -m pytest tests/peers/test_hooked.py

# Playwright drives an installed Firefox over WebDriver BiDi. Version 1.66 needs a command that ESR 153 lacks.
test-firefox: .venv/installed
	$(BIN)/pip install --quiet --upgrade --target .venv-firefox playwright==1.58.0
	FIREFOX=$$(command -v firefox-esr || command -v firefox || echo firefox) PYTHONPATH=.venv-firefox $(BIN)/pytest tests/test_page.py

# All of the benchmarks, or some: make bench ONLY="speed recall"
bench: .venv/installed $(PEERS) .venv-peerscontextcite/installed
	$(BIN)/python benchmarks/run.py $(ONLY)

# The package alone, and then the development tools as well.
.venv/pathsum: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable .
	touch $@

.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable ".[dev]"
	touch .venv/pathsum $@

.venv-peers%/installed: tests/peers/requirements-%.txt
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/python -m pip install --quiet --requirement $< --editable .
	touch $@
