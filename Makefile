# Every target sets up what it needs, in virtual environments inside this folder.

PYTHON ?= $(shell command -v python3.12 || command -v python3)
ARGS ?= --config smollm2

# CUDA 13 needs driver 580 or later.
DRIVER := $(shell nvidia-smi --query-gpu=driver_version --format=csv,noheader 2>/dev/null \
	| sed -n '1s/^\([0-9][0-9]*\)\..*/\1/p')
CUDA := $(if $(DRIVER),$(shell [ $(DRIVER) -ge 580 ] && echo cuda13 || echo cuda12))

PYTEST := -m pytest -q -n 2 --dist worksteal
PORTABLE := PALLAS_KERNELS_ARCH=sm_80
# The tests of kernels that differ between the tiers.
TIERED := $(wildcard tests/kernels/test_*attention*.py tests/kernels/test_*matmul*.py) \
	tests/kernels/test_loss.py tests/kernels/test_experts.py tests/kernels/test_diffusion_epilogues.py
TIERED_USERS := tests/test_ragged.py tests/test_tune.py::test_every_candidate_is_right \
	tests/infer/test_engine.py::test_end_to_end_on_the_kernels
OLDEST_CHIPS = 86 or 90
COMMIT ?= $(shell git rev-parse HEAD)

# These compile for NVIDIA's GPUs without one.
compilers = $(if $(filter Linux,$(shell uname)),jax-cuda13-plugin==$(1) nvidia-cuda-nvcc,pip)

.PHONY: generate test test-all test-rest test-ci lint benchmark

generate: .venv/installed
	@.venv/bin/python -m infer.generate $(ARGS)

# Every kernel of both tiers, and a sample of the cases. It needs no network once installed.
test: .venv/dev
	.venv/bin/python $(PYTEST) -m "not slow" --every-kernel
	$(PORTABLE) .venv/bin/python $(PYTEST) -m "not slow" --every-kernel $(TIERED)

test-all: test test-rest

# The other cases, the hub, the notebooks and the peers; machine code; and a sample on the oldest JAX.
test-rest: .venv/dev .venv/compilers .venv-oldest/installed .venv-peers/installed
	.venv/bin/python $(PYTEST) $(SHARE) -m slow --ignore tests/test_machine_code.py
	$(PORTABLE) .venv/bin/python $(PYTEST) $(SHARE) -m slow $(TIERED) $(TIERED_USERS)
	JAX_PLATFORMS=cpu PYTHONPATH=.venv/compilers .venv/bin/python $(PYTEST) $(SHARE) tests/test_machine_code.py
	JAX_PLATFORMS=cpu .venv-oldest/bin/python $(PYTEST) $(OLDEST_SHARE) -m "not slow" tests/kernels tests/test_lowering.py
	JAX_PLATFORMS=cpu .venv-oldest/bin/python $(PYTEST) $(SHARE) tests/test_machine_code.py -k "$(OLDEST_CHIPS)"

# What CI runs of that, after `make test`.
test-ci: SHARE = --commit $(COMMIT)
test-ci: OLDEST_SHARE = --one-case-per-kernel
test-ci: OLDEST_CHIPS = 86 or split_over_eight
test-ci: test-rest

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

# Apart from the other packages, since JAX warns on each start about a CUDA plugin with no GPU.
.venv/compilers: .venv/installed
	rm -rf $@
	.venv/bin/pip install -q --target $@ \
		$(call compilers,$$(.venv/bin/python -c "import jax; print(jax.__version__)"))

.venv-oldest/installed: pyproject.toml
	$(PYTHON) -m venv .venv-oldest
	.venv-oldest/bin/pip install -q --no-compile -e '.[dev]' jax==0.11.2 $(call compilers,0.11.2)
	@touch $@

# The libraries that must open what we write. They run in a process of their own, on any Python.
.venv-peers/installed:
	python3 -m venv .venv-peers
	.venv-peers/bin/pip install -q --no-compile torch==2.13.0 transformers peft compressed-tensors pillow
	@touch $@
