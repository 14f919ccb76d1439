PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/.installed

.PHONY: install demo test bench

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

# bayesian-torch declares torchvision, which would replace torch. Its layers need torch alone.
.venv-peers: | install
	$(BIN)/python -m pip install --quiet --no-deps --target $@ bayesian-torch==0.5.0

bench: install .venv-peers
	PYTHONPATH=.venv-peers $(BIN)/python -m benchmarks.speed
