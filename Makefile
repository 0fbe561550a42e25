PYTHON ?= python3
BIN := .venv/bin

.PHONY: docs demo test lint bench gpu versions oldest newest

demo: .venv/.examples
	$(BIN)/python examples/digits.py

test: .venv/.dev
	$(BIN)/python -m pytest -n 2 --dist loadgroup -q

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy --strict ppx_hooks

bench: .venv/.bench
	$(BIN)/python benchmarks/run.py

# The tests and the benchmark of an accelerator. DEVICE may also be xpu or mps.
DEVICE ?= cuda
gpu: .venv/.gpu
	TEST_DEVICE=$(DEVICE) $(BIN)/python -m pytest -q tests/device
	$(BIN)/python benchmarks/gpu.py $(DEVICE)

# The core tests on the oldest and the newest Python and torch. uv fetches both.
UV ?= uv
CORE := tests/internals tests/test_trainer.py tests/test_handler.py tests/test_evaluator.py \
	tests/step/test_counts.py tests/checkpoints/test_formats.py tests/evaluation/test_predict.py \
	tests/distributed/test_ranks.py::test_a_killed_rank_is_restarted_and_ends_as_the_straight_run
RECENT := tests/step/test_compiled.py tests/manager/test_on_ranks.py tests/test_simulated_device.py
PYTEST_WITH = $(UV) run --isolated --no-project --python $(1) --with torch==$(2) \
	--with hypothesis,pytest,pytest-timeout,pytest-xdist \
	--with setuptools,torchdata,torchmetrics,transformers --with-editable ".[plot]" python -m pytest -q

versions: oldest newest

oldest:
	$(call PYTEST_WITH,3.10,2.6.0) $(CORE)

newest:
	$(call PYTEST_WITH,3.15,2.16.0) $(CORE) $(RECENT)

docs: .venv/.docs
	NO_MKDOCS_2_WARNING=1 $(BIN)/mkdocs build
	@echo "Open build/site/index.html"

$(BIN)/python:
	$(PYTHON) -m venv .venv

# One stamp file for each extra that has been installed. The tests use only timm's schedulers, so
# it comes without torchvision, which would bring another build of torch.
.venv/.%: setup.cfg constraints.txt | $(BIN)/python
	$(BIN)/python -m pip install -q $(PIP_FLAGS) -c constraints.txt -e ".[$*]"
	$(if $(filter dev,$*),$(BIN)/python -m pip install -q $(PIP_FLAGS) --no-deps timm)
	touch $@
