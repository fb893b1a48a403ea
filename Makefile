PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
INSTALL := $(BIN)/python -m pip install --quiet --disable-pip-version-check
CYTHON_FILES := $(shell find ms_dispatch -name '*.pyx' -o -name '*.px[di]')
NATIVE_SOURCES := $(shell find csrc -type f) $(CYTHON_FILES) setup.py
C_FILES := $(shell find csrc examples tests -name '*.[ch]' -o -name '*.cpp')

export ORT_DISABLE_TELEMETRY := 1
export HF_HUB_DISABLE_TELEMETRY := 1
export PATH := $(abspath $(BIN)):$(PATH)

.PHONY: build demo test test-aarch64 test-avx512 test-pythons test-systems test-all sanitize lint wheel bench performance clean

build: $(VENV)/.built

demo: build $(VENV)/.demo
	$(BIN)/python -m pip install --quiet --no-deps silero-vad==6.3
	$(BIN)/python examples/demo.py

test: build $(VENV)/.test
	$(BIN)/pytest -q -n auto -m "not slow"

test-aarch64: build $(VENV)/.test
	MSD_TEST_AARCH64=1 $(BIN)/pytest -q -n auto -m "not slow" tests/operators

test-avx512: build $(VENV)/.test
	MSD_TEST_AVX512=1 $(BIN)/pytest -q -n auto -m "not slow" tests/operators

sanitize: build $(VENV)/.test
	$(BIN)/python tools/sanitize.py thread
	$(BIN)/python tools/sanitize.py address
	$(BIN)/python tools/sanitize.py free-threaded

test-pythons: build
	$(BIN)/python tools/pythons.py

test-systems: build
	$(BIN)/python tools/other_systems.py windows
	$(BIN)/python tools/other_systems.py macos

test-all:
	tools/install_packages.sh ccache wine wine64
	$(MAKE) build $(VENV)/.test
	$(BIN)/python tools/all_tests.py $(STEPS)

lint: build $(VENV)/.lint $(VENV)/.test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/cython-lint $(CYTHON_FILES)
	$(BIN)/clang-format --dry-run --Werror $(C_FILES)

wheel: $(VENV)/.tools
	$(INSTALL) build auditwheel patchelf
	rm -rf build/wheel
	$(BIN)/python -m build --outdir build/wheel
	$(BIN)/auditwheel repair --strip --wheel-dir dist build/wheel/*.whl
	cp build/wheel/*.tar.gz dist

bench: build $(VENV)/.bench $(VENV)/.test
	$(INSTALL) --no-deps openvino
	$(BIN)/pytest -q bench --benchmark-quiet --benchmark-json build/bench.json
	$(BIN)/python tools/pythons.py 3.14t -- -n 0 bench/test_dispatch.py::test_adds_on_two_threads \
		--benchmark-quiet --benchmark-json build/bench-no-gil.json

performance: bench
	$(BIN)/python tools/performance.py build/bench.json build/bench-no-gil.json

clean:
	rm -rf build dist $(VENV) *.egg-info ms_dispatch/*/*.so

$(VENV)/.tools:
	$(PYTHON) -m venv $(VENV)
	$(INSTALL) "setuptools>=77" "cython>=3.3" "pybind11>=2.13" "numpy>=2.0"
	touch $@

$(VENV)/.built: $(VENV)/.tools $(NATIVE_SOURCES) pyproject.toml
	@echo "Building ms_dispatch. The first build takes a few minutes."
	$(INSTALL) --no-build-isolation --editable .
	touch $@

$(addprefix $(VENV)/.,test lint bench demo): $(VENV)/.%: pyproject.toml | $(VENV)/.built
	$(INSTALL) --no-build-isolation --editable ".[$*]"
	touch $@
