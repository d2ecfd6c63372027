PYTHON ?= python3
BIN := .venv/bin
OLDEST := .tools/oldest
BUILD_INPUTS := pyproject.toml $(wildcard extension/s*/* tpunb/widgets/views/*)
KUBERNETES := .tools/kubernetes

.PHONY: lab test-setup test test-compiler lint bench

lab: .venv/installed
	$(BIN)/tpunb lab $(LAB_OPTIONS)

test-setup: .venv/installed-dev $(OLDEST)/installed $(KUBERNETES)/bin/etcd

test: test-setup
	$(BIN)/pytest $(PYTEST_OPTIONS)

test-compiler: .venv/installed-dev
	$(BIN)/pip install --quiet --editable '.[tpu]'
	$(BIN)/pytest tests/compiler $(PYTEST_OPTIONS)

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	npm --prefix extension run lint

bench: .venv/installed-dev
	for script in benchmarks/bench_*.py; do PATH="$(CURDIR)/$(BIN):$$PATH" python $$script || exit; done

$(BIN)/python:
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("tpunb needs Python 3.11 or newer. Try: make PYTHON=python3.12")'
	$(PYTHON) -m venv .venv

# Without bytecode, Ray takes four times as long to start. pip would compile it on one core.
define install
	$(BIN)/pip install --quiet --no-compile --editable '.[$1]'
	$(BIN)/python -m compileall -qq -j0 -x '/site-packages/.*/tests/' .venv/lib || true
endef

.venv/installed: $(BUILD_INPUTS) | $(BIN)/python
	$(call install,tutorials)
	touch $@

.venv/installed-dev: $(BUILD_INPUTS) | $(BIN)/python
	$(call install,dev)
	touch $@ .venv/installed

# The oldest cluster that tpunb supports. Without a Python 3.10, its tests are skipped by name.
$(OLDEST)/installed: tests/oldest-cluster.txt
	rm -rf $(OLDEST)
	if command -v micromamba >/dev/null; then \
	    micromamba create --quiet --yes --prefix "$(CURDIR)/$(OLDEST)" --channel conda-forge python=3.10 pip; \
	elif python3.10 -V >/dev/null 2>&1; then python3.10 -m venv $(OLDEST); fi
	if [ -d $(OLDEST) ]; then $(OLDEST)/bin/python -m pip install --quiet -r $< && touch $@; fi

# Without micromamba, the tests that need an API server are skipped by name.
$(KUBERNETES)/bin/etcd:
	if command -v micromamba >/dev/null; then \
	    micromamba create --quiet --yes --prefix "$(CURDIR)/$(KUBERNETES)" --channel conda-forge kubernetes-server etcd; fi
