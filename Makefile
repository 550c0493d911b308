# Every target sets up what it needs in .venv.
PYTHON ?= python3
BIN := .venv/bin
PYTEST := $(BIN)/pytest -q -n auto --maxprocesses 4
CPP := $(wildcard csrc/*.cpp csrc/*.h csrc/keys/*)
INSTALLED := .venv/.installed
BUILT := .venv/.built

.PHONY: demo test lint format sanitize fuzz sanitized-build sanitize-gpu soak check-install bench setup clean

demo: $(BUILT)
	$(BIN)/fastfm train --epochs 20
	$(BIN)/fastfm train --model fifm --epochs 10
	$(BIN)/fastfm bench --quick

test: lint $(BUILT)
	$(PYTEST)

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/clang-format --dry-run --Werror $(CPP)

format: $(INSTALLED)
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .
	$(BIN)/clang-format -i $(CPP)

# The C++ tests under AddressSanitizer and UBSan, on a copy of the package. Needs GCC on Linux.
# Python is not built with them, so their runtime is preloaded, and it frees little at exit.
SANITIZED = LD_PRELOAD="$(foreach l,asan stdc++,$(shell $(CXX) -print-file-name=lib$(l).so))" \
	ASAN_OPTIONS=detect_leaks=0 PYTHONPATH=build/sanitize/lib
sanitized-build: $(INSTALLED)
	FASTFM_SANITIZE=1 $(BIN)/python setup.py -q build -b build/sanitize --build-lib build/sanitize/lib

sanitize: sanitized-build
	$(SANITIZED) $(PYTEST) --capture=sys tests/ops tests/optim tests/models -k "cpp and not compile"

fuzz: sanitized-build
	$(SANITIZED) $(PYTEST) --capture=sys tests/fuzz --hypothesis-profile=fuzz -k "not triton"

# torch's caching allocator would hide a read past a tensor's end.
sanitize-gpu: $(BUILT)
	for tool in memcheck racecheck; do \
		PYTORCH_NO_CUDA_MEMORY_CACHING=1 compute-sanitizer --tool $$tool --error-exitcode 1 \
		$(BIN)/pytest -q tests/ops/test_results.py tests/optim/test_rules.py -k triton-cuda || exit; \
	done

soak: $(BUILT)
	$(BIN)/pytest -q -s -m soak

check-install: $(INSTALLED)
	$(BIN)/pytest -q -m install

bench: $(BUILT)
	$(BIN)/python benchmarks/refresh.py

setup: $(BUILT)

clean:
	rm -rf build dist *.egg-info fastfm/*.so $(BUILT)

$(INSTALLED): requirements-dev.txt tests/requirements-peers.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install -q -r requirements-dev.txt
	$(BIN)/pip install -q --no-deps -r tests/requirements-peers.txt
	touch $@

$(BUILT): $(INSTALLED) $(CPP) setup.py pyproject.toml
	$(BIN)/pip install -q --no-build-isolation --no-deps -e .
	touch $@
