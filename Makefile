PYTHON ?= python3
LEAN := .venv-demo
FULL := .venv

.PHONY: demo test lint pictures

demo: $(LEAN)/installed
	@$(LEAN)/bin/python -m bt_bench.demo demo
	@echo "Two generated exams of three series each, which are not scans of anyone:"
	@$(LEAN)/bin/bt predict demo/exams --by study --report demo/report.html
	@echo "Open demo/report.html in a browser to see the outlines."
	@echo
	@echo "How fast this machine answers such exams:"
	@$(LEAN)/bin/bt-bench --work exam --data demo/exams --seconds 0.5

# Two workers share the cores, so idle threads must sleep rather than spin.
test: $(FULL)/installed
	OMP_WAIT_POLICY=PASSIVE $(FULL)/bin/pytest --numprocesses 2 --dist loadfile

lint: $(FULL)/installed
	$(FULL)/bin/ruff check .
	$(FULL)/bin/ruff format --check .
	$(FULL)/bin/mypy

pictures: $(FULL)/installed
	$(FULL)/bin/python docs/pictures/make.py

$(LEAN)/installed: pyproject.toml
	$(PYTHON) -m venv $(LEAN)
	$(LEAN)/bin/pip install --quiet --no-compile --editable .
	@touch $@

$(FULL)/installed: pyproject.toml
	$(PYTHON) -m venv $(FULL)
	$(FULL)/bin/pip install --quiet --no-compile --editable '.[test,lint]'
	@touch $@
