PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: compare bench examples finished gpu-check results stops survey tables test test-oldest lint

compare: $(VENV)/installed
	$(BIN)/pdp compare $(ARGS)

bench: $(VENV)/installed
	$(BIN)/pdp bench $(ARGS)

# Other libraries pin their own dependencies, so these get an environment of their own.
EXAMPLES ?= $(wildcard examples/with_*.py)
examples: .venv-examples/installed
	mkdir -p build/examples
	cd build/examples && for script in $(EXAMPLES); do ../../.venv-examples/bin/python ../../$$script || exit; done

.venv-examples/installed: pyproject.toml examples/requirements.txt
	$(PYTHON) -m venv .venv-examples
	.venv-examples/bin/python -m pip install --quiet --requirement examples/requirements.txt --editable .
	touch $@

# Goes on where it stopped. ARGS can name a data folder, or more jobs.
RECIPES ?= fashion-mnist shakespeare minilm sst2 n-of-m-shakespeare n-of-m-minilm patterns \
	speed-minilm speed-fashion-mnist ablation-fashion-mnist ablation-shakespeare ablation temperature \
	tuning-fashion-mnist tuning-shakespeare tuning-minilm tuning-n-of-m tuning-patterns \
	tau-fashion-mnist tau-shakespeare unchanged-minilm
results: $(VENV)/installed
	$(BIN)/python -m pdp_lightning.experiments.studies.archive unpack experiments/published build/published
	for recipe in $(RECIPES); do $(BIN)/pdp compare --recipe $$recipe --out build/published $(ARGS) || exit; done
	$(BIN)/python -m pdp_lightning.experiments.studies.archive pack experiments/published build/published
	$(MAKE) tables

stops: $(VENV)/installed
	$(BIN)/python -m pdp_lightning.experiments.studies.stops experiments/published/stops.json $(ARGS)
	$(MAKE) tables

# Goes on where it stopped. ARGS names the data folder, and perhaps --models, --ways or --seeds.
finished: $(VENV)/installed
	$(BIN)/python -m pdp_lightning.experiments.studies.finished experiments/published/finished.json $(ARGS)
	$(MAKE) tables

survey: .venv-examples/installed
	cd .venv-examples && bin/python -m pdp_lightning.experiments.studies.survey ../experiments/published/survey.json
	cd .venv-examples && bin/python -m pdp_lightning.experiments.studies.families ../experiments/published/families.json
	$(MAKE) tables

tables: $(VENV)/installed
	$(BIN)/python -m pdp_lightning.experiments.studies.publish experiments/published README.md docs/*.md

test: $(VENV)/installed
	$(BIN)/pytest -n 2 --dist worksteal $(ARGS)

test-oldest:
	$(MAKE) test VENV=.venv-oldest CONSTRAINTS=constraints-oldest.txt

# In the Python that is there. It installs nothing.
DEVICE ?= cuda
gpu-check: build/linked
	PYTHONPATH="$(abspath build/linked):$(CURDIR)" $(PYTHON) tests/gpu_check.py $(DEVICE)

# The package as setuptools maps it, for mypy and for a Python that has not installed it.
.PHONY: build/linked
build/linked:
	rm -rf $@ && mkdir -p $@/pdp_lightning
	cd $@/pdp_lightning && ln -s ../../../pdp_lightning/* ../../../baselines ../../../experiments .

lint: $(VENV)/installed build/linked
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	cd build/linked && "$(abspath $(BIN))/mypy" --config-file ../../pyproject.toml --cache-dir ../../.mypy_cache -p pdp_lightning

CONSTRAINTS ?= constraints.txt
$(VENV)/installed: pyproject.toml $(CONSTRAINTS)
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --constraint $(CONSTRAINTS) --editable ".[dev]"
	touch $@
