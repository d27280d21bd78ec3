# Every target sets up what it needs, in virtual environments inside this folder.

PYTHON ?= $(shell command -v python3.12 || command -v python3)
ARGS ?= --config smollm2

# CUDA 13 needs driver 580 or later.
DRIVER := $(shell nvidia-smi --query-gpu=driver_version --format=csv,noheader 2>/dev/null \
	| sed -n '1s/^\([0-9][0-9]*\)\..*/\1/p')
CUDA := $(if $(DRIVER),$(shell [ $(DRIVER) -ge 580 ] && echo cuda13 || echo cuda12))

# The tests of kernels that differ between the tiers.
TIERED := $(wildcard tests/kernels/test_*attention*.py tests/kernels/test_*matmul*.py) \
	tests/kernels/test_loss.py tests/test_tune.py::test_every_candidate_is_right \
	tests/infer/test_engine.py::test_end_to_end_on_the_kernels

# These compile for NVIDIA's GPUs without one.
COMPILERS := $(if $(filter Linux,$(shell uname)),jax-cuda13-plugin==0.11.2 nvidia-cuda-nvcc)

.PHONY: generate test lint benchmark

generate: .venv/installed
	@.venv/bin/python -m infer.generate $(ARGS)

# Everything on the newest JAX, and the portable tier. Then the kernels again on the oldest.
test: .venv/dev .venv-oldest/installed
	.venv/bin/python -m pytest -q -n 2
	PALLAS_KERNELS_ARCH=sm_80 .venv/bin/python -m pytest -q -n 2 $(TIERED)
	JAX_PLATFORMS=cpu .venv-oldest/bin/python -m pytest -q -n 2 \
		tests/kernels tests/test_lowering.py tests/test_machine_code.py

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
	.venv-oldest/bin/pip install -q -e '.[dev]' jax==0.11.2 $(COMPILERS)
	@touch $@
