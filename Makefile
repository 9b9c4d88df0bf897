PYTHON ?= python3
BIN := .venv/bin
# The tests' models are tiny, so two processes do better than two threads.
PYTEST := OMP_NUM_THREADS=1 $(BIN)/pytest -n 2

.PHONY: install demo test test-slow lint bench

install: .venv/installed

# MXNet pins an old NumPy, GluonCV and BackPACK ask for packages that the tests never import, and Keras 2 would bring
# a second TensorFlow beside tensorflow-cpu.
.venv/installed: requirements.txt pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet -r requirements.txt
	$(BIN)/pip install --quiet --no-deps mxnet==1.9.1 gluoncv==0.10.5 backpack-for-pytorch==1.7.1 tf-keras==2.22.0
	$(BIN)/pip install --quiet --no-deps --editable .
	touch $@

demo: install
	$(BIN)/python docs/examples/demo.py

test: install
	$(PYTEST) --dist loadfile

test-slow: install
	$(PYTEST) --dist worksteal -m slow

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: install
	$(BIN)/python -m tests.benchmarks
