PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/installed
# The tests of a file share a workspace, and several files at a time leave no core for a second thread.
PYTEST := OMP_NUM_THREADS=1 $(BIN)/pytest --dist loadfile --no-loadscope-reorder
export PATH := $(CURDIR)/$(BIN):$(PATH):/opt/nudgeflow-ci/bin
unexport PYTHONDONTWRITEBYTECODE  # the tests start hundreds of interpreters

.PHONY: demo test test-services test-slow test-full test-numerics lint docs install

demo: $(INSTALLED)
	$(BIN)/nudgeflow run

test: $(INSTALLED)
	$(PYTEST) --numprocesses 2

# These spend part of their time waiting for servers.
test-services: $(INSTALLED)
	$(PYTEST) --numprocesses 3 -m service tests/servers tests/containers tests/vllm

test-slow: $(INSTALLED)
	$(PYTEST) --numprocesses 3 -m slow

test-full: $(INSTALLED)
	$(PYTEST) --numprocesses 3 -m ''

# Another seed, or another CPU's rounding, shows up a test that passes by luck. oneDNN and MKL choose their own kernels.
NUMERICAL := tests/training tests/objectives tests/explore tests/episodes/test_actions.py
AVX2 := ATEN_CPU_CAPABILITY=avx2 ONEDNN_MAX_CPU_ISA=AVX2 MKL_ENABLE_INSTRUCTIONS=AVX2
SEEDS ?= 1 2
test-numerics: $(INSTALLED)
	for seed in $(SEEDS); do NUDGEFLOW_TEST_SEED=$$seed $(PYTEST) --numprocesses 2 $(NUMERICAL) || exit; done
	$(AVX2) $(PYTEST) --numprocesses 2 $(NUMERICAL)

# mypy and import-linter cannot follow flows/ and tasks/ into the package, so they read a merged copy.
lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	rm -rf build/merged && mkdir -p build/merged
	cp -Rp src/nudgeflow build/merged/ && cp -Rp flows tasks build/merged/nudgeflow/
	$(BIN)/mypy build/merged/nudgeflow
	PYTHONPATH=build/merged $(BIN)/lint-imports --no-cache --no-logo

docs: $(INSTALLED)
	$(BIN)/python -m nudgeflow.config.reference > docs/settings.md

install: $(INSTALLED)

$(INSTALLED): pyproject.toml constraints.txt
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable '.[dev,pool,actions,minari,lerobot]'
	touch $@
