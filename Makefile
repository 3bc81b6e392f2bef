# Every target works on a fresh clone: it first puts what it needs into .venv.
PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin
# Each worker takes half a gigabyte and has threads of its own, so more than eight gain little.
PYTEST := $(BIN)/pytest -n auto --maxprocesses 8 --dist worksteal
QUICK := -m 'not cuda and not download and not oracle and not slow'

# The installation links each source file, so it is made again when their list changes.
FILES := $(shell find framework ad layers optim -type f ! -name '*.pyc' | sort | cksum | cut -d' ' -f1)
INSTALL := $(BIN)/pip install --quiet --no-compile --config-settings editable_mode=strict --editable

# Only what is imported gets bytecode, and the many processes of the tests share it.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-oracles test-cuda test-slow test-packages lint docs bench fuzz gpu-report
.PHONY: conda test-platforms test-platforms-short test-newest test-oldest test-old-clang test-new-clang test-arm

demo: $(VENV)/with-examples $(VENV)/files-$(FILES)
	$(BIN)/python examples/lynx_hare.py

test: $(VENV)/with-test $(VENV)/files-$(FILES)
	$(PYTEST) $(QUICK) $(TESTS)

test-oracles: $(VENV)/with-oracles $(VENV)/files-$(FILES)
	$(PYTEST) -m 'oracle and not cuda and not slow' $$(grep -rl --include='test_*.py' mark.oracle tests)

test-cuda: $(VENV)/with-simulation $(VENV)/files-$(FILES)
	$(PYTEST) -m 'cuda and not slow' tests/gpu

test-slow: $(VENV)/with-oracles $(VENV)/with-simulation $(VENV)/with-headers $(VENV)/files-$(FILES)
	$(PYTEST) -m slow

# Third-party packages at pinned versions, in an environment of their own. ARGS='-v pvlib tmm' chooses cases.
test-packages:
	$(MAKE) -j1 VENV=.venv-packages .venv-packages/packages .venv-packages/files-$(FILES)
	.venv-packages/bin/python tests/packages/run.py $(ARGS)

lint: $(VENV)/with-lint $(VENV)/files-$(FILES)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy -p flatgrad
	$(BIN)/mypy tests/signatures.py
	$(BIN)/lint-imports

# The manual and the reference, as a site. A warning is an error.
docs: $(VENV)/with-docs $(VENV)/files-$(FILES)
	rm -rf build/site docs/generated
	$(BIN)/sphinx-build --quiet --fail-on-warning --conf-dir docs . build/site
	@echo 'Open build/site/docs/index.html'

# PEERS=bench leaves out CasADi, Dr.Jit, Enzyme, nutpie and Warp, which are then reported as missing.
PEERS ?= peers
bench: $(VENV)/with-$(PEERS) $(VENV)/files-$(FILES)
	$(BIN)/python -m benchmarks $(ARGS)

# On a machine with an NVIDIA card, in an environment of its own. CUDA=12 serves an older driver.
CUDA ?= 13
gpu-report:
	$(MAKE) -j1 VENV=.venv-gpu$(CUDA) .venv-gpu$(CUDA)/with-report$(CUDA) .venv-gpu$(CUDA)/files-$(FILES)
	.venv-gpu$(CUDA)/bin/python -m benchmarks.gpu_report

# Random NumPy programs built by GCC as shipped, at -O0 and by clang; random Python programs and call sequences. Then the C
# that is generated and the runtime, under the address and undefined-behaviour sanitisers. It needs GCC.
PROGRAMS ?= 2000
fuzz: $(VENV)/with-fuzz $(VENV)/files-$(FILES)
	$(PYTEST) -m slow tests/replay
	FLATGRAD_PROGRAMS=$(PROGRAMS) $(PYTEST) -m slow tests/ad/compiler/test_builds.py
	FLATGRAD_PROGRAMS=$(PROGRAMS) $(PYTEST) -m slow tests/ad/python tests/ad/transforms $(patsubst %,tests/ad/compiler/test_%.py,maps tiles)
	FLATGRAD_PROGRAMS=$(PROGRAMS) FLATGRAD_CFLAGS='-fsanitize=address,undefined -fno-sanitize-recover=all -g' \
	LD_PRELOAD="$$(gcc -print-file-name=libasan.so) $$(gcc -print-file-name=libstdc++.so)" ASAN_OPTIONS=detect_leaks=0 \
	$(PYTEST) tests/ad/numpy/test_flow.py tests/ad/primitives tests/ad/compiler

