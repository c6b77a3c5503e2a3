PYTHON ?= python3
VENV ?= .venv
# The version that the tests and figures use. The product supports 2.4 and later.
TORCH ?= torch==2.13.0
BIN := $(VENV)/bin
LAUNCHERS := .launchers

.PHONY: demo docs explore grafana test test-all test-gpu test-launchers lint

demo: $(VENV)/.product
	$(BIN)/stallwatch demo

explore: $(VENV)/.explorer
	$(BIN)/stallwatch demo --explore

grafana: $(VENV)/.tools
	$(BIN)/python -m stallwatch.dashboards.grafana grafana

docs: $(VENV)/.product
	$(BIN)/python -m manual

test: SCOPE := --quick
test test-all: $(VENV)/.tools
	$(BIN)/pytest -q $(SCOPE) -n 4 --dist worksteal -m "not gpu and not alone"
	$(BIN)/pytest -q $(SCOPE) -m "alone"

test-gpu: $(VENV)/.tools
	$(BIN)/pytest -q -m gpu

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
