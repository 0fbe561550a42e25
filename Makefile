PYTHON ?= python3
BIN := .venv/bin

.PHONY: docs demo test lint bench gpu cuda-code versions oldest middle newest

demo: .venv/.examples
	$(BIN)/python examples/digits.py

# The tests start hundreds of processes, which should find their modules compiled.
test: export PYTHONDONTWRITEBYTECODE :=
test: .venv/.dev
	$(BIN)/python -m pytest -n 2 --dist loadgroup --no-loadscope-reorder -q

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy --strict ppx_hooks

bench: .venv/.bench
	$(BIN)/python benchmarks/run.py

# The tests and the benchmark of an accelerator, with the packages that PYTHON has: nothing is
# installed. Each gets its seconds, and stops there. DEVICE may also be xpu, or sim to rehearse.
DEVICE ?= cuda
TEST_SECONDS ?= 280
BENCH_SECONDS ?= 270
gpu: export PYTHONPATH := $(CURDIR)$(if $(PYTHONPATH),:$(PYTHONPATH))
gpu: export PYTHONUNBUFFERED := 1
gpu:
	@$(PYTHON) -c "import pytest, ppx_hooks.trainer" || \
		{ echo "$(PYTHON) lacks a package. Give another PYTHON, or: pip install '.[gpu]'"; exit 1; }
	TEST_DEVICE=$(DEVICE) TEST_SECONDS=$(TEST_SECONDS) \
		$(PYTHON) -m pytest -v --tb=short --confcutdir=tests/device tests/device; tests=$$?; \
	$(PYTHON) benchmarks/gpu.py $(DEVICE) --seconds $(BENCH_SECONDS) \
		$(if $(filter sim,$(DEVICE)),--tiny) && exit $$tests

# The core tests on other versions of Python and torch, which uv fetches.
UV ?= uv
CORE := tests/internals tests/test_trainer.py tests/test_handler.py tests/test_evaluator.py \
	tests/step/test_counts.py tests/checkpoints/test_formats.py tests/evaluation/test_predict.py \
	tests/distributed/test_ranks.py::test_a_killed_rank_is_restarted_and_ends_as_the_straight_run
COMPILED := tests/step/test_compiled.py tests/step/test_compiled_check.py \
	tests/step/test_inductor.py tests/test_simulated_device.py
RECENT := $(COMPILED) tests/manager/test_on_ranks.py
PYTEST_WITH = $(UV) run --isolated --no-project --python $(1) --with torch==$(2) \
	--with hypothesis,pytest,pytest-timeout,pytest-xdist \
	--with datasets,setuptools,torchdata,torchmetrics,transformers,webdataset \
	--with-editable ".[plot]" python -m pytest -q

versions: oldest middle newest

oldest:
	$(call PYTEST_WITH,3.10,2.6.0) $(CORE)

middle:
	$(call PYTEST_WITH,3.11,2.11.0) tests/internals $(COMPILED)

newest:
	$(call PYTEST_WITH,3.15,2.16.0) $(CORE) $(RECENT)

# Builds the compiled update's CUDA kernels with no GPU. On Linux, uv fetches a CUDA build of torch.
cuda-code:
	$(UV) run --isolated --no-project --python 3.11 --with torch==2.11.0 --with-editable . \
		python -m tests.cuda_code

docs: .venv/.docs
	NO_MKDOCS_2_WARNING=1 $(BIN)/mkdocs build
	@echo "Open build/site/index.html"

$(BIN)/python:
	$(PYTHON) -m venv .venv

# One stamp file for each extra that has been installed. Only the schedulers and losses of timm are used, so
# it comes without torchvision, which would bring another build of torch.
.venv/.%: setup.cfg constraints.txt | $(BIN)/python
	$(BIN)/python -m pip install -q $(PIP_FLAGS) -c constraints.txt -e ".[$*]"
	$(if $(filter dev bench,$*),$(BIN)/python -m pip install -q $(PIP_FLAGS) --no-deps timm)
	touch $@