# Other platforms, each in an environment of its own. TESTS='tests/optim -k adam' chooses other tests for any of them.
OLDEST := 3.11
NEWEST := 3.15
OLD_CLANG ?= clang-14
NEW_CLANG ?= clang-22
ARM_PYTHON := 3.14
ARM_CC ?= aarch64-linux-gnu-gcc
ARM_LIBC ?= /usr/aarch64-linux-gnu
TESTS_OF_C := tests/ad/compiler tests/ad/primitives tests/ad/numpy/test_flow.py tests/ad/transforms/test_draws.py
TESTS_ON_ARM := tests/ad/primitives/test_primitives.py tests/test_architecture.py \
	$(patsubst %,tests/ad/compiler/test_%.py,casts foreign layouts random_programs sums tapes)
TESTS_IN_CI := tests/ad/core tests/ad/numpy/functions/test_keywords.py tests/ad/transforms/test_draws.py \
	$(patsubst %,tests/ad/python/test_%.py,calls effects handlers newer_pythons rewriting sources) \
	$(patsubst %,tests/ad/compiler/test_%.py,casts foreign functions layouts maps random_programs safety)
need = @command -v $(1) >/dev/null || { echo '$@ needs $(1), $(2)' >&2; exit 1; }

test-platforms:
	$(MAKE) -j1 --keep-going test-newest test-oldest test-old-clang test-new-clang test-arm

test-platforms-short:
	$(call need,$(OLD_CLANG),or another version named in OLD_CLANG)
	CC=$(OLD_CLANG) $(MAKE) test-newest TESTS='$(TESTS_IN_CI)'

test-newest: .venv-python$(NEWEST)/bin/python
	$(MAKE) test VENV=.venv-newest PYTHON=$<

test-oldest: .venv-python$(OLDEST)/bin/python
	$(MAKE) test VENV=.venv-oldest PYTHON=$< PINS="$$(grep ^dependencies pyproject.toml | grep -o '[a-z]*>=[0-9.]*' | tr '>\n' '= ')"

test-old-clang: CLANG := $(OLD_CLANG)
test-new-clang: CLANG := $(NEW_CLANG)
test-old-clang test-new-clang:
	$(call need,$(CLANG),or another version named in OLD_CLANG or NEW_CLANG)
	CC=$(CLANG) $(MAKE) test TESTS='$(or $(TESTS),$(TESTS_OF_C))'

# Python and the generated code are emulated, and the compiler is not. Tests that start a program cannot run.
test-arm: .venv-arm/with-test $(VENV)/files-$(FILES)
	$(call need,qemu-aarch64,from the package qemu-user)
	$(call need,$(ARM_CC),from the packages gcc-aarch64-linux-gnu and libc6-dev-arm64-cross)
	CC="sh -c 'exec $(ARM_CC) \"\$$@\" -mcpu=neoverse-n1' cc" PYTHONPATH="$$(echo build/__editable__.flatgrad-*):.venv-arm/site" \
	qemu-aarch64 -cpu neoverse-n1 -L $(ARM_LIBC) .venv-arm/bin/python -m pytest $(QUICK) $(or $(TESTS),$(TESTS_ON_ARM))

.venv-python%/bin/python:
	python$* -m venv --without-pip .venv-python$* 2>/dev/null || $(MAKE) conda PREFIX=.venv-python$* WANTED=python=$*

.venv-arm/bin/python:
	$(MAKE) conda PREFIX=.venv-arm WANTED='--platform linux-aarch64 python=$(ARM_PYTHON)'

.venv-arm/with-test: pyproject.toml | .venv-arm/bin/python $(BIN)/pip
	$(BIN)/pip install --quiet --no-compile --upgrade --target .venv-arm/site --only-binary :all: --python-version $(ARM_PYTHON) \
	--platform manylinux_2_28_aarch64 --platform manylinux2014_aarch64 . hypothesis pandas pytest
	touch $@

conda:
	$(call need,micromamba,to fetch $(WANTED) from conda-forge)
	micromamba create --quiet --yes --override-channels --channel conda-forge --prefix "$(CURDIR)/$(PREFIX)" $(WANTED)

$(BIN)/pip:
	$(PYTHON) -m venv $(VENV)

.PRECIOUS: $(VENV)/with-%
$(VENV)/with-%: pyproject.toml | $(BIN)/pip
	$(INSTALL) '.[$*]' $(PINS)
	rm -f $(VENV)/files-*
	touch $@ $(VENV)/files-$(FILES)

$(VENV)/packages: tests/packages/requirements.txt pyproject.toml | $(BIN)/pip
	$(INSTALL) . --requirement $<
	rm -f $(VENV)/files-*
	touch $@ $(VENV)/files-$(FILES)

$(VENV)/files-$(FILES): | $(BIN)/pip
	test -e $@ || { $(INSTALL) . --no-deps && rm -f $(VENV)/files-* && touch $@; }
