BIN := .venv/bin
OLD := .venv-torch-2.7

.PHONY: demo test test-all test-old-torch docs lint install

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

.venv/.installed: pyproject.toml launch/install.sh
	launch/install.sh
	touch $@

.venv/.dev: pyproject.toml launch/install.sh
	launch/install.sh dev,deepspeed
	touch $@ .venv/.installed
