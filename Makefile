PYTHON ?= python3
VENV ?= .venv
# More for pip when setting up, such as "jax[cuda13]" or a pinned JAX.
PACKAGES ?=
# More for the target's command, such as ARGS="--data mine.csv" or ARGS="-k adam".
ARGS ?=
GPU_VENV ?= .venv-gpu-compile
GPU_PACKAGES = build/gpu-check-packages

PIP = $(VENV)/bin/python -m pip install --quiet
KERNELS := $(shell find jaxsparse -name "*.cc" -o -name "*.h")
# With an NVIDIA GPU, the tests and the benchmark get a JAX that can use it.
CUDA = $(shell nvidia-smi -L >/dev/null 2>&1 && echo '"jax[cuda13]"')
# $(call extras,flax equinox) lists what those extras of pyproject.toml require. Asking pip for
# ".[flax]" would install the same packages, but would also compile the kernels again.
extras = $(shell $(VENV)/bin/python -c 'import shlex, sys, tomllib; \
  extras = tomllib.load(open("pyproject.toml", "rb"))["project"]["optional-dependencies"]; \
  print(shlex.join(package for name in sys.argv[1:] for package in extras[name]))' $(1))

PYTEST = $(VENV)/bin/python $(RUNNER) -m pytest -q -n auto --maxprocesses 4 --dist worksteal
SHARDED = $(shell grep -rl --include="test_*.py" mark.four_devices tests)
# The tests that a new release of JAX is likely to break, which need no torch.
INTERNALS = tests/autodiff tests/backend tests/check tests/rows tests/sharding tests/stored \
  tests/docs/test_error_page.py tests/optim/test_lift.py tests/optim/test_wrong_numbers.py
FOUR_DEVICES = JAX_NUM_CPU_DEVICES=4 JAX_PLATFORMS=cpu
# pytest exits with 5 if ARGS selects none of a command's tests.
OR_NO_TESTS = $(if $(ARGS),|| [ $$? = 5 ])

.PHONY: demo recommender streaming test test-internals test-frameworks docs coverage bench lint gpu-compile gpu-check gpu-check-packages

demo: $(VENV)/.package
	$(VENV)/bin/python examples/text_classifier.py $(ARGS)

recommender: $(VENV)/.flax
	$(VENV)/bin/python examples/recommender.py $(ARGS)

streaming: $(VENV)/.orbax
	$(VENV)/bin/python examples/streaming_text.py $(ARGS)

# JAX can be given virtual devices only before it starts, so sharding has a command of its own.
test: $(VENV)/.test
	$(PYTEST) -m "not four_devices" $(ARGS) $(OR_NO_TESTS)
	$(FOUR_DEVICES) $(PYTEST) -m four_devices $(or $(ARGS),$(SHARDED)) $(OR_NO_TESTS)

test-internals: $(VENV)/.test
	$(PYTEST) -m "not four_devices" $(INTERNALS) $(ARGS) $(OR_NO_TESTS)
	$(FOUR_DEVICES) $(PYTEST) -m four_devices $(SHARDED) $(ARGS) $(OR_NO_TESTS)

test-frameworks: $(VENV)/.frameworks $(VENV)/.torchrec
	$(PYTEST) tests/frameworks $(ARGS)

docs: $(VENV)/.docs
	NO_MKDOCS_2_WARNING=1 $(VENV)/bin/mkdocs build
	@echo "Open build/site/index.html."

coverage: $(VENV)/.frameworks
	$(VENV)/bin/coverage erase
	$(MAKE) test test-frameworks RUNNER="-m coverage run"
	$(VENV)/bin/coverage combine --quiet
	$(VENV)/bin/coverage report --precision 2 --show-missing --skip-covered

bench: $(VENV)/.frameworks $(VENV)/.fbgemm
	$(VENV)/bin/python -m benchmarks $(ARGS)

lint: $(VENV)/.test
	$(VENV)/bin/ruff check .
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/mypy
	$(VENV)/bin/clang-format --dry-run --Werror $(KERNELS) benchmarks/*.cc

# Compiles whole steps for an H100, without one. Only x86-64 and Arm Linux have the packages.
gpu-compile: $(GPU_VENV)/.ready
	JAX_PLATFORMS=cpu JAXSPARSE_CPU_BACKEND=xla TF_CPP_MIN_LOG_LEVEL=2 $(GPU_VENV)/bin/python -m benchmarks.checks.gpu_compile

# For a machine with a GPU and no network, where $(PYTHON) has jax and torch. It installs nothing.
gpu-check:
	PYTHONPATH="bridge:$(GPU_PACKAGES)$${PYTHONPATH:+:$$PYTHONPATH}" $(PYTHON) -m benchmarks.checks.gpu_check $(ARGS)

# What else gpu-check needs, in a folder that can be carried to such a machine.
gpu-check-packages:
	$(PYTHON) -m pip install --quiet --upgrade --target $(GPU_PACKAGES) pytest hypothesis
	$(PYTHON) -m pip install --quiet --upgrade --target $(GPU_PACKAGES) --no-deps optax absl-py

$(GPU_VENV)/.ready: requirements-gpu-compile.txt
	$(PYTHON) -m venv $(GPU_VENV)
	$(GPU_VENV)/bin/python -m pip install --quiet --requirement $<
	@touch $@

$(VENV)/bin/python:
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("jaxsparse needs Python 3.11 or newer: run make PYTHON=python3.12")'
	$(PYTHON) -m venv $(VENV)

$(VENV)/.package: pyproject.toml CMakeLists.txt $(KERNELS) | $(VENV)/bin/python
	@echo "Installing jaxsparse into $(VENV) and compiling its kernels, which takes a minute or two."
	$(PIP) --editable ".[examples]" $(PACKAGES)
	@touch $@

$(VENV)/.test: requirements-dev.txt pyproject.toml | $(VENV)/.package
	$(PIP) --requirement $< $(call extras,flax equinox) torch==2.13.0 $(CUDA) $(PACKAGES)
	@touch $@

$(VENV)/.frameworks: requirements-frameworks.txt | $(VENV)/.test
	$(PIP) --requirement $< $(call extras,flax keras) torch==2.13.0 $(PACKAGES)
	@touch $@

$(VENV)/.flax: pyproject.toml | $(VENV)/.package
	$(PIP) $(call extras,flax) $(PACKAGES)
	@touch $@

$(VENV)/.orbax: | $(VENV)/.package
	$(PIP) orbax-checkpoint $(PACKAGES)
	@touch $@

$(VENV)/.docs: requirements-docs.txt | $(VENV)/bin/python
	$(PIP) --requirement $<
	@touch $@

# The benchmark's rival has wheels for few platforms. Its requirements could replace our torch.
$(VENV)/.fbgemm: | $(VENV)/.test
	@$(PIP) --no-deps --only-binary :all: fbgemm-gpu-cpu==1.8.0 && touch $@ \
	  || echo "FBGEMM could not be installed here, so the benchmark goes on without it."

# TorchRec requires FBGEMM's CUDA build, and runs on the CPU build above.
$(VENV)/.torchrec: | $(VENV)/.frameworks $(VENV)/.fbgemm
	$(PIP) --no-deps torchrec==1.8.0
	@touch $@
