PYTHON ?= python3
VENV ?= .venv
OLDEST ?= .venv-oldest
BIN := $(VENV)/bin
INSTALL := $(BIN)/python -m pip install --quiet --constraint constraints.txt
QUICK := $(addprefix tests/,test_source.py test_imports.py core format order packing views shards \
	kernel/test_equal.py batching/test_batcher.py preprocess/inputs)
KERNEL := $(wildcard h5store/kernel/*.[ch])

.PHONY: quick demo fuzz test test-oldest lint types bench reference

demo: $(VENV)/.base
	$(BIN)/h5store demo

test: $(VENV)/.dev
	$(BIN)/pytest --numprocesses 2

# The data path, without the tests that need a model, a trainer or long runs.
quick: $(VENV)/.dev
	$(BIN)/pytest --numprocesses 2 -m "not slow" $(QUICK)

# The lower bounds of pyproject.toml. Choose tests with TESTS=tests/shards.
test-oldest: $(OLDEST)/.installed
	$(OLDEST)/bin/pytest $(or $(TESTS),--numprocesses 2)

fuzz: $(VENV)/.dev
	$(BIN)/python tests/kernel/fuzz.py 200000

bench: $(VENV)/.dev
	$(BIN)/python -m benchmarks

reference: $(VENV)/.dev
	$(BIN)/python docs/reference.py
	$(BIN)/h5store plan --schema > docs/run.schema.json

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .

# mypy cannot follow the package-dir mapping, so it checks links laid out as the wheel is.
types: $(VENV)/.dev
	rm -rf build/types && mkdir -p build/types/h5store
	@ln -s $(abspath $(filter-out %__pycache__,$(wildcard h5store/*)) preprocess loaders) build/types/h5store/
	cd build/types && $(abspath $(BIN))/mypy --config-file ../../pyproject.toml --cache-dir ../mypy -p h5store

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.base: pyproject.toml setup.py constraints.txt $(KERNEL) | $(BIN)/python
	$(INSTALL) --editable .
	touch $@

$(VENV)/.dev: pyproject.toml setup.py constraints.txt $(KERNEL) | $(BIN)/python
	$(INSTALL) --editable '.[dev]'
	touch $@ $(VENV)/.base

# The trainer and dev extras would bring a newer transformers, so their other parts are named here.
$(OLDEST)/.installed: pyproject.toml constraints-oldest.txt
	$(PYTHON) -m venv $(OLDEST)
	$(OLDEST)/bin/python -m pip install --quiet --constraint constraints-oldest.txt \
		--editable '.[datasets,s3,dask,lightning]' accelerate \
		flask-cors hypothesis jsonschema 'moto[s3]' psutil pytest pytest-timeout pytest-xdist
	touch $@
