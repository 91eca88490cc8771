# `make demo` and `make test` set up everything that they need, in .venv and build. See docs/install.md.

PYTHON ?= python3
PYTEST_ARGS ?= -n auto --maxprocesses 12

# JAX's CUDA plugin, if there is a driver. Drivers from 580 on run CUDA 13.
DRIVER := $(shell nvidia-smi --query-gpu=driver_version --format=csv,noheader 2>/dev/null | sed -n '1s/^\([0-9]*\)\..*/\1/p')
PLUGIN ?= $(if $(DRIVER),$(shell [ $(DRIVER) -ge 580 ] && echo cuda13 || echo cuda12))

ifeq ($(filter Linux-x86_64 Linux-aarch64,$(shell uname -s)-$(shell uname -m)),)
JAX_CUTLASS_PORTABLE := 1
endif

BIN := .venv/bin
TOOLCHAIN := $(CURDIR)/build/toolchain
CPP_SOURCES = $(shell find cpp -type f) $(wildcard tests/simulator/*.cc tests/simulator/*.h)
comma := ,

.PHONY: demo test trust benchmark lint format build clean

demo: build .venv/.has-base
	$(BIN)/python -m jax_cutlass

test: build .venv/.has-test
	$(BIN)/python -m pytest $(PYTEST_ARGS)

# Needs a GPU and compute-sanitizer. See docs/testing.md.
trust: build .venv/.has-test
	PYTHON=$(BIN)/python tests/trust.sh

benchmark: build .venv/.has-peers build/peers/.ready
	$(BIN)/python -m benchmarks --sustained '^forward|^step'

# These stay out of .venv: vLLM pins another PyTorch, and each SonicMoE its own QuACK. FlashInfer's layer uses vLLM's sort.
build/peers/.ready: Makefile | .venv/pyvenv.cfg
	$(BIN)/pip install --no-deps --upgrade --target build/peers/vllm vllm==0.35.0 flashinfer-python==0.7.8
	$(BIN)/pip install --no-deps --upgrade --target build/peers/sonic-0.1.1 sonic-moe==0.1.1 quack-kernels==0.2.5
	$(BIN)/pip install --no-deps --upgrade --target build/peers/sonic-0.1.2 sonic-moe==0.1.2.post1 quack-kernels==0.3.11
	touch $@

lint: .venv/.has-test .venv/.has-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/clang-format --dry-run --Werror $(CPP_SOURCES)
	$(BIN)/mypy

format: .venv/.has-lint
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .
	$(BIN)/clang-format -i $(CPP_SOURCES)

clean:
	rm -rf .venv build dist jax_cutlass/_native.*.so

# The extension goes into the source tree, where the editable install finds it.
ifeq ($(JAX_CUTLASS_PORTABLE),1)
build:
else
build: build/cmake/build.ninja
	"$(TOOLCHAIN)/bin/cmake" --build build/cmake
	"$(TOOLCHAIN)/bin/cmake" --install build/cmake --prefix . --strip
endif

build/cmake/build.ninja: build/toolchain/.ready
	PATH="$(TOOLCHAIN)/bin:$$PATH" cmake -B build/cmake -G Ninja -DPython_EXECUTABLE="$(TOOLCHAIN)/bin/python" \
	  -DJAX_CUTLASS_SIMULATOR=ON $(CMAKE_ARGS)

# Apart from .venv, because the build needs the oldest jaxlib's headers whichever JAX is used to run it.
build/toolchain/.ready: pyproject.toml | .venv/pyvenv.cfg
	$(BIN)/python -m venv build/toolchain
	$(BIN)/python -c 'import tomllib; print(*tomllib.load(open("pyproject.toml", "rb"))["tool"]["scikit-build"]["build"]["requires"], sep="\n")' > build/toolchain/requirements.txt
	build/toolchain/bin/pip install --no-compile -r build/toolchain/requirements.txt 'cmake>=3.26' ninja
	touch $@

# Installs the Python package with an extra. The extension is left to `make build`, which is incremental.
.venv/.has-%: pyproject.toml | .venv/pyvenv.cfg
	JAX_CUTLASS_PORTABLE=1 $(BIN)/pip install --editable '.$(call extras,$(strip $(filter-out base,$*) $(PLUGIN)))'
	touch $@

extras = $(if $(1),[$(subst $() ,$(comma),$(1))])

.venv/pyvenv.cfg:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11))' || \
	  { echo 'Python 3.11 or later is needed. Name one: make PYTHON=python3.12 ...'; exit 1; }
	$(PYTHON) -m venv .venv || { rm -rf .venv; exit 1; }
