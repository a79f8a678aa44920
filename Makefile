# `make demo EXTRAS=cuda` or `EXTRAS=tpu` also installs JAX for that accelerator.
PYTHON ?= python3
VENV ?= .venv
EXTRAS ?=

BIN := $(VENV)/bin
ON_CPU := JAX_PLATFORMS=cpu
# The tests' arrays are tiny, so most of their time goes to compiling. CI's runs on other JAX versions optimise.
QUICK_TO_COMPILE := XLA_FLAGS="--xla_backend_optimization_level=0 --xla_llvm_disable_expensive_passes"
# Tests that need hardware or more packages, which have commands of their own.
ELSEWHERE := gpu or tpu or models or peers or hopper_compile
comma := ,

.PHONY: demo test test-slow test-device test-models test-peers lint

demo: $(VENV)/.installed-run$(EXTRAS)
	$(BIN)/python -m tpu_moe demo

test: $(VENV)/.installed-dev$(EXTRAS)
	$(ON_CPU) $(QUICK_TO_COMPILE) $(BIN)/pytest -q -n auto -m "not (slow or $(ELSEWHERE))"

test-slow: $(VENV)/.installed-dev$(EXTRAS)
	$(ON_CPU) $(QUICK_TO_COMPILE) $(BIN)/pytest -q -n auto -m "slow and not ($(ELSEWHERE))"

# One process, since it holds the whole accelerator.
test-device: $(VENV)/.installed-dev$(EXTRAS)
	$(BIN)/pytest -q -m "gpu or tpu"

# Installs torch and downloads Granite 3.1 1B (2.7 GB).
test-models: $(VENV)/.installed-models
	$(ON_CPU) $(BIN)/pytest -q -m models

# Runs others' kernels in our simulator, and our kernels through the TPU compiler's passes. It needs Python 3.12.
test-peers: $(VENV)/.installed-dev$(EXTRAS) .peers .passes
	$(ON_CPU) $(BIN)/pytest -q -n auto -m peers

lint: $(VENV)/.installed-dev$(EXTRAS)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

$(BIN)/pip:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.installed-run$(EXTRAS): pyproject.toml | $(BIN)/pip
	$(BIN)/pip install -q -e ".$(if $(EXTRAS),[$(EXTRAS)])"
	touch $@

$(VENV)/.installed-dev$(EXTRAS): pyproject.toml | $(BIN)/pip
	$(BIN)/pip install -q -e ".[dev$(if $(EXTRAS),$(comma)$(EXTRAS))]"
	touch $@

$(VENV)/.installed-models: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install -q -e ".[dev,test-models]"
	touch $@

# Outside site-packages, since one of these wheels has a top-level package named `tests`.
.peers: | $(BIN)/pip
	$(BIN)/pip install -q --no-deps --target $@ tpu-inference==0.32.0 tokamax==0.0.18

# The last jaxlib that ships the TPU compiler's layout passes.
.passes: | $(BIN)/pip
	$(BIN)/pip install -q --no-deps --target $@ jax==0.8.1 jaxlib==0.8.1
