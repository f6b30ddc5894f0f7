BIN := .venv/bin
LLAMA_CPP := .venv/llama.cpp
OLD := .venv-torch-2.7

.PHONY: demo test test-all test-old-torch docs lint install llama-cpp ollama

demo: install
	$(BIN)/python examples/demo.py

test: .venv/.dev
	$(BIN)/python -m pytest -q -n auto --maxprocesses 8 --dist worksteal -m "not slow"

test-all: .venv/.dev
	$(BIN)/python -m pytest -q -n auto --maxprocesses 8 --dist worksteal

# The torch that Pascal GPUs get, with its own Triton, whose interpreter needs an older NumPy. It is several gigabytes.
test-old-torch:
	python3 -m venv $(OLD)
	$(OLD)/bin/python -m pip install --quiet --editable '.[dev,deepspeed]' torch==2.7.1 'numpy<2.3'
	$(OLD)/bin/python -m pytest -q -n auto --maxprocesses 8 --dist worksteal

# The manual's table of keys comes from the schema.
docs: install
	$(BIN)/python -m engine.config.manual | sed -i -e '/^<!-- keys -->/r /dev/stdin' -e '/^<!-- keys -->/,/^$$/{/^|/d}' docs/config.md

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

install: .venv/.installed

# What `lorafleet export` calls, and the servers that its tests start. Both targets need micromamba.
llama-cpp: $(LLAMA_CPP)/.installed

# In one environment with llama.cpp, Ollama would load that one's libraries, and crash.
ollama: .venv/ollama/bin/ollama

.venv/ollama/bin/ollama: | .venv/.installed
	micromamba create -qy -p "$(CURDIR)/.venv/ollama" -c conda-forge 'ollama=0.24.0=cpu*'

# It runs the very command that `lorafleet export` prints.
$(LLAMA_CPP)/.installed: engine/export/gguf/llama_cpp.py | .venv/.installed
	rm -rf $(LLAMA_CPP)
	command=$$($(BIN)/python -m engine.export.gguf.llama_cpp) && sh -c "$$command"
	touch $@

.venv/.installed: pyproject.toml launch/install.sh
	launch/install.sh
	touch $@

.venv/.dev: pyproject.toml launch/install.sh
	launch/install.sh dev,deepspeed
	touch $@ .venv/.installed
