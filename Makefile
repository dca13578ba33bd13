PYTHON ?= python3
VENV ?= .venv
# More for pip when setting up, such as "jax[cuda13]" or a pinned JAX.
PACKAGES ?=
# More for the target's command, such as ARGS="--data mine.csv" or ARGS="-k adam".
ARGS ?=

PIP = $(VENV)/bin/python -m pip install --quiet
KERNELS := $(shell find jaxsparse -name "*.cc" -o -name "*.h")
# With an NVIDIA GPU, the tests and the benchmark get a JAX that can use it.
CUDA = $(shell nvidia-smi -L >/dev/null 2>&1 && echo '"jax[cuda13]"')

.PHONY: demo test bench lint

demo: $(VENV)/.package
	$(VENV)/bin/python examples/text_classifier.py $(ARGS)

test: $(VENV)/.test
	$(VENV)/bin/python -m pytest -q -n auto --maxprocesses 4 --dist worksteal $(ARGS)

bench: $(VENV)/.test
	$(VENV)/bin/python -m benchmarks $(ARGS)

lint: $(VENV)/.test
	$(VENV)/bin/ruff check .
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/mypy
	$(VENV)/bin/clang-format --dry-run --Werror $(KERNELS) benchmarks/*.cc

$(VENV)/bin/python:
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("jaxsparse needs Python 3.11 or newer: run make PYTHON=python3.12")'
	$(PYTHON) -m venv $(VENV)

$(VENV)/.package: pyproject.toml CMakeLists.txt $(KERNELS) | $(VENV)/bin/python
	@echo "Installing jaxsparse into $(VENV) and compiling its kernels, which takes a minute or two."
	$(PIP) --editable ".[examples]" $(PACKAGES)
	@touch $@

$(VENV)/.test: requirements-dev.txt | $(VENV)/.package
	$(PIP) --requirement requirements-dev.txt torch==2.13.0 $(CUDA) $(PACKAGES)
	@touch $@
