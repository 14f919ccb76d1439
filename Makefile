PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/.installed

.PHONY: install demo test tutorials reference dist check-dist bench bench-wide bench-laplace

install: $(INSTALLED)

$(INSTALLED): pyproject.toml constraints.txt
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable ".[dev]"
	touch $@

demo: install
	$(BIN)/pyro-bnn compare tanh --out out/tanh

test: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/pytest --numprocesses 2

# PAGES=tutorials/1-first-bnn.md runs one alone.
tutorials: install
	$(BIN)/python -m scripts.tutorials $(PAGES)

reference: install
	$(BIN)/python -m scripts.reference

# The wheel is built from the sdist, which shows that the sdist is whole.
dist: install
	rm -rf dist
	$(BIN)/python -m build

# COMPARE="tanh --rows 100" sets the arguments of `pyro-bnn compare`.
check-dist: dist
	PYTHON=$(PYTHON) scripts/check_dist.sh $(COMPARE)

# bayesian-torch declares torchvision, which would replace torch. Its layers need torch alone.
.venv-peers: | install
	$(BIN)/python -m pip install --quiet --no-deps --target $@ bayesian-torch==0.5.0

bench: install .venv-peers
	PYTHONPATH=.venv-peers $(BIN)/python -m benchmarks.speed

bench-wide: install .venv-peers
	PYTHONPATH=.venv-peers $(BIN)/python -m benchmarks.wide

# laplace-torch declares torchvision too. These are what it imports.
LAPLACE := laplace-torch==0.5.1 curvlinops-for-pytorch==3.0.1 backpack-for-pytorch==1.7.1 \
	einconv einops jaxtyping lightning-utilities linear_operator torchmetrics unfoldNd wadler_lindig

.venv-laplace: | install
	$(BIN)/python -m pip install --quiet --no-deps --target $@ $(LAPLACE)

bench-laplace: install .venv-laplace
	PYTHONPATH=.venv-laplace $(BIN)/python -m benchmarks.prediction.peer
