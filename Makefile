PYTHON ?= python3
PYTHON_VERSION ?= 3.12
BIN := .venv/bin
PYTEST := $(BIN)/pytest --numprocesses auto --maxprocesses 4
PEERS := .venv-trl/.installed .venv-trl-ppo/.installed

.PHONY: setup demo check test test-full test-vllm bench gpu-check offline-kit memory quality recipes reference

setup: .venv/.installed

.venv/.installed: requirements.txt pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --requirement requirements.txt --editable '.[dev]'
	touch $@

$(PEERS): .venv-%/.installed: benchmarks/requirements-%.txt
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install --quiet --requirement $<
	touch $@

# An independent CPU build, for measuring and testing. Its pins leave out what only a GPU needs.
.venv-vllm/.installed: benchmarks/requirements-vllm.txt
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install --quiet --no-deps --requirement $<
	touch $@

demo: setup
	$(BIN)/onetrunk train sentiment $(ARGS)

check: setup
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

test: setup
	$(PYTEST) -m 'not full' $(ARGS)
	$(PYTEST) -m 'not full' --fake-cuda $(ARGS)

# Real models train on every core, so their tests run one at a time.
test-full: test
	$(PYTEST) -m 'full and not hub' $(ARGS)
	$(PYTEST) -m full --fake-cuda $(ARGS)
	$(BIN)/pytest -m 'full and hub' $(ARGS)

test-vllm: setup .venv-vllm/.installed
	$(BIN)/pytest tests/test_real_vllm.py --vllm .venv-vllm $(ARGS)

bench: setup $(PEERS) .venv-vllm/.installed
	$(BIN)/python -m benchmarks --trl-python .venv-trl/bin/python \
		--trl-ppo-python .venv-trl-ppo/bin/python --vllm-python .venv-vllm/bin/python $(ARGS)

gpu-check: setup
	$(BIN)/python -m benchmarks.gpu $(ARGS)

# It needs no .venv, so that a login node does not have to install torch.
offline-kit:
	$(PYTHON) -m tools.offline_kit $(PYTHON_VERSION) $(ARGS)

memory: setup
	$(BIN)/python -m benchmarks.memory $(ARGS)

quality: setup
	$(BIN)/python -m benchmarks.quality $(ARGS)

recipes: setup
	$(BIN)/python -m benchmarks.recipes $(ARGS)

reference: setup
	$(BIN)/python -m tools.reference
