# Every target sets up its own virtual environment. PYTHON picks the interpreter:
# make test VENV=.venv-newest PYTHON=python3.15
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
PYTEST := $(BIN)/python -m pytest -q -n auto --maxprocesses 4

.PHONY: demo test test-slow test-full test-modes test-thorough gpu gpu-compile lint docs bench bench-posteriors

demo: $(VENV)/has-plot
	$(BIN)/python examples/demo.py

test: $(VENV)/has-test
	$(PYTEST) -m "not slow"

test-slow: $(VENV)/has-test $(VENV)/has-examples $(VENV)/has-docs
	$(PYTEST) -m slow

test-full: test test-slow

test-modes: $(VENV)/has-test
	JAX_ENABLE_X64=1 JAX_DEBUG_KEY_REUSE=1 $(PYTEST) -m "not slow"

test-thorough: $(VENV)/has-test
	$(PYTEST) --thorough -k "killed_at_random or troubled_run or every_shipped_kernel_passes or awkward_but_right"

# The workers share the card. Timeouts keep the whole within 9 minutes.
gpu: export XLA_PYTHON_CLIENT_PREALLOCATE = false
gpu: $(VENV)/has-cuda $(VENV)/has-test $(VENV)/has-peers
	$(BIN)/python -c "import jax; jax.devices('gpu')"
	timeout 200 $(PYTEST) -p no:benchmark -m "not slow" tests/test_fused.py tests/test_fusion.py \
		tests/test_invariance.py tests/test_noise.py
	timeout 330 $(BIN)/python benchmarks/gpu.py

# Needs no card, but JAX's CUDA libraries take 4 GB: give it a VENV of its own.
gpu-compile: $(VENV)/has-cuda $(VENV)/has-peers
	JAX_PLATFORMS=cpu $(BIN)/python benchmarks/gpu_compile.py
	JAX_PLATFORMS=cpu $(BIN)/python benchmarks/fused_compile.py

lint: $(VENV)/has-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: $(VENV)/has-docs
	$(BIN)/python docs/reference.py docs/api

bench: bench-steps

# One for each script in benchmarks, such as bench-steps, bench-hard or bench-long-runs.
bench-%: $(VENV)/has-bench
	$(BIN)/python benchmarks/$(subst -,_,$*).py

bench-posteriors: $(VENV)/has-bench
	$(BIN)/python benchmarks/ess.py "$${POSTERIORDB:?give the path of a posteriordb checkout}"
	$(BIN)/python benchmarks/gradient_free.py "$$POSTERIORDB"
	$(BIN)/python benchmarks/waits.py "$$POSTERIORDB"

$(BIN)/pip:
	$(PYTHON) -m venv "$(VENV)"

.PRECIOUS: $(VENV)/has-%
$(VENV)/has-%: pyproject.toml | $(BIN)/pip
	$(BIN)/python -m pip install --quiet --editable ".[$*]"
	touch "$@"
