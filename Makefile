PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test notebook notebooks-check

demo: .venv/installed
	$(BIN)/python -m vpcca.demo demo.png

test: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/pytest

notebook: .venv/installed
	$(BIN)/jupyter lab notebooks

notebooks-check: .venv/installed
	$(BIN)/python scripts/run_notebooks.py

.venv/installed: requirements.txt pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet -r requirements.txt
	$(BIN)/pip install --quiet --no-deps -e .
	touch $@
