PYTHON ?= python3
VENV ?= .venv
FUZZ_SECONDS ?= 600
BIN := $(VENV)/bin
PRODUCT := $(VENV)/.product
READY := $(VENV)/.ready
# Installed without their dependencies, which are CUDA kernels, data loaders and loggers.
TORCHTITAN := torchtitan==0.4.0 spmd_types==0.3.1 attn-gym==0.0.17 torch_remat==0.2.2 \
	torch_checkpointing==0.1.1
TRAINERS ?= diffusers nanotron olmo_core physicsnemo torchtune verl verl_megatron

.PHONY: demo quick test bench bench-short trainers deep fuzz lint docs

demo: $(PRODUCT)
	$(BIN)/python docs/examples/resume_on_other_ranks.py

# No ranks, servers or downloads. The property suites and long sweeps would not fit in two minutes.
quick: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/pytest -q -n 2 --dist loadfile -m "not slow" \
		$(addprefix --ignore tests/,interop storage testing fuzz trainers)

test: $(READY)
	$(BIN)/pytest -n 2 --dist loadfile

# An installed ckptreg has its bytecode, as the peers do.
bench: $(READY)
	$(BIN)/python -m compileall -q ckptreg plugins
	$(BIN)/python -m tests.benchmarks $(BENCH)

bench-short:
	$(MAKE) bench BENCH="--short $(BENCH)"

# Writes the trainers' stored folders afresh, and has each real trainer resume our output.
# verl installs a package called `tests`, which would hide ours.
# slime is not on PyPI, so it runs only if SLIME is the path of a checkout.
trainers: $(READY)
	set -e; for name in $(TRAINERS); do \
		$(BIN)/pip install --quiet --no-deps --upgrade --target build/trainers/$$name \
			--requirement tests/trainers/requirements/$$name.txt; \
		rm -rf build/trainers/$$name/tests; \
		PYTHONPATH=build/trainers/$$name $(BIN)/python -m tests.trainers.make_$$name; \
	done
	$(if $(SLIME),PYTHONPATH=$(SLIME) $(BIN)/python -m tests.trainers.make_slime)

deep: $(READY)
	HYPOTHESIS_PROFILE=deep $(BIN)/pytest -n 2 tests/testing tests/tensor tests/layout

fuzz: $(READY)
	$(BIN)/pip install --quiet --editable '.[fuzz]'
	status=0; for target in pickles containers dcp texts; do \
		$(BIN)/python -m tests.fuzz.run $$target build/fuzz $(FUZZ_SECONDS) || status=1; \
	done; exit $$status

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: $(READY)
	$(BIN)/mkdocs build --strict --config-file .mkdocs.yml

# torch goes first, so that no other package chooses its version.
$(PRODUCT): pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet torch==2.13.0
	$(BIN)/pip install --quiet --editable .
	touch $@

$(READY): $(PRODUCT) Makefile
	DS_BUILD_OPS=0 $(BIN)/pip install --quiet --editable '.[dev]'
	$(BIN)/pip install --quiet --no-deps $(TORCHTITAN)
	touch $@
