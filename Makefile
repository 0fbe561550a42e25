PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test lint bench gpu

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
	$(BIN)/python benchmarks/gpu.py

$(BIN)/python:
	$(PYTHON) -m venv .venv

# One stamp file for each extra that has been installed. The tests use only timm's schedulers, so
# it comes without torchvision, which would bring another build of torch.
.venv/.%: setup.cfg constraints.txt | $(BIN)/python
	$(BIN)/python -m pip install -q $(PIP_FLAGS) -c constraints.txt -e ".[$*]"
	$(if $(filter dev,$*),$(BIN)/python -m pip install -q $(PIP_FLAGS) --no-deps timm)
	touch $@
