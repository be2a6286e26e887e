PYTHON ?= python3
BIN := .venv/bin
SIDE_BY_SIDE := -j 2 $(if $(filter output-sync,$(.FEATURES)),--output-sync)

.PHONY: demo test test-cpu test-sim-cuda test-sim-mps lint docs bench gpu-check

demo: .venv/installed
	$(BIN)/python examples/digits.py

test: test-cpu
	$(MAKE) $(SIDE_BY_SIDE) test-sim-cuda test-sim-mps

test-cpu: .venv/installed-dev
	$(BIN)/python -m pytest -n 2 --dist loadfile

# A simulated device takes over its process, so each profile has a run of its own.
test-sim-cuda test-sim-mps: test-%: .venv/installed-dev
	$(BIN)/python -m pytest --device $* -o cache_dir=.pytest_cache/$*

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Sphinx warns only about the files that it reads, so it starts afresh each time.
docs: .venv/installed-docs
	mkdir -p build/docs/source
	$(BIN)/sphinx-build --quiet --fail-on-warning --fresh-env --conf-dir docs/_site \
		--doctree-dir build/docs/doctrees build/docs/source build/docs/html
	@echo "The site is in build/docs/html/index.html."

bench: .venv/installed-bench
	$(BIN)/python benchmarks/peers.py

gpu-check: .venv/installed-dev
	$(BIN)/python -m pytest --device accelerator
	$(BIN)/python benchmarks/gpu.py

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/installed: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable .
	touch $@

.venv/installed-%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable ".[$*]"
	touch $@ .venv/installed
