PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --quiet --disable-pip-version-check -c constraints.txt

# The CuPy that this machine's driver can run, if it has one.
CUDA := $(shell nvidia-smi 2>/dev/null | sed -n 's/.*CUDA[A-Za-z ]* Version: *\([0-9][0-9]*\).*/\1/p' | head -n 1)
GPU_EXTRA := $(if $(CUDA),$(if $(filter 11 12,$(CUDA)),cuda12,cuda13))
# The tests of a GPU measure and fill its memory, so they run one at a time.
SIDE_BY_SIDE := $(if $(CUDA),,-n 3 --dist loadfile)
PLAIN := 'not (heavy or granite or browser or postgres or bucket or namespaces or sanitizer or go)'
REST := tests/integration/daily tests/integration/receipts tests/integration/isolation tests/integration/outages tests/integration/chats tests/unit/workers/inference tests/integration/web tests/integration/kernels tests/unit/protocol/nvrtc tests/unit/runtime/simulation tests/integration/docs tests/integration/client/test_ranges.py tests/compat/test_released_manual.py

.PHONY: install demo docs reference test test-browser test-bucket test-deploy test-examples test-faults test-granite
.PHONY: test-namespaces test-postgres test-proofs test-sanitizer test-rest fuzz soak lint bench bench-peers bench-release bench-scale bench-text bench-engines bench-transfer

# The tests start thousands of processes, which may be told not to write bytecode themselves.
install: .venv/installed-$(or $(GPU_EXTRA),cpu)
	@$(BIN)/python -m compileall -q protocol runtime workers tests

$(BIN)/python:
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("Moorage needs Python 3.11 or newer: make PYTHON=python3.11")'
	$(PYTHON) -m venv .venv || { rm -rf .venv; exit 1; }

.venv/installed-%: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) -e '.[dev,$(if $(filter cpu,$*),scan,$*)]'
	@touch $@

demo: install
	$(BIN)/python examples/demo.py

docs: install .venv/installed-docs
	NO_MKDOCS_2_WARNING=1 $(BIN)/mkdocs build --strict

reference: install
	$(BIN)/python -m tools.manual.generate_reference

test: install
	$(BIN)/python -m pytest $(SIDE_BY_SIDE) -m $(PLAIN) $(addprefix --ignore=,$(REST))

test-rest: install
	$(BIN)/python -m pytest $(SIDE_BY_SIDE) -m $(PLAIN) $(REST)

test-sanitizer: install
	$(BIN)/python -m pytest -m sanitizer tests/gpu

test-postgres: install
	$(BIN)/python -m pytest $(SIDE_BY_SIDE) -m 'postgres and not heavy'

test-proofs: install
	$(BIN)/python -m pytest -m go tests/integration/receipts

.venv/seaweedfs/bin/weed: | $(BIN)/python
	micromamba create --yes --quiet --prefix $(CURDIR)/.venv/seaweedfs --channel conda-forge 'seaweedfs=4.18'

test-bucket: install .venv/seaweedfs/bin/weed
	$(BIN)/python -m pytest $(SIDE_BY_SIDE) -m bucket tests/integration/bucket

test-namespaces: install .venv/seaweedfs/bin/weed
	$(BIN)/python -m pytest -rP --show-capture=stdout -m namespaces tests/integration/namespaces

test-deploy: install
	deploy/check.sh

test-browser: install .venv/installed-browser
	$(BIN)/python -m pytest -m browser tests/integration/web

test-faults: install
	$(BIN)/python -m tests.simulation.faults $(if $(SEEDS),--seeds $(SEEDS)) $(if $(SEED),--seed $(SEED)) $(if $(JOBS),--jobs $(JOBS))

.venv/llama/bin/llama-server: | $(BIN)/python
	micromamba create --yes --quiet --prefix $(CURDIR)/.venv/llama --channel conda-forge 'llama.cpp=9222=cpu*'

test-examples: install .venv/installed-examples .venv/llama/bin/llama-server
	$(BIN)/python -m pytest $(subst -n 3,-n 2,$(SIDE_BY_SIDE)) -m heavy

test-granite: install .venv/installed-examples
	$(BIN)/python -m pytest -m granite

fuzz: install .venv/installed-fuzz
	$(BIN)/python -m tests.simulation.fuzz $(TARGETS) $(if $(FUZZ_SECONDS),--seconds $(FUZZ_SECONDS))

soak: install
	$(BIN)/python benchmarks/soak.py $(if $(MINUTES),--minutes $(MINUTES))

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench:
	$(MAKE) --keep-going --jobs=1 bench-peers bench-scale

bench-peers: install .venv/installed-bench
	benchmarks/isolated.sh $(BIN)/python benchmarks/control_plane.py $(if $(CHART),--chart $(CHART))

bench-release: install
	$(BIN)/python benchmarks/release.py

bench-transfer: install .venv/seaweedfs/bin/weed
	$(BIN)/python benchmarks/transfer.py $(if $(MIB),--mib $(MIB))

bench-scale: install
	$(BIN)/python benchmarks/scale.py
	$(BIN)/python -m benchmarks.fleet
	$(BIN)/python benchmarks/queues.py
	$(BIN)/python benchmarks/history.py
	$(BIN)/python benchmarks/environments.py

bench-engines: install .venv/installed-examples .venv/llama/bin/llama-server
	$(BIN)/python -m benchmarks.engines

bench-text: install .venv/installed-examples
	$(BIN)/python -m benchmarks.text $(if $(CHART),--chart $(CHART))
