PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

# The CUDA extra that suits the NVIDIA driver, if there is one. CUDA 13 needs driver 580 and compute capability 7.5.
CUDA_EXTRA := $(shell nvidia-smi --query-gpu=driver_version,compute_cap --format=csv,noheader 2>/dev/null \
	| awk -F', ' 'NR == 1 && $$1 + 0 > 0 { print ($$1 + 0 >= 580 && $$2 + 0 >= 7.5) ? ",cuda13" : ",cuda12" }')
INSTALLED := $(VENV)/.installed

.PHONY: run test lint stubs shaders schema install

run: $(INSTALLED)
	@echo 'layerline run HuggingFaceTB/SmolLM2-135M-Instruct "Why is the sky blue?" --workers 2'
	@$(BIN)/layerline run HuggingFaceTB/SmolLM2-135M-Instruct "Why is the sky blue?" --workers 2

# In the order of the folders, so the clusters come first: they wait for processes, while the others can fill the time.
test: $(INSTALLED)
	$(BIN)/pytest --numprocesses auto --dist loadfile --no-loadscope-reorder

lint: $(INSTALLED)
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/lint-imports --no-cache --no-logo
	$(BIN)/pyright

stubs: $(INSTALLED)
	mkdir -p build/stubs
	$(BIN)/python -m grpc_tools.protoc -Ilayerline/proto=proto proto/*.proto \
		--python_out=build/stubs --pyi_out=build/stubs --grpc_python_out=build/stubs
	for stub in build/stubs/layerline/proto/*; do \
		sed "s/^from layerline.proto import/from . import/" $$stub > proto/$$(basename $$stub); done

shaders: $(INSTALLED)
	$(BIN)/python -m layerline.engine.backends.vulkan.spirv

schema: $(INSTALLED)
	$(BIN)/python -c 'import json; from layerline.coordinator.config.schema import Policy; \
		print(json.dumps(Policy.model_json_schema(), indent=1))' > configs/fleet.schema.json

install: $(INSTALLED)

# Runs again when the C kernels change, which rebuilds them.
$(INSTALLED): pyproject.toml constraints.txt CMakeLists.txt $(wildcard engine/backends/cpu/kernels/* engine/files/convert/*.c)
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable '.[dev$(CUDA_EXTRA)]'
	touch $@
