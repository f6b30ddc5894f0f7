BIN := .venv/bin

.PHONY: demo test lint install

demo: install
	$(BIN)/python examples/demo.py

test: .venv/.dev
	$(BIN)/python -m pytest -q -n auto --maxprocesses 8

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
