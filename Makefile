PYTHON ?= python3
LOWEST_PYTHON ?= python3.10
BIN := .venv/bin
LOWEST := .venv-lowest/bin
SIDE_BY_SIDE := -j 2 --keep-going $(if $(filter output-sync,$(.FEATURES)),--output-sync)
# Importing torch_geometric patches torch. With the files in their own order, no everyday test does
# that before those of the compiled step, whichever process is quicker.
TWO_PROCESSES := -n 2 --dist loadfile --no-loadscope-reorder

# The tests start dozens of interpreters, each of which would otherwise compile the package anew.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-slow test-slow-cpu test-sim-cuda test-sim-mps test-lowest
.PHONY: lint docs bench gpu-check

demo: .venv/installed
	$(BIN)/python examples/digits.py

test: .venv/installed-dev
	$(BIN)/python -m pytest -m "not slow" $(TWO_PROCESSES)

test-slow: test-slow-cpu
	$(MAKE) $(SIDE_BY_SIDE) test-sim-cuda test-sim-mps

test-slow-cpu: .venv/installed-dev
	$(BIN)/python -m pytest -m slow $(TWO_PROCESSES) -o cache_dir=.pytest_cache/slow

# A simulated device takes over its process, so each profile has a run of its own.
test-sim-cuda test-sim-mps: test-%: .venv/installed-dev
	$(BIN)/python -m pytest --device $* -o cache_dir=.pytest_cache/$*

# Every CPU test, on the oldest Python and the oldest dependencies that pyproject.toml allows.
test-lowest: .venv-lowest/installed
	$(LOWEST)/python -m pytest $(TWO_PROCESSES) -o cache_dir=.pytest_cache/lowest

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Sphinx warns only about the files that it reads, so it starts afresh each time.
docs: .venv/installed-docs
	rm -rf build/docs/html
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

# The test tools must fit the old versions too, and uv finds such a set much sooner than pip.
.venv-lowest/installed: pyproject.toml
	$(LOWEST_PYTHON) -m venv .venv-lowest
	sed -n '/^dependencies/,/^]/s/ *"\(.*\)>=\(.*\)",.*/\1==\2/p' $< > .venv-lowest/minimums.txt
	$(LOWEST)/python -m pip install --quiet uv
	$(LOWEST)/uv pip install --quiet --python $(LOWEST)/python \
		--constraints .venv-lowest/minimums.txt --editable ".[dev]"
	touch $@
