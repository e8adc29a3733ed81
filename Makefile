PYTHON ?= python3
VENV ?= .venv
BIN = $(VENV)/bin
ENGINE = .ci/with-engine
PYTEST = $(BIN)/python -m pytest
# The engine tests mostly wait, so one worker more than there are cores pays.
WORKERS ?= $(shell echo $$(( $$(nproc) < 8 ? $$(nproc) + 1 : 8 )))
# The seeded suites run this percentage of their cases.
PERCENT ?= 100
cases = $$(( ($(1) * $(PERCENT) + 99) / 100 ))

.PHONY: test test-all test-samples test-unit demo lint setup tools machine-tools test-faults test-parity test-libraries test-frameworks test-kubernetes \
	test-hook test-host test-podman test-versions test-gpu bench bench-gpu examples release-fixtures

test: lint tools
	$(ENGINE) $(PYTEST) -q -n $(WORKERS)

test-unit: setup
	$(PYTEST) -q -n $(WORKERS) -m 'not engine'

demo: setup
	.ci/need busybox:busybox-static
	$(ENGINE) $(BIN)/python -m tests.demo

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy --strict
	$(BIN)/lint-imports

# An editable install has no bytecode, and where Python may not write any, each start would compile.
setup: $(VENV)/installed
	$(BIN)/python -m compileall -q warmcontainer

$(VENV)/installed: pyproject.toml
	$(PYTHON) -m venv $(VENV) || { .ci/need python3-venv:python3-venv && $(PYTHON) -m venv $(VENV); }
	$(BIN)/python -m pip install -q --upgrade pip
	$(BIN)/python -m pip install -q -e '.[dev]'
	touch $@

tools:
	.ci/need busybox:busybox-static gcc:gcc g++:g++ objcopy:binutils git:git luajit:luajit \
		docker-registry:docker-registry htpasswd:apache2-utils zstd:zstd

machine-tools:
	.ci/need qemu-system-x86_64:qemu-system-x86 mmdebstrap:mmdebstrap mke2fs:e2fsprogs git:git

# What CI runs of the suites that are too long for it.
SAMPLE = detached_prints_only or every_cache_is_there or test_python_api
test-samples: setup tools machine-tools
	.ci/need runc:runc
	$(BIN)/python -m tests.real.podman --sample -n $(WORKERS)
	$(BIN)/python -m tests.real.versions -n $(WORKERS) -k '$(SAMPLE) or test_config or test_plan'
	$(BIN)/python -m tests.host.machine -k 'an_ordinary_one or c591ac1_resumes_confined'

# `test-versions` runs all the tests of `test`, and measures their coverage.
# The short suites come last, so that with `make -j` all jobs end at about the same time.
SUITES = test-versions test-podman test-kubernetes test-frameworks test-host test-parity \
	test-libraries test-faults test-hook
test-all: lint
	$(ENGINE) $(MAKE) $(SUITES)
	$(BIN)/coverage report --skip-covered

test-faults: setup tools
	$(ENGINE) $(PYTEST) -q tests/real/test_stress.py tests/real/test_killed_transfers.py
	SNAPSHOT_SEEDS=4 SNAPSHOT_FAULTS=$(call cases,75) $(ENGINE) $(PYTEST) -q -n $(WORKERS) tests/snapshot/test_snapshot_faults.py

test-parity: setup tools
	PARITY_CASES=$(call cases,2000) $(ENGINE) $(PYTEST) -q -n $(WORKERS) tests/parity/test_differential.py
	COMPOSE_CASES=$(call cases,300) $(ENGINE) $(PYTEST) -q -n $(WORKERS) tests/parity/test_compose_differential.py
	SNAPSHOT_CASES=$(call cases,500) $(ENGINE) $(PYTEST) -q -n $(WORKERS) tests/snapshot/test_as_fresh.py

test-libraries: setup tools
	$(ENGINE) $(PYTEST) -q tests/real/test_libraries.py

test-frameworks: setup tools
	$(ENGINE) $(PYTEST) -q tests/real/test_frameworks.py tests/real/test_deployments.py \
		tests/real/test_week.py tests/real/test_stale_code.py tests/real/test_dev_containers.py \
		tests/real/test_shared_verify.py

test-hook: setup tools
	$(ENGINE) $(PYTEST) -q -n $(WORKERS) tests/real/test_hook.py

test-host: setup machine-tools
	$(BIN)/python -m tests.host.machine

test-kubernetes: setup tools machine-tools
	.ci/need containerd:containerd openssl:openssl
	STORE=containerd $(ENGINE) $(PYTEST) -q tests/real/test_kubernetes.py tests/real/test_pod_snapshots.py
	$(BIN)/python -m tests.host.machine tests/host/test_pods.py

test-podman: setup tools
	.ci/need runc:runc
	$(BIN)/python -m tests.real.podman -n $(WORKERS)

test-versions: setup tools
	$(BIN)/python -m tests.real.versions --coverage -n $(WORKERS)
	$(PYTEST) -q tests/real/test_both_stores.py

test-gpu: setup tools
	$(ENGINE) $(PYTEST) -q tests/gpu

bench: setup tools
	.ci/need containerd:containerd openssl:openssl
	for name in overhead compose current_stacks against_by_hand fleet scale archive secrets doctor pods; do \
		$(ENGINE) $(BIN)/python -m tests.bench.$$name || exit; done

bench-gpu: setup tools
	$(ENGINE) $(BIN)/python -m tests.bench.gpu docs/gpu-benchmark.json $(GROUPS)
	$(BIN)/python -m tests.bench.chart

release-fixtures: setup tools
	for store in containerd classic; do \
		STORE=$$store $(ENGINE) $(BIN)/python -m tests.release.scenario $(RELEASE) || exit; done

examples: setup
	$(BIN)/python -m tests.support.examples
