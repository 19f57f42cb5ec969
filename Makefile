# Targets create the environment that they need, and install again only when its requirements change.
# ARGS goes to the command: make test ARGS="-k sparse", make gpu-check ARGS="--devices cpu".

PYTHON ?= python3
DEMO_ENV := .venv-demo
TEST_ENV := .venv-test
CHECK_ENV := .venv-check
TOOLS := .venv-tools
CONDA ?= micromamba
PIP := -m pip install --quiet --disable-pip-version-check

.PHONY: demo test soak soak-together soak-large fuzz lint bench gpu-check protos docs pins clean
.PHONY: docker-check compose-check kubernetes-check grpcurl-check namespaces-check crowd-check

# cuda12 or cuda13, whichever suits this machine's driver and cards, or nothing if it has none or the options need none.
OPTIONS = $(ARGS)
NEEDS_NO_GPU = $(findstring --devices cpu,$(subst =, ,$(OPTIONS)))$(filter --address%,$(OPTIONS))
CUDA_EXTRA = $(if $(NEEDS_NO_GPU),,$(shell $(PYTHON) -I server/embedshard_server/gpu_probe.py extra))

# The demo also takes its options from variables, unless ARGS has the flag.
demo: OPTIONS += $(if $(filter --devices%,$(ARGS)),,$(addprefix --devices=,$(EMBEDSHARD_DEVICES)))
demo: OPTIONS += $(addprefix --address=,$(EMBEDSHARD_ADDRESS))

# Each CUDA extra gets an environment of its own, since the two cannot be installed together.
demo:
	@env=$(DEMO_ENV)$(addprefix -,$(CUDA_EXTRA)); \
	$(MAKE) --silent $$env/installed && exec $$env/bin/embedshard demo $(ARGS)

test: $(TEST_ENV)/installed
	$(TEST_ENV)/bin/python -m pytest -q --numprocesses=2 $(ARGS)

soak: $(TEST_ENV)/installed
	$(TEST_ENV)/bin/python -m tests.faults.soak $(ARGS)

# Half an hour, or ARGS="--seconds 300 --seed 1".
soak-together: $(TEST_ENV)/installed
	$(TEST_ENV)/bin/python -m tests.soak.together $(ARGS)

# 12 GB of memory and 35 GB of disk, or ARGS="--rows 10000000".
soak-large: $(TEST_ENV)/installed
	$(TEST_ENV)/bin/python -m tests.soak.large $(ARGS)

# Ten minutes for each reader, or ARGS="--seconds 30".
fuzz: $(TEST_ENV)/installed
	$(TEST_ENV)/bin/python $(PIP) atheris
	for target in exchange log manifest; do $(TEST_ENV)/bin/python -m tests.fuzz $$target $(ARGS) || exit; done

# docs/deploy.md says what these run.
compose-check kubernetes-check grpcurl-check: %-check: $(TEST_ENV)/installed $(TOOLS)/installed
	PATH="$(abspath $(TOOLS))/bin:$$PATH" $(TEST_ENV)/bin/python -m pytest -q tests/deploy/check_$*.py $(ARGS)

# Needs a Docker engine with Compose. On this side of the published port, it needs only the client.
docker-check: $(DEMO_ENV)/installed
	$(DEMO_ENV)/bin/python -m tests.deploy.docker

# namespaces-check needs root.
namespaces-check crowd-check: %-check: $(TEST_ENV)/installed
	$(TEST_ENV)/bin/python -m tests.deploy.$* $(ARGS)

lint: $(TEST_ENV)/installed
	$(TEST_ENV)/bin/ruff check
	$(TEST_ENV)/bin/ruff format --check
	$(TEST_ENV)/bin/mypy

bench: $(TEST_ENV)/installed
	$(TEST_ENV)/bin/python -m benchmarks $(ARGS)

# GPU machines often have the packages already, and no network. So this installs only if a stage cannot run with
# $(PYTHON), and if the installation fails it runs the other stages with $(PYTHON) after all.
gpu-check:
	@python='$(PYTHON)'; env=$(or $(addprefix $(CHECK_ENV)-,$(CUDA_EXTRA)),$(TEST_ENV)); \
	$(PYTHON) -m benchmarks.gpu_check $(ARGS) --needs >/dev/null; status=$$?; \
	if [ $$status = 1 ] && $(MAKE) --silent $$env/installed; then python=$$env/bin/python; fi; \
	exec "$$python" -m benchmarks.gpu_check $(ARGS)

protos: $(TEST_ENV)/installed
	$(TEST_ENV)/bin/python protos/generate.py

docs: $(TEST_ENV)/installed
	$(TEST_ENV)/bin/python docs/generate.py

# The image's versions: the newest that pyproject.toml allows, for the Python and the C library of the Dockerfile's base.
pins: $(TEST_ENV)/installed
	$(TEST_ENV)/bin/python $(PIP) uv
	for cuda in cuda12 cuda13; do \
		$(TEST_ENV)/bin/uv pip compile pyproject.toml --extra=$$cuda --extra=jax --extra=parquet --extra=s3 --extra=torch \
			--python-version=3.11 --python-platform=x86_64-manylinux_2_36 --upgrade --quiet --no-annotate \
			--custom-compile-command='make pins' --output-file=deploy/pins/$$cuda.txt || exit; \
	done

# numba keeps compiled code in __pycache__. The environments stay.
clean:
	find benchmarks client protos server tests -name __pycache__ -prune -exec rm -rf {} +
	rm -rf .hypothesis .mypy_cache .pytest_cache .ruff_cache dist

$(DEMO_ENV)/installed: pyproject.toml
	@echo "Installing embedshard into $(DEMO_ENV)"
	$(PYTHON) -m venv $(DEMO_ENV)
	$(DEMO_ENV)/bin/python $(PIP) --editable .
	@touch $@

$(DEMO_ENV)-%/installed: pyproject.toml
	@echo "Installing embedshard with its $* extra into $(@D)"
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/python $(PIP) --editable '.[$*]'
	@touch $@

$(CHECK_ENV)-%/installed: pyproject.toml
	@echo "Installing embedshard, torch and pytest into $(@D)"
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/python $(PIP) --editable '.[$*,torch]' pytest pytest-timeout pytest-xdist scipy
	@touch $@

$(TEST_ENV)/installed: pyproject.toml protos/requirements.txt
	@echo "Installing embedshard and its test tools into $(TEST_ENV)"
	$(PYTHON) -m venv $(TEST_ENV)
	$(TEST_ENV)/bin/python $(PIP) --editable '.[test]'
	$(TEST_ENV)/bin/python $(PIP) --no-deps --requirement protos/requirements.txt
	@touch $@

$(TOOLS)/installed:
	$(CONDA) create --quiet --yes --prefix $(abspath $(TOOLS)) --channel conda-forge \
		docker-compose etcd grpcurl kubernetes-client kubernetes-server prometheus
	@touch $@
