# TORCH picks another torch than the newest, as in: make test TORCH=torch==2.6.0
TORCH ?= torch
PYTHON ?= python3
VENV ?= .venv
JOBS ?= $(shell nproc)
INSTALL = $(VENV)/bin/uv pip install --quiet --python $(VENV)/bin/python

.PHONY: setup demo test unit-test e2e-test lint format

setup:
	@scripts/system-packages build
	@test -x $(VENV)/bin/uv || { $(PYTHON) -m venv $(VENV) && $(VENV)/bin/pip install --quiet uv; }
	$(INSTALL) '$(TORCH)' -r scripts/requirements.txt
	$(INSTALL) --no-build-isolation --reinstall-package gradblame .

# The sample is broken on purpose, so its failure is the expected end.
demo: setup
	! $(VENV)/bin/gradblame run -- $(VENV)/bin/torchrun --standalone --nproc-per-node 2 samples/gan_detach.py

test: setup
	@scripts/system-packages test
	$(MAKE) unit-test e2e-test

unit-test:
	cmake -S . -B build -G Ninja -DGRADBLAME_TESTS=ON
	cmake --build build --target unit_tests
	ctest --test-dir build --output-on-failure

e2e-test:
	$(VENV)/bin/python -m pytest -q -n $(JOBS) --durations 10

lint:
	@scripts/system-packages test lint
	scripts/lint $(VENV)

format:
	git ls-files '*.cpp' '*.h' | xargs clang-format -i
	$(VENV)/bin/ruff format --quiet .
