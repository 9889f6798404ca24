PYTHON ?= python$(shell cat .python-version)
BIN := .venv/bin

.PHONY: demo test test-long lint docs notebooks gpu-check benchmark

demo: .venv/.installed
	$(BIN)/fieldlens demo --out demo

test: lint
	$(BIN)/pytest -n auto --dist worksteal

test-long: .venv/.installed-dev
	$(BIN)/pytest -m long -v

lint: .venv/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: .venv/.installed-docs
	$(BIN)/sphinx-build --fail-on-warning --fresh-env --quiet --doctree-dir build/doctrees docs build/manual

notebooks: .venv/.installed-dev
	$(BIN)/python notebooks/refresh.py

# It installs nothing, since GPU nodes are often offline: PYTHON must already have CuPy.
gpu-check: PYTHON = python3
gpu-check:
	$(PYTHON) -m benchmarks.gpu

benchmark: .venv/.installed-dev
	$(BIN)/python -m benchmarks

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/.installed: setup.cfg | $(BIN)/python
	$(BIN)/pip install --quiet --editable .
	touch $@

.venv/.installed-docs: setup.cfg | $(BIN)/python
	$(BIN)/pip install --quiet --editable '.[docs]'
	touch $@ .venv/.installed

.venv/.installed-dev: setup.cfg | $(BIN)/python
	$(BIN)/pip install --quiet --editable '.[dev]'
# Most of PyTorch is never imported, so compiling it all would be wasted.
	$(BIN)/pip install --quiet --no-compile --editable '.[neural]'
# CUDA's compiler needs an older NumPy than users get, so only the tests of the kernels see it.
	$(PYTHON) -m venv --without-pip .venv/cuda-compiler
	$(BIN)/pip --python .venv/cuda-compiler install --quiet --no-compile 'numba-cuda[cu12]>=0.30' 'numpy<2.5'
	touch $@ .venv/.installed
