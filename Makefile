PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin
RESULTS := build/results
BENCHMARKS ?= benchmarks
# Most installed modules are never imported, so Python compiles the others on first use.
INSTALL := ATOM_FAST_SKIP_EXTENSION=1 $(BIN)/pip install --quiet --no-compile --constraint constraints.txt
unexport PYTHONDONTWRITEBYTECODE

NATIVE := $(shell find csrc tests -name '*.cpp' -o -name '*.h' -o -name '*.inl')
CHECKS := $(basename $(notdir $(wildcard tests/native/check_*.cpp)))
CHECK_FLAGS := -std=c++17 -O2 -ffp-contract=off -pthread -Wall -Wno-psabi -Icsrc
SANITIZERS := -fsanitize=address,undefined -fno-sanitize-recover=all -fno-omit-frame-pointer
LLAMA ?= build/llama
LLAMA_LIBRARY := $(abspath $(LLAMA))/lib/libllama.$(if $(filter Darwin,$(shell uname)),dylib,so)
ENGINES ?= build/engines
ARM_CXX ?= aarch64-linux-gnu-g++
ARM_RUN ?= qemu-aarch64

.PHONY: test quick test-without-torch pytest demo lint build extension
.PHONY: bench report gpu-check gpu-sanitize gpu-rehearsal sanitize neon-check
.PHONY: llama-check oldest-triton newest-triton oldest-transformers
.PHONY: engine-check vllm-check sglang-check

PYTEST_OPTIONS := -n 2 --dist worksteal

test: build
	$(MAKE) --no-print-directory -j 2 lint pytest

pytest: build
	$(BIN)/python -m pytest $(PYTEST_OPTIONS)

quick: build
	$(BIN)/python -m pytest $(PYTEST_OPTIONS) -q --quick

# Installs the package for $(PYTHON), with all that it requires but torch. The tests run from a copy,
# so that they import what was installed.
BARE = build/without-torch/$(shell $(PYTHON) -c 'import sys; print(sys.implementation.cache_tag)')
test-without-torch:
	$(PYTHON) -m venv --clear $(BARE)
	$(BARE)/bin/pip install --quiet --no-deps .
	$(BARE)/bin/python -I -c 'import importlib.metadata as m; print(*m.requires("atom_fast"), sep="\n")' \
		| grep -v -e ^torch -e 'extra ==' > $(BARE)/required
	$(BARE)/bin/pip install --quiet --no-compile --no-warn-conflicts --requirement $(BARE)/required \
		distributed hypothesis psutil pyarrow pytest pytest-xdist
	mkdir $(BARE)/tree
	cp -r docs tests pyproject.toml $(BARE)/tree
	cd $(BARE)/tree && $(abspath $(BARE))/bin/python -m pytest $(PYTEST_OPTIONS) -q \
		tests/atoms tests/corpus tests/grammar

demo: build
	$(BIN)/atom-fast demo

lint: $(VENV)/ready
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/clang-format --dry-run --Werror $(NATIVE)
	$(BIN)/mypy

# pip uses one core, so the extension is compiled meanwhile.
build: $(VENV)/build-ready
	@$(MAKE) --no-print-directory --silent -j 2 $(VENV)/ready extension

extension: $(VENV)/build-ready
	[ -z "$$(find csrc setup.py -newer atom_fast/_native.*.so 2>&1)" ] || \
		$(BIN)/python setup.py --quiet build_ext --inplace --force

$(VENV)/build-ready:
	$(PYTHON) -m venv $(VENV)
	$(INSTALL) --upgrade pybind11 setuptools
	touch $@

$(VENV)/ready: $(VENV)/build-ready pyproject.toml constraints.txt
	echo "Installing the development environment in $(VENV)"
	$(INSTALL) --editable '.[dev]'
	touch $@

$(VENV)/bench-ready: $(VENV)/ready
	$(INSTALL) --editable '.[bench]'
	touch $@

# The cases of llama.cpp run once `make llama-check` has fetched it.
bench: export ATOM_FAST_LLAMA_LIBRARY ?= $(wildcard $(LLAMA_LIBRARY))
bench: build $(VENV)/bench-ready
	mkdir -p $(RESULTS)
	$(BIN)/python -m pytest $(BENCHMARKS) -q --ignore benchmarks/gpu --benchmark-quiet \
		--benchmark-json $(RESULTS)/cpu.json
	$(BIN)/python -m benchmarks.report $(RESULTS)/cpu.json

# Rewrites the tables that the last runs measured, and keeps the others.
report: build $(VENV)/bench-ready
	$(BIN)/python -m benchmarks.report --write $(wildcard $(RESULTS)/cpu.json $(RESULTS)/gpu.jsonl)

# The next two use $(PYTHON) as it is and install nothing, so they need no network.
gpu-check:
	$(PYTHON) -m benchmarks.gpu --results $(RESULTS) $(GPU_OPTIONS)

