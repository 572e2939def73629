# Every target but gpu-check makes .venv and builds what it needs.
PYTHON ?= python3
TORCH ?= torch==2.13.0
OLDEST_TRANSFORMERS := 5.17.*
LMMS_EVAL := lmms-eval==0.7.3 evaluate sacrebleu
LMMS_EVAL_NEEDS := aiohttp colorama 'filelock<4' loguru lxml portalocker pytablewriter pytz requests tabulate tenacity
OPENVINO := openvino nncf cloudpickle joblib narwhals natsort pydot scikit-learn scipy tabulate threadpoolctl
BIN := .venv/bin
PIP := $(BIN)/python -m pip install --quiet
NATIVE := $(shell find csrc tests -name '*.cpp' -o -name '*.h' -o -name '*.cu' -o -name '*.cuh')
BUILD_INPUTS := pyproject.toml setup.py $(filter csrc/%,$(NATIVE))

# The shell reads these from its environment, so quotes in a question stay text.
override VIDEO := $(value VIDEO)
override QUESTION := $(value QUESTION)
export VIDEO QUESTION

.PHONY: demo serve test test-oldest test-torchao test-lmms-eval lint format bench bench-openvino example gpu-check release-check

demo: .venv/base
	@$(BIN)/python examples/demo.py "$$VIDEO" "$$QUESTION"

serve: .venv/serve
	$(BIN)/divid serve $(ARGS)

test: .venv/dev
	OMP_NUM_THREADS=1 $(BIN)/python -m pytest -q -n auto --maxprocesses 8 --dist worksteal $(ARGS)

test-oldest: .venv/dev
	test -d .venv/oldest || { $(PIP) --target .venv/oldest.partial --upgrade 'transformers==$(OLDEST_TRANSFORMERS)' \
		&& rm -rf .venv/oldest.partial/numpy* && mv .venv/oldest.partial .venv/oldest; }
	PYTHONPATH=$(CURDIR)/.venv/oldest PYTEST_DISABLE_PLUGIN_AUTOLOAD=1 \
		$(MAKE) test ARGS="-p xdist tests/model tests/inference tests/hub/test_pipeline.py --ignore tests/model/baselines"

# Apart from .venv, because transformers imports torchao wherever it is installed, which slows every start.
test-torchao: .venv/dev
	test -d .venv/torchao || { $(PIP) --target .venv/torchao.partial --upgrade --no-deps torchao \
		&& mv .venv/torchao.partial .venv/torchao; }
	PYTHONPATH=$(CURDIR)/.venv/torchao OMP_NUM_THREADS=1 $(BIN)/python -m pytest -q tests/model/test_loading.py -k torchao

# Apart from .venv, whose PyAV it would replace, and with only what its core imports.
test-lmms-eval: .venv/dev
	test -d .venv/lmms-eval || { $(PIP) --target .venv/lmms-eval.partial --upgrade --no-compile --no-deps $(LMMS_EVAL) \
		&& $(PIP) --target .venv/lmms-eval.partial --upgrade --no-compile $(LMMS_EVAL_NEEDS) \
		&& mv .venv/lmms-eval.partial .venv/lmms-eval; }
	PYTHONPATH=$(CURDIR)/.venv/lmms-eval OMP_NUM_THREADS=1 $(BIN)/python -m pytest -q tests/evaluation/lmms

lint: .venv/dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/clang-format --dry-run --Werror $(NATIVE)
	$(BIN)/lint-imports
	$(BIN)/mypy

format: .venv/dev
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .
	$(BIN)/clang-format -i $(NATIVE)

bench: .venv/dev
	$(BIN)/python -m pytest --benchmark-quiet $(or $(ARGS),benchmarks)

# Apart from .venv, and without OpenVINO's telemetry package.
bench-openvino: .venv/dev
	test -d .venv/openvino || { $(PIP) --target .venv/openvino.partial --upgrade --no-deps $(OPENVINO) \
		&& mv .venv/openvino.partial .venv/openvino; }
	PYTHONPATH=$(CURDIR)/.venv/openvino $(BIN)/python -m pytest --benchmark-quiet benchmarks/test_openvino.py \
		--video "$$VIDEO" $(ARGS)

example: .venv/dev
	@test -f "examples/$(NAME).py" || { echo "give NAME= one of: $(basename $(notdir $(wildcard examples/*.py)))"; exit 2; }
	PATH="$(CURDIR)/$(BIN):$$PATH" $(BIN)/python examples/$(NAME).py $(ARGS)

# Offline, with the machine's own Python.
gpu-check:
	$(PYTHON) scripts/gpu_check.py $(ARGS)

release-check: .venv/dev
	$(BIN)/python scripts/release_check.py --torch '$(TORCH)' $(ARGS)

.venv/torch:
	$(PYTHON) -m venv .venv
	$(PIP) '$(TORCH)'
	touch $@

.venv/base: .venv/torch $(BUILD_INPUTS)
	$(PIP) -e .
	touch $@

.venv/serve: .venv/torch $(BUILD_INPUTS)
	$(PIP) -e '.[serve]'
	touch .venv/base $@

.venv/dev: .venv/torch $(BUILD_INPUTS)
	$(PIP) -e '.[dev]'
	touch .venv/base .venv/serve $@
