PYTHON ?= python3
BIN := .venv/bin
USERS_EXTRAS := anthropic langfuse local openai server web

.PHONY: demo test test-lowest lint bench chaos langgraph-tests clean

.venv/.made:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "stepstore needs Python 3.11 or later: make PYTHON=python3.11")'
	$(PYTHON) -m venv .venv
	touch $@

.venv/.installed: pyproject.toml | .venv/.made
	$(BIN)/pip install --quiet --editable '.[dev]'
	touch $@ .venv/.demo

# The demo needs no test tool, and imports too few modules for compiling them all to pay.
.venv/.demo: pyproject.toml | .venv/.made
	$(BIN)/pip install --quiet --no-compile --editable '.[local,web]'
	touch $@

# Without bytecode, Temporal's worker and its sandbox would compile each module again.
demo: .venv/.demo
	PYTHONDONTWRITEBYTECODE= $(BIN)/stepstore demo

test: .venv/.installed
	tests/install-system-packages
	$(BIN)/python -m compileall -q stepstore tests
	$(BIN)/pytest --numprocesses 3 --dist worksteal $(ARGS)

# Our own dependencies are at their lower bounds, and the test tools at the newest that fit them.
LOWEST := .venv-lowest
test-lowest: .venv/.installed
	tests/install-system-packages
	$(BIN)/pip install --quiet uv
	$(BIN)/uv venv --quiet --clear --python $(BIN)/python $(LOWEST)
	$(BIN)/uv pip compile --quiet --python $(LOWEST)/bin/python pyproject.toml --no-deps \
		--resolution lowest-direct --output-file $(LOWEST)/lowest.txt \
		$(addprefix --extra ,$(USERS_EXTRAS))
	$(BIN)/uv pip install --quiet --python $(LOWEST)/bin/python --constraint $(LOWEST)/lowest.txt \
		--editable '.[dev]' pip
	$(LOWEST)/bin/python -m compileall -q stepstore tests
	$(LOWEST)/bin/pytest --numprocesses 3 --dist worksteal $(ARGS)

lint: .venv/.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

bench: .venv/.installed
	$(BIN)/python -m benchmarks $(ARGS)

chaos: .venv/.installed
	$(BIN)/python -m tests.chaos $(ARGS)

langgraph-tests: .venv/.installed
	$(BIN)/pip install --quiet pytest-mock syrupy
	$(BIN)/python -m tests.langgraph_suite $(ARGS)

clean:
	rm -rf .venv .venv-* build dist
