PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

DATA ?= data
PYTEST_FLAGS ?= --numprocesses auto --dist worksteal

.PHONY: demo test check minimum gpu

$(VENV)/installed: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --editable ".[hub,dev]"
	touch $@

demo/model.safetensors: | $(VENV)/installed
	$(BIN)/hf download timm/resnet18.a1_in1k model.safetensors --local-dir demo

# Widens a pretrained ResNet-18, knowing nothing but its weights.
demo: $(VENV)/installed demo/model.safetensors
	$(BIN)/growkit expand demo/model.safetensors --channels 8 --force

test: $(VENV)/installed
	OMP_NUM_THREADS=1 $(BIN)/pytest --quiet $(PYTEST_FLAGS)

# mypy and import-linter read the installed tree, where cli/ and recipes/ lie inside the package.
check: $(VENV)/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	rm -rf build
	$(BIN)/pip install --quiet --no-deps --target build/installed .
	cd build/installed && $(abspath $(BIN))/mypy --config-file $(CURDIR)/pyproject.toml --cache-dir $(CURDIR)/.mypy_cache growkit
	cd build/installed && $(abspath $(BIN))/lint-imports $(CURDIR)/pyproject.toml --no-cache --no-logo

# The tests, on the lowest version of each package that pyproject.toml allows.
minimum:
	$(PYTHON) -m venv $(VENV)-minimum
	$(PYTHON) tools/minimum_versions.py > $(VENV)-minimum/constraints.txt
	$(VENV)-minimum/bin/pip install --quiet --constraint $(VENV)-minimum/constraints.txt --editable ".[hub,onnx,test]"
	OMP_NUM_THREADS=1 $(VENV)-minimum/bin/pytest --quiet $(PYTEST_FLAGS)

# GPU_FLAGS="--minutes 9" stops after that long; the next call goes on.
gpu: $(VENV)/installed
	$(BIN)/python benchmarks/gpu.py $(DATA) $(GPU_FLAGS)
