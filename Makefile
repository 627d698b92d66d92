# TORCH picks another torch than the newest, as in: make test TORCH=torch==2.6.0 VENV=.venv-2.6
TORCH ?= torch
PYTHON ?= python3
VENV ?= .venv
JOBS ?= $(shell env -u OMP_NUM_THREADS nproc)
# The wheel and the unit tests share this folder, so that the C++ is compiled once.
BUILD ?= build-wheel
FUZZ_SECONDS ?= 1200
# What `make matrix` runs, and where. See scripts/matrix.
TESTS ?= -m core
CELLS ?= $(shell grep -v '^\#' scripts/matrix.txt)

INSTALL = $(VENV)/bin/uv pip install --quiet --python $(VENV)/bin/python
PYTEST = $(VENV)/bin/python -m pytest -q -n $(JOBS) --dist loadgroup --durations 10
PLATFORM = manylinux_$(shell getconf GNU_LIBC_VERSION | tr -dc 0-9. | tr . _)_$(shell uname -m)
MAKEFLAGS += --no-print-directory
export CMAKE_BUILD_PARALLEL_LEVEL = $(JOBS)
# Containers often set this, and each `import torch` then takes twice as long.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: setup tools python-packages test-packages wheel sdist demo test unit-test analyzer-test e2e-test recordings reports slow-test oldest-test matrix \
  gpu-check sanitize fuzz bench sweep lint format

# Side by side, so that the downloads pass while the C++ compiles.
setup: tools
	@$(MAKE) --jobs --assume-old=tools python-packages wheel $(if $(filter test slow-test,$(MAKECMDGOALS)),test-packages)
	$(INSTALL) --reinstall-package gradblame dist/gradblame-*.whl

python-packages: tools
	$(INSTALL) '$(TORCH)' -r scripts/requirements.txt

test-packages: tools
	@scripts/system-packages test

tools:
	@scripts/system-packages build
	@test -x $(VENV)/bin/uv || { $(PYTHON) -m venv $(VENV) && $(VENV)/bin/pip install --quiet uv; }
	@$(INSTALL) scikit-build-core

wheel: tools
	@echo "Building gradblame in $(BUILD) (some minutes the first time)"
	@rm -f dist/gradblame-*.whl
	@$(VENV)/bin/uv build --wheel --no-build-isolation --python $(VENV)/bin/python \
	  -C build-dir=$(BUILD) -C wheel.tags=py3-none-$(PLATFORM) -C logging.level=ERROR

sdist: tools
	$(VENV)/bin/uv build --sdist --no-build-isolation --python $(VENV)/bin/python

# The sample is broken on purpose: the demo has worked if `check` then finds an error, which is its exit code 1.
demo: setup
	$(VENV)/bin/gradblame run -- $(VENV)/bin/torchrun --standalone --nproc-per-node 2 samples/gan_detach.py || true
	@$(VENV)/bin/gradblame check >/dev/null 2>&1; test $$? = 1

test: setup
	@$(MAKE) --jobs=1 unit-test analyzer-test e2e-test

unit-test:
	cmake -S . -B $(BUILD) -G Ninja -DGRADBLAME_TESTS=ON
	cmake --build $(BUILD) --target unit_tests
	ctest --test-dir $(BUILD) --output-on-failure

analyzer-test:
	$(PYTEST) -m recorded

# Of the programs that analyzer-test has as stored runs, this also runs a sample on torch.
e2e-test:
	$(VENV)/bin/gradblame build
	$(PYTEST) --live=16
	$(PYTEST) -m recorded --live=41 --device-thread

slow-test: setup
	$(PYTEST) -m 'slow or recorded' --live=1
	$(PYTEST) -m recorded --live=1 --device-thread

recordings: setup
	$(PYTEST) -m recorded --store=runs
	$(MAKE) matrix CELLS=pypi:2.16.0:3.12 TESTS='-m recorded -k observed --store=runs'

reports: setup
	$(PYTEST) -m recorded --store=text

# On Python 3.12 where that can be had, as it is the first whose branches are observed.
oldest-test:
	$(MAKE) matrix CELLS=pypi:2.6.0$(if $(shell command -v micromamba),:3.12)

matrix: setup
	scripts/matrix $(VENV) '$(CELLS)' $(TESTS)

gpu-check:
	@scripts/gpu-check $(VENV)

sanitize:
	@scripts/system-packages test
	scripts/sanitize $(VENV)

fuzz:
	@scripts/system-packages build test fuzz
	scripts/fuzz $(FUZZ_SECONDS)

bench: setup
	$(INSTALL) torchlens
	PATH="$(abspath $(VENV))/bin:$$PATH" bench/run

sweep: setup
	$(INSTALL) -r bench/sweep/requirements.txt
	$(VENV)/bin/python bench/sweep/sweep.py
	$(VENV)/bin/python bench/sweep/inject.py
	$(VENV)/bin/python bench/sweep/inject_loops.py
	$(VENV)/bin/python bench/sweep/trainers.py
	$(VENV)/bin/python bench/sweep/compiled.py
	$(VENV)/bin/python bench/sweep/nan_peers.py

lint:
	@scripts/system-packages test lint
	scripts/lint $(VENV)

format:
	git ls-files '*.cpp' '*.h' | xargs clang-format -i
	$(VENV)/bin/ruff format --quiet .
