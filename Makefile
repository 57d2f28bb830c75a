PYTHON ?= python3
LEAN := .venv-demo
FULL := .venv

.PHONY: demo test lint

demo: $(LEAN)/installed
	@$(LEAN)/bin/python -m bt_bench.samples demo
	@echo "Two generated heads and two pictures, which are not scans of anyone:"
	@$(LEAN)/bin/bt predict demo
	@echo
	@$(LEAN)/bin/bt-bench --batch-sizes 1,8 --seconds 0.5

# Two workers share the cores, so idle threads must sleep rather than spin.
test: $(FULL)/installed
	OMP_WAIT_POLICY=PASSIVE $(FULL)/bin/pytest --numprocesses 2 --dist loadfile

lint: $(FULL)/installed
	$(FULL)/bin/ruff check .
	$(FULL)/bin/ruff format --check .
	$(FULL)/bin/mypy

$(LEAN)/installed: pyproject.toml
	$(PYTHON) -m venv $(LEAN)
	$(LEAN)/bin/pip install --quiet --no-compile --editable .
	@touch $@

$(FULL)/installed: pyproject.toml
	$(PYTHON) -m venv $(FULL)
	$(FULL)/bin/pip install --quiet --no-compile --editable '.[test,lint]'
	@touch $@
