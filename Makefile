PYTHON ?= python3
ENGINE ?= local
BIN := .venv/bin
PYTEST := $(BIN)/python -m pytest -n 2 --dist loadgroup --no-loadscope-reorder
SOAK_TESTS := $(addprefix tests/test_,airflow.py cassandra.py cluster.py crashes.py growing.py model.py \
	regions.py sample_edits.py sample_sources.py spark.py writers.py) tests/test_*_properties.py

# Tests and benchmarks start hundreds of processes, each of which would compile all that it imports.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test soak lint services bench constraints clean

demo: .venv/.demo $(if $(filter spark,$(ENGINE)),.venv/.spark)
	$(BIN)/python examples/demo.py --engine $(ENGINE)

test: .venv/.dev
	$(PYTEST) $(ARGS)

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

soak: .venv/.dev
	HEADRACE_SOAK=1 HEADRACE_REQUIRE_SERVICES=1 $(PYTEST) --timeout 7200 $(SOAK_TESTS) $(ARGS)

services: | $(BIN)/uv
	bash scripts/install-services.sh

bench: .venv/.peers
	$(BIN)/python -m benchmarks $(ARGS)

constraints: $(BIN)/uv
	$(BIN)/uv pip compile pyproject.toml --all-extras --universal --python-version 3.11 \
		--no-header --no-annotate --quiet --output-file constraints.txt

clean:
	rm -rf .venv .services .demo .bench

$(BIN)/uv:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11))' || \
		{ echo "Headrace needs Python 3.11 or later: make PYTHON=python3.11 ..."; exit 1; }
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --constraint constraints.txt uv

# Each stamp stands for one extra of pyproject.toml.
.venv/.%: pyproject.toml constraints.txt | $(BIN)/uv
	$(BIN)/uv pip install --quiet --python $(BIN)/python --constraint constraints.txt --editable '.[$*]'
	@touch $@
