PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
# The version that the tests run on. The package itself takes any from 2.11.
TORCH ?= torch==2.13.0

export HF_HUB_DISABLE_TELEMETRY = 1

.PHONY: demo test test-slow test-browser test-namespaces test-trl test-verl lint bench compare gpu-check

demo: $(VENV)/.installed
	$(BIN)/rollout demo

test: lint
	$(BIN)/pytest -q

test-slow: $(VENV)/.installed-dev
	$(BIN)/pytest -q -m slow

test-browser: $(VENV)/.installed-dev
	$(BIN)/pytest -q -m browser

test-namespaces: $(VENV)/.installed-dev
	$(BIN)/pytest -q -m namespaces

test-trl: $(VENV)/.installed-dev
	$(BIN)/pytest -q -m trl

test-verl: $(VENV)/.installed-dev .venv-verl/.installed
	VERL_PYTHON=$(CURDIR)/.venv-verl/bin/python $(BIN)/pytest -q -m verl

lint: $(VENV)/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo

bench: $(VENV)/.installed
	$(BIN)/rollout bench

compare: $(VENV)/.installed .venv-vllm/.installed
	$(BIN)/pip install -q matplotlib
	$(BIN)/python benchmarks/compare.py .venv-vllm/bin/python $(FLAGS)

# With the Python that is already there: it installs and downloads nothing.
gpu-check:
	$(PYTHON) benchmarks/gpu_check.py $(FLAGS)

$(VENV)/.installed: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install -q '$(TORCH)' -e .
	touch $@

$(VENV)/.installed-dev: $(VENV)/.installed
	$(BIN)/pip install -q -e '.[dev]'
	touch $@

.venv-verl/.installed: pyproject.toml
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install -q '$(TORCH)'
	$(@D)/bin/pip install -q -e '.[verl]'
	touch $@

.venv-vllm/.installed:
	benchmarks/install-vllm $(@D)
	touch $@
