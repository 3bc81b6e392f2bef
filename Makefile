# Every target works on a fresh clone: it first puts what it needs into .venv.
PYTHON ?= python3
BIN := .venv/bin
PYTEST := $(BIN)/pytest -n auto --dist worksteal

# The installation links each source file, so it is made again when their list changes.
FILES := $(shell find framework ad layers optim -type f ! -name '*.pyc' | sort | cksum | cut -d' ' -f1)
INSTALL := $(BIN)/pip install --quiet --no-compile --config-settings editable_mode=strict --editable

# Only what is imported gets bytecode, and the many processes of the tests share it.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-oracles test-cuda test-slow lint bench fuzz

demo: .venv/with-examples .venv/files-$(FILES)
	$(BIN)/python examples/lynx_hare.py

test: .venv/with-test .venv/files-$(FILES)
	$(PYTEST) -m 'not cuda and not download and not oracle and not slow'

test-oracles: .venv/with-oracles .venv/files-$(FILES)
	$(PYTEST) -m 'oracle and not cuda and not slow' $$(grep -rl --include='test_*.py' mark.oracle tests)

test-cuda: .venv/with-simulation .venv/files-$(FILES)
	$(PYTEST) -m 'cuda and not slow' tests/gpu

test-slow: .venv/with-oracles .venv/with-simulation .venv/files-$(FILES)
	$(PYTEST) -m slow

lint: .venv/with-lint .venv/files-$(FILES)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy -p flatgrad
	$(BIN)/mypy tests/signatures.py
	$(BIN)/lint-imports

bench: .venv/with-bench .venv/files-$(FILES)
	$(BIN)/python -m benchmarks $(ARGS)

# Random NumPy programs built by GCC as shipped, at -O0 and by clang; random Python programs and call sequences. Then the C
# that is generated and the runtime, under the address and undefined-behaviour sanitisers. It needs GCC.
PROGRAMS ?= 2000
fuzz: .venv/with-fuzz .venv/files-$(FILES)
	$(PYTEST) -m slow tests/replay
	FLATGRAD_PROGRAMS=$(PROGRAMS) $(PYTEST) -m slow tests/ad/compiler/test_builds.py
	FLATGRAD_PROGRAMS=$(PROGRAMS) $(PYTEST) -m slow tests/ad/python tests/ad/transforms tests/ad/compiler/test_members.py
	FLATGRAD_PROGRAMS=$(PROGRAMS) FLATGRAD_CFLAGS='-fsanitize=address,undefined -fno-sanitize-recover=all -g' \
	LD_PRELOAD="$$(gcc -print-file-name=libasan.so) $$(gcc -print-file-name=libstdc++.so)" ASAN_OPTIONS=detect_leaks=0 \
	$(PYTEST) tests/ad/numpy/test_flow.py tests/ad/primitives tests/ad/compiler

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.PRECIOUS: .venv/with-%
.venv/with-%: pyproject.toml | $(BIN)/pip
	$(INSTALL) '.[$*]'
	rm -f .venv/files-*
	touch $@ .venv/files-$(FILES)

.venv/files-$(FILES): | $(BIN)/pip
	test -e $@ || { $(INSTALL) . --no-deps && rm -f .venv/files-* && touch $@; }
