PYTHON ?= python3
# For two cores, since many tests wait for a server or an agent.
WORKERS ?= 3
BIN := .venv/bin
SERVERS := $(or $(XDG_CACHE_HOME),$(HOME)/.cache)/harness-broker/servers
BASE_IMAGE := $(dir $(SERVERS))debian.tar
KUBERNETES := $(dir $(SERVERS))kubernetes
FOCUS := $(dir $(SERVERS))focus-validator
ON_BOTH_DATABASES := $(patsubst %,tests/%.py,store/test_store ledger/test_books meter/test_meter api/test_rest \
  tasks/test_admission services/test_approvals identity/test_rate_limits)

.PHONY: demo test lint bench agents lock servers focus-validator base-image kubernetes test-image

demo: .venv/runtime
	@$(BIN)/broker install claude-code >/dev/null || true
	$(BIN)/broker demo $(if $(PROVIDER),--provider $(PROVIDER))

test: lint agents base-image kubernetes servers focus-validator tests/api/node/node_modules tests/console/axe/node_modules tests/support/oidc/node_modules tests/support/node/node_modules tests/support/github/node_modules
	$(BIN)/pytest -n $(WORKERS) $(ARGS)
	BROKER_TEST_BACKEND=postgresql $(BIN)/pytest -n $(WORKERS) $(ON_BOTH_DATABASES)

# It builds the whole image, which takes minutes.
test-image: .venv/development agents base-image kubernetes servers
	$(BIN)/pytest tests/deploy/built_image.py $(ARGS)

lint: .venv/development
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo

bench: .venv/development agents base-image servers
	$(BIN)/python -m benchmarks $(ARGS)

# Tests that need a missing program skip and say how to get it. With CI=true they fail.
agents: .venv/development
	$(BIN)/broker install || true
	$(BIN)/broker install container || true

base-image: $(BASE_IMAGE)

# What containers are tested with, so that no image registry is needed.
$(BASE_IMAGE):
	@mkdir -p $(@D) && root=$$(mktemp -d) && chmod 755 $$root \
	  && debootstrap --variant=minbase --include=ca-certificates,git bookworm $$root >/dev/null \
	  && tar -cf $@.new -C $$root --exclude='./var/cache/apt/*' --exclude='./var/lib/apt/lists/*' . && mv $@.new $@; \
	  rm -rf --one-file-system $$root

servers: $(SERVERS)/bin/gitea

$(SERVERS)/bin/gitea:
	micromamba create -q -y -p $(SERVERS) -c conda-forge temporalio-cli seaweedfs gitea || true

kubernetes: $(KUBERNETES)/bin/helm

$(KUBERNETES)/bin/helm:
	micromamba create -q -y -p $(KUBERNETES) -c conda-forge kubernetes-server=1.34 etcd kubernetes-helm docker-compose || true

focus-validator: $(FOCUS)/bin/focus-validator

# It needs a newer Python than the broker does, and an older pyarrow than it asks for.
$(FOCUS)/bin/focus-validator: | .venv/development
	micromamba create -q -y -p $(FOCUS) -c conda-forge python=3.12 \
	  && $(BIN)/uv pip install -q --python $(FOCUS)/bin/python focus-validator==2.2.1 'pyarrow<22' || true

%/node_modules: %/package-lock.json
	cd $* && npm ci --silent --ignore-scripts || true

lock: .venv/development
	$(BIN)/uv pip compile -q --universal --python-version 3.11 --all-extras --no-header --no-annotate pyproject.toml -o requirements.lock

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/runtime: pyproject.toml requirements.lock | $(BIN)/pip
	$(BIN)/pip install -q -c requirements.lock -e .
	@touch $@

.venv/development: pyproject.toml requirements.lock | $(BIN)/pip
	$(BIN)/pip install -q -c requirements.lock -e '.[dev]'
	@touch $@ .venv/runtime
