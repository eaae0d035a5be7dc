PYTHON_VERSION := $(shell cat .python-version)
PYTHON ?= $(or $(shell command -v python$(PYTHON_VERSION)),$(shell uv python find --system $(PYTHON_VERSION) 2>/dev/null))
CHECK_VERSION := -c 'import sys; sys.exit(not sys.version.startswith("$(PYTHON_VERSION)."))' 2>/dev/null
BIN := .venv/bin
# uv comes from pip, so it needs no step of its own. Unlike pip, it compiles bytecode only when asked.
INSTALL := $(BIN)/uv pip install --quiet --compile-bytecode --constraint constraints.txt
# With the default kind of editable install, a script beside this folder would import the folder itself as `noisyrl`.
EDITABLE := --config-settings editable_mode=compat --editable

.PHONY: install browser train test test-slow scores results peers bench bench-solve bench-extras bench-wide bench-envs bench-scaling

install: .venv/installed

# An existing .venv is emptied only if it has another Python.
.venv/created: .python-version
	@$(or $(PYTHON),false) $(CHECK_VERSION) || { \
		echo "noisyrl needs Python $(PYTHON_VERSION), and $(if $(PYTHON),$(PYTHON) is not that,none was found). Install it with" \
			"'uv python install $(PYTHON_VERSION)' or from https://www.python.org/downloads/," \
			"or pass its path: make PYTHON=/path/to/python$(PYTHON_VERSION)" >&2; exit 1; }
	$(PYTHON) -m venv $$($(BIN)/python $(CHECK_VERSION) || echo --clear) .venv
	$(BIN)/python -m pip install --quiet uv
	touch $@

.venv/installed: .venv/created setup.cfg constraints.txt
	$(INSTALL) --python .venv $(EDITABLE) .
	touch $@

.venv/installed-dev: .venv/installed
	$(INSTALL) --python .venv $(EDITABLE) '.[dev,atari,box2d,envpool,minatar,minigrid,mlflow,mujoco,onnx,tensorboard,tune,video,wandb]'
	touch $@

train: install
	$(BIN)/noisyrl train cartpole/noisy_dqn

# The report is tested in Chromium. Only root can install it, so for others its tests say what is missing.
browser:
	@if ! command -v chromium >/dev/null && command -v apt-get >/dev/null && [ "$$(id -u)" = 0 ]; then \
		apt-get update -qq && \
		DEBIAN_FRONTEND=noninteractive apt-get install -qq --no-install-recommends chromium >/dev/null; \
	fi

# Tests start many processes, and under PYTHONDONTWRITEBYTECODE each would compile the source again.
test: .venv/installed-dev browser
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/python -m compileall -q algos envs framework scripts src
	$(BIN)/python -m pytest --numprocesses 2 --dist loadfile --no-loadscope-reorder

test-slow: .venv/installed-dev
	$(BIN)/python -m pytest -m slow

scores: .venv/installed-dev
	$(BIN)/python benchmarks/scores.py

results: install
	$(BIN)/python benchmarks/results.py

.venv-%/installed: .venv/created constraints.txt benchmarks/peers-%.txt
	$(BIN)/uv venv --quiet --clear --python $(BIN)/python $(@D)
	$(INSTALL) --python $(@D) --requirements benchmarks/peers-$*.txt
	touch $@

peers: .venv-sbx/installed .venv-rejax/installed .venv-rltools/installed

# For some rows, options or overrides: make bench ARGS='wide pong --cold'
bench: .venv/installed-dev peers
	$(BIN)/python benchmarks/speed.py $(ARGS)

bench-solve: .venv/installed-dev peers
	$(BIN)/python benchmarks/solve.py
	$(BIN)/python benchmarks/solve.py command

bench-extras: install .venv-sbx/installed
	$(BIN)/python benchmarks/extras.py variants
	$(BIN)/python benchmarks/extras.py act

bench-wide: install
	$(BIN)/python benchmarks/wide.py algorithms
	$(BIN)/python benchmarks/wide.py commands

bench-envs: install
	$(BIN)/python benchmarks/wide.py environments
	$(BIN)/python benchmarks/wide.py train

bench-scaling: .venv/installed-dev .venv-sbx/installed
	$(BIN)/python benchmarks/scaling.py simulators
	$(BIN)/python benchmarks/scaling.py uneven
	$(BIN)/python benchmarks/scaling.py balanced
