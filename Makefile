PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
# The version that the tests run on. The package itself takes any from 2.11.
TORCH ?= torch==2.13.0

# The part of the main suite that is run again on other versions of torch and transformers.
QUICK := tests/unit/test_peft.py tests/unit/test_checkpoints.py tests/unit/test_model_config.py tests/kernels/test_checksum.py \
	tests/unit/test_detokenizer.py tests/unit/test_nccl_groups.py tests/unit/test_response_parser.py \
	tests/integration/test_sync.py tests/integration/test_families.py
QUICK_NEEDS := hypothesis jsonschema peft pytest pytest-timeout requests trl

# The slow tests that `test-models` takes from `test-slow`, so that the two can run side by side.
MODEL_TESTS := tests/integration/test_families.py tests/integration/test_general_path.py tests/integration/test_golden.py \
	tests/integration/test_compute_dtype.py tests/kernels

# The tests that `test-processes` takes from `test`, since they spend their time starting processes.
PROCESS_TESTS := tests/integration/test_any_order.py tests/integration/test_benchmarks.py tests/integration/test_hosts.py \
	tests/integration/test_lifecycle.py tests/integration/test_ranks.py tests/integration/test_replicas.py tests/trainers

export HF_HUB_DISABLE_TELEMETRY = 1

.PHONY: demo test test-processes test-kernels test-models test-slow test-browser test-namespaces test-trl test-verl test-gpu-sim
.PHONY: test-oldest test-newest test-environments lint bench compare gpu-check

demo: $(VENV)/.installed
	$(BIN)/rollout demo

test: lint
	$(BIN)/pytest -q --ignore tests/kernels $(addprefix --ignore ,$(PROCESS_TESTS))

test-processes: $(VENV)/.installed-dev
	$(BIN)/pytest -q $(PROCESS_TESTS)

test-kernels: $(VENV)/.installed-dev
	$(BIN)/pytest -q tests/kernels

test-models: $(VENV)/.installed-dev
	$(BIN)/pytest -q -m slow $(MODEL_TESTS)

test-slow: $(VENV)/.installed-dev
	$(BIN)/pytest -q -m slow $(addprefix --ignore ,$(MODEL_TESTS))

test-browser: $(VENV)/.installed-dev
	$(BIN)/pytest -q -m browser

test-namespaces: $(VENV)/.installed-dev
	$(BIN)/pytest -q -m namespaces

test-trl: $(VENV)/.installed-dev
	$(BIN)/pytest -q -m trl

test-verl: $(VENV)/.installed-dev .venv-verl/.installed
	VERL_PYTHON=$(CURDIR)/.venv-verl/bin/python $(BIN)/pytest -q -m verl

# Whole engines with interpreted kernels, then the tests of memory and some of the `cuda` tests with the faster reference kernels.
test-gpu-sim: SIMULATED = PYTHONPATH=$(CURDIR)/tests/simulated_gpu/startup:$(CURDIR)/tests:$(CURDIR)
test-gpu-sim: $(VENV)/.installed-dev
	$(SIMULATED) $(BIN)/pytest -q -m gpu_sim tests/simulation --ignore tests/simulation/test_gpu_memory.py
	$(SIMULATED) SIMULATED_GPU_KERNELS=reference $(BIN)/pytest -q -m gpu_sim tests/simulation/test_gpu_memory.py
	$(SIMULATED) SIMULATED_GPU_KERNELS=reference $(BIN)/pytest -q -m 'cuda and not slow' @tests/simulated_gpu/cuda_tests.txt

test-oldest test-newest: test-%: .venv-%/.installed
	.venv-$*/bin/pip list | grep -E '^(torch|transformers) '
	.venv-$*/bin/pytest -q $(QUICK)

test-environments: $(VENV)/.installed-dev .venv-verl/.installed .venv-oldest/.installed .venv-newest/.installed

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

.venv-oldest/.installed: pyproject.toml
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install -q torch==2.11.0 transformers==5.5.0 -e . $(QUICK_NEEDS)
	touch $@

.venv-newest/.installed: pyproject.toml
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install -q --upgrade torch transformers -e . $(QUICK_NEEDS)
	touch $@

.venv-vllm/.installed:
	benchmarks/install-vllm $(@D)
	touch $@
