PYTHON ?= python$(shell cat .python-version)
VENV ?= .venv
ACCELERATOR ?= cuda
BIN := $(VENV)/bin

.PHONY: install quickstart test test-slow lint bench check-accelerator

install: $(VENV)/.installed

quickstart: install
	$(BIN)/python train.py --config=configs/quickstart.py --workdir=runs/quickstart

test: install
	$(BIN)/python -m pytest -q -n 2 --dist=worksteal -m "not slow"

test-slow: install
	$(BIN)/python -m pytest -q -n 2 --dist=worksteal -m slow

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

# All contenders keep their freed memory, and JAX leaves some of a GPU's to the peers.
bench: install
	$(BIN)/python -m pip install -q -e ".[peers]"
	MALLOC_ARENA_MAX=1 MALLOC_MMAP_MAX_=0 MALLOC_TRIM_THRESHOLD_=8000000000 \
	  XLA_PYTHON_CLIENT_PREALLOCATE=false $(BIN)/python -m benchmarks $(BENCH)

# Nothing is installed where this Python already has what it takes, so no network is needed.
READY := import importlib.util as u, longchar.training.loop; \
  assert u.find_spec('libtpu') or u.find_spec('jax_plugins')
check-accelerator:
	@for python in $(BIN)/python $(PYTHON) python3; do \
	  if $$python -c "$(READY)" 2>/dev/null; then exec $$python -m benchmarks.accelerator; fi; \
	done; \
	$(PYTHON) -m venv $(VENV) && $(BIN)/python -m pip install -q -e ".[dev,$(ACCELERATOR)]" && \
	$(BIN)/python -m benchmarks.accelerator

$(VENV)/.installed: pyproject.toml requirements.txt
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install -q -e ".[dev]"
	touch $@
