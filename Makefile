PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
PROGRAMS := $(abspath $(VENV))/programs
TORCH := torch==2.13.0
CPU_TORCH := $(BIN)/pip install --no-deps '$(TORCH)+cpu'
INSTALL := $(BIN)/pip install --constraint constraints.txt
DASHBOARD := k8s/components/monitoring/dashboard
ARGS ?=

.PHONY: serve test lint programs dashboard upgrade

serve: $(VENV)/.serve
	$(BIN)/sextus serve $(ARGS)

test: programs $(VENV)/.dev
	PATH="$(PROGRAMS)/bin:$$PATH" $(BIN)/pytest $(ARGS)

programs:
	@tests/programs.sh "$(PROGRAMS)"

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

dashboard: $(VENV)/.dev
	$(BIN)/python $(DASHBOARD).py >$(DASHBOARD).json

upgrade: $(VENV)/.torch
	$(BIN)/pip install --upgrade --upgrade-strategy eager '$(TORCH)' --editable '.[dev]'
	$(BIN)/pip freeze --exclude-editable --exclude torch >constraints.txt

# On Linux, PyPI's torch brings several GB of CUDA libraries. With no GPU, try the CPU build first.
$(VENV)/.torch:
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("Sextus needs Python 3.11 or later: make PYTHON=python3.12 ...")'
	$(PYTHON) -m venv $(VENV)
	nvidia-smi -L >/dev/null 2>&1 || $(CPU_TORCH) 2>/dev/null \
		|| $(CPU_TORCH) --retries 1 --index-url https://download.pytorch.org/whl/cpu 2>/dev/null \
		|| echo "No separate CPU build of torch was found, so the default one is installed."
	$(INSTALL) '$(TORCH)'
	touch $@

$(VENV)/.serve: $(VENV)/.torch pyproject.toml constraints.txt
	$(INSTALL) --editable .
	touch $@

$(VENV)/.dev: $(VENV)/.torch pyproject.toml constraints.txt
	$(INSTALL) --editable '.[dev]'
	touch $@ $(VENV)/.serve
