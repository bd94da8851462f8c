PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/.installed
SPREAD ?= --numprocesses 2 --dist loadgroup --no-loadscope-reorder
# The tests start many processes. With no bytecode on disk, each would compile torch and Ray anew,
# and with a pool of threads each, they would only take the cores from one another.
PYTEST := PYTHONDONTWRITEBYTECODE= OMP_NUM_THREADS=1 $(BIN)/pytest $(SPREAD)

.PHONY: demo test quick lowest lint bench reports install

demo: $(INSTALLED)
	$(BIN)/ray-ood tune demo --out runs/demo

test: $(INSTALLED)
	$(PYTEST)

# The tests that start no Ray and load no pretrained model.
quick: $(INSTALLED)
	$(PYTEST) -m "not slow"

# The tests with each dependency at its lower bound, in an environment of their own.
# make lowest TESTS="tests/training tests/models"
lowest:
	$(PYTHON) -m venv .lowest
	$(PYTHON) tests/lowest.py > .lowest/bounds.txt
	.lowest/bin/pip install --editable '.[dev]' --requirement .lowest/bounds.txt
	$(subst $(BIN),.lowest/bin,$(PYTEST)) $(TESTS)

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# make bench SOURCE=path/to/waterbirds ONLY="trials demo"
bench: $(INSTALLED)
	$(BIN)/python -m benchmarks $(if $(SOURCE),--source "$(SOURCE)") $(ONLY)

# make reports ONLY="rcsv-1 ail-2" DATA=path/to/sources OUT=runs/reports FULL=1
reports: $(INSTALLED)
	$(BIN)/python -m reproduce $(ONLY) $(if $(DATA),--data "$(DATA)") $(if $(OUT),--out "$(OUT)") $(if $(FULL),--full)

install: $(INSTALLED)

# The pip that comes with Python 3.11 takes twice as long to choose the packages as a current one.
$(INSTALLED): pyproject.toml
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "ray-ood needs Python 3.11 or later: make PYTHON=python3.11 ...")'
	test -x $(BIN)/pip || { $(PYTHON) -m venv .venv && $(BIN)/pip install --quiet --upgrade pip; }
	$(BIN)/pip install --editable '.[dev]'
	touch $@
