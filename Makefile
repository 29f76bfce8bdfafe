PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test quick lint venv generate lock

demo: venv
	@$(BIN)/python -m tests.demo

test: lint
	$(BIN)/pytest -n 2

quick: lint
	$(BIN)/pytest -q -m 'not lab'

lint: venv
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

venv: .venv/installed

.venv/installed: requirements/runtime.txt requirements/dev.txt packaging/venv.sh
	PYTHON=$(PYTHON) packaging/venv.sh
	@touch $@

# The journal catalog and the errors page, from the error table.
generate: venv
	$(BIN)/python packaging/generate.py

# Needs uv.
LOCK := uv pip compile -q --universal --python-version 3.11 --generate-hashes --no-header --no-annotate
lock:
	$(LOCK) pyproject.toml -o requirements/runtime.txt
	$(LOCK) --group dev -c requirements/runtime.txt -o requirements/dev.txt