GPU_TOOLS ?= racecheck memcheck synccheck initcheck
gpu-sanitize:
	$(PYTHON) -m benchmarks.gpu --results $(RESULTS) $(GPU_TOOLS) $(GPU_OPTIONS)

gpu-rehearsal: build
	$(BIN)/python -m benchmarks.gpu --results $(RESULTS) --rehearse $(GPU_OPTIONS)

# The stand-alone checks, then the Python tests on a copy of the package with a sanitized extension.
# Python itself leaks at exit, so only the stand-alone checks look for leaks.
sanitize: build $(CHECKS:%=build/sanitize/%)
	for check in $(CHECKS); do build/sanitize/$$check || exit; done
	rm -rf build/sanitize/tree
	CPPFLAGS='$(SANITIZERS) -g' LDFLAGS='$(SANITIZERS)' $(BIN)/python setup.py --quiet \
		build --build-lib build/sanitize/tree --build-temp build/sanitize/objects
	cp -r benchmarks docs examples tests pyproject.toml build/sanitize/tree
	cd build/sanitize/tree && ASAN_OPTIONS=detect_leaks=0:allocator_may_return_null=1 \
		LD_PRELOAD="$$($(CXX) -print-file-name=libasan.so) $$($(CXX) -print-file-name=libstdc++.so)" \
		$(abspath $(BIN))/python -m pytest -q -n 2 --capture=sys -k 'not triton' tests/test_examples.py \
		tests/atoms tests/grammar tests/invariance tests/sampling tests/scoring/test_nats.py \
		tests/scoring/test_phrases.py tests/scoring/test_token_logprobs.py

neon-check: $(CHECKS:%=build/neon/%)
	for check in $^; do $(ARM_RUN) $$check || exit; done

CHECK_SOURCES = tests/native/check_$*.cpp csrc/$*/*.cpp csrc/simd/*.cpp
build/%/check_head: CHECK_SOURCES += csrc/sampling/*.cpp -ldl

build/sanitize/check_%: $(NATIVE)
	mkdir -p $(@D)
	$(CXX) $(CHECK_FLAGS) $(SANITIZERS) -g $(CHECK_SOURCES) -o $@

build/neon/check_%: $(NATIVE)
	mkdir -p $(@D)
	$(ARM_CXX) $(CHECK_FLAGS) -static $(CHECK_SOURCES) -o $@

# benchmarks/peers.py has the layouts of this build's llama.h.
$(LLAMA)/ready:
	micromamba create --yes --quiet --prefix $(abspath $(LLAMA)) --override-channels \
		--channel conda-forge 'llama.cpp=9222=cpu*'
	touch $@

llama-check: build $(VENV)/bench-ready $(LLAMA)/ready
	ATOM_FAST_LLAMA_LIBRARY=$(LLAMA_LIBRARY) $(BIN)/python -m pytest \
		tests/sampling/test_dialects_outside.py -k llama_cpp

engine-check: vllm-check sglang-check

vllm-check sglang-check: %-check: extension $(ENGINES)/%/ready
	tests/engines/offline.sh $(ENGINES)/$*/bin/python -m pytest tests/engines/test_$*.py

# vLLM takes minutes to compile, so the scripts' text decides whether to start again, not their dates.
$(ENGINES)/vllm/installed: tests/engines/build_vllm_kernels.sh
$(ENGINES)/vllm/installed $(ENGINES)/sglang/installed: $(ENGINES)/%/installed: tests/engines/install.sh
	cat $^ | cmp -s - $@ || PYTHON=$(PYTHON) $< $* $(@D)
	cat $^ > $@

$(ENGINES)/%/ready: $(ENGINES)/%/installed pyproject.toml
	ATOM_FAST_SKIP_EXTENSION=1 $(@D)/bin/pip install --quiet --no-compile --no-warn-conflicts \
		--constraint constraints.txt --editable '.[llguidance]'
	touch $@

# Triton 3.6's interpreter fails on loops with run-time bounds under NumPy 2.4.
oldest-triton: build
	$(BIN)/pip install --quiet --upgrade --no-deps --target build/oldest triton==3.6.0 'numpy<2.4'
	PYTHONPATH=$(abspath build/oldest) $(BIN)/python -m pytest -n 2 tests/kernels

# That release needs an older hub, which lacks the pytest plugin that the installed one announces.
# The tests left out need Mamba or Gemma 4, and so a later release.
oldest-transformers: build
	$(BIN)/pip install --quiet --upgrade --target build/oldest-transformers \
		'transformers[kernels]==5.3.0'
	PYTHONPATH=$(abspath build/oldest-transformers) $(BIN)/python -m pytest -n 2 \
		-p no:huggingface_hub tests/decoding tests/interventions tests/invariance tests/scoring \
		-k 'not mamba and not recurrent_cache and not second_table_of_tokens'

newest-triton: build
	rm -rf build/newest
	$(BIN)/pip install --quiet --no-deps --target build/newest triton
	PYTHONPATH=$(abspath build/newest) $(BIN)/python -m pytest -n 2 tests/kernels
