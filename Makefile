PYTHON ?= python3
VENV ?= .venv
# The version that the tests and figures use. The product supports 2.4 and later.
TORCH ?= torch==2.13.0
BIN := $(VENV)/bin
LAUNCHERS := .launchers
CUDA_VENV ?= .venv-cuda
CUDA_TORCH ?= torch==2.14.1
DEPLOY_TESTS ?= tests/deploy
CUDASIM := tests/cudasim
# More than there are cores, since a live test waits for about half of its time. Four keep two cores busy.
WORKERS ?= 4

# Without bytecode, every worker of pytest compiles all of the tests again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo docs explore gpu-kit grafana test test-all test-cuda test-cuda-all test-deploy test-gpu test-guards test-launchers lint

demo: $(VENV)/.product
	$(BIN)/stallwatch demo

explore: $(VENV)/.explorer
	$(BIN)/stallwatch demo --explore

grafana: $(VENV)/.tools
	$(BIN)/python -m stallwatch.dashboards.grafana grafana

docs: $(VENV)/.product
	$(BIN)/python -m manual

test: SCOPE := --quick
test-guards: SCOPE := --guards
test test-guards test-all: $(VENV)/.tools
	$(BIN)/pytest -q $(SCOPE) -n $(WORKERS) --dist worksteal -m "not gpu and not cuda and not deploy and not alone"
	$(BIN)/pytest -q $(SCOPE) -m "alone and not cuda"

test-cuda: SCOPE := --quick --guards
test-cuda test-cuda-all: $(VENV)/.tools $(CUDASIM)/lib/libcuda.so.1
	TEST_CUDA_PYTHON=$(abspath $(CUDA_VENV))/bin/python $(BIN)/pytest -q $(SCOPE) -n 3 --dist worksteal tests/cuda -m "not alone"
	TEST_CUDA_PYTHON=$(abspath $(CUDA_VENV))/bin/python $(BIN)/pytest -q $(SCOPE) tests/cuda -m "alone"

test-deploy: $(VENV)/.tools
	$(BIN)/pytest -q $(DEPLOY_TESTS)

test-gpu: $(VENV)/.tools
	$(BIN)/python -m tests.gpu $(GPU_ARGS)

gpu-kit: $(VENV)/.tools
	$(BIN)/python -m tests.gpu.kit.pack dist/stallwatch-gpu-kit.tar.gz

test-launchers: $(LAUNCHERS)/.tools
	TEST_LAUNCHERS_PYTHON=$(LAUNCHERS)/bin/python $(BIN)/pytest -q tests/live/test_launchers.py

lint: $(VENV)/.tools
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/pytest -q tests/unit/test_layout.py

$(VENV)/.product: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --upgrade pip
	$(BIN)/pip install --quiet "$(TORCH)" --editable .
	touch $@

$(VENV)/.explorer: $(VENV)/.product
	$(BIN)/pip install --quiet "$(TORCH)" --editable ".[explorer]"
	touch $@

$(VENV)/.tools: $(VENV)/.product
	$(BIN)/pip install --quiet "$(TORCH)" --editable ".[dev]"
	touch $@

# Apart from $(VENV), whose packages it borrows: transformers behaves differently where these two are installed.
$(LAUNCHERS)/.tools: $(VENV)/.tools
	$(BIN)/python -m venv $(LAUNCHERS)
	$(BIN)/python -c 'import site; print("import site; site.addsitedir(%r)" % site.getsitepackages()[0])' \
		> "$$($(LAUNCHERS)/bin/python -c 'import site; print(site.getsitepackages()[0])')/borrowed.pth"
	$(LAUNCHERS)/bin/pip install --quiet "$(TORCH)" deepspeed "ray[train]"
	touch $@

# Only the jobs run here, as in a user's own environment. Stallwatch and pytest stay in $(VENV).
$(CUDA_VENV)/.torch:
	$(PYTHON) -m venv $(CUDA_VENV)
	$(CUDA_VENV)/bin/pip install --quiet "$(CUDA_TORCH)" numpy
	touch $@

$(CUDASIM)/lib/libcuda.so.1: $(CUDA_VENV)/.torch $(CUDASIM)/build $(wildcard $(CUDASIM)/src/*)
	$(CUDASIM)/build $(CUDA_VENV)/bin/python
