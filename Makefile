# `python3` may be a release for which ONNX Runtime has no build yet.
PYTHON_VERSION := $(shell cat .python-version)
PYTHON ?= python$(PYTHON_VERSION)
BIN := .venv/bin

.PHONY: serve install-train test lint lock

serve: .venv/serve.stamp
	$(BIN)/steadygaze serve $(ARGS)

# Adds PyTorch, for every command but serve, classify and calibrate.
install-train: .venv/train.stamp

test: .venv/dev.stamp
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses 2 --dist loadfile $(ARGS)

lint: .venv/dev.stamp
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports --no-logo
	$(BIN)/mypy

# Pins what the container images install. It needs uv.
lock:
	uv pip compile --quiet --upgrade --universal --python-version $(PYTHON_VERSION) --extra cuda \
		--no-header --no-annotate pyproject.toml --output-file deploy/constraints.txt

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/serve.stamp: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --editable .
	touch $@

# torchattack, which the tests use as a reference, is pure Python but declares that it stops at 3.13.
.venv/dev.stamp: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --no-compile --editable '.[dev]'
	$(BIN)/pip install --quiet --no-deps --ignore-requires-python torchattack
	touch $@

.venv/train.stamp: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --no-compile --editable '.[train]'
	touch $@
