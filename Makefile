# Every target sets up what it needs, in virtual environments inside this folder.

PYTHON ?= $(shell command -v python3.12 || command -v python3)
ARGS ?= --config smollm2

# CUDA 13 needs driver 580 or later.
DRIVER := $(shell nvidia-smi --query-gpu=driver_version --format=csv,noheader 2>/dev/null \
	| sed -n '1s/^\([0-9][0-9]*\)\..*/\1/p')
CUDA := $(if $(DRIVER),$(shell [ $(DRIVER) -ge 580 ] && echo cuda13 || echo cuda12))

.PHONY: generate test lint benchmark

generate: .venv/installed
	@.venv/bin/python -m infer.generate $(ARGS)

# Everything on the newest JAX, then the kernels again on the oldest.
test: .venv/dev .venv-oldest/installed
	.venv/bin/python -m pytest -q -n 2
	JAX_PLATFORMS=cpu .venv-oldest/bin/python -m pytest -q -n 2 tests/kernels tests/test_lowering.py

lint: .venv/dev
	.venv/bin/ruff check
	.venv/bin/ruff format --check
	.venv/bin/mypy

benchmark: .venv/dev
	@.venv/bin/python -m benchmarks

.venv/installed: pyproject.toml
	$(PYTHON) -m venv .venv
	.venv/bin/pip install -q -e '.$(if $(CUDA),[$(CUDA)])'
	@touch $@

.venv/dev: .venv/installed
	.venv/bin/pip install -q -e '.[dev]'
	@touch $@

.venv-oldest/installed: pyproject.toml
	$(PYTHON) -m venv .venv-oldest
	.venv-oldest/bin/pip install -q -e '.[dev]' jax==0.11.2
	@touch $@
