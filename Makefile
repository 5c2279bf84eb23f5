PYTHON ?= python3
VENV ?= .venv
PY := $(VENV)/bin/python
DEMO := build/demo/model.opt.onnx
# The CUDA extra that suits the installed driver, if there is one.
CUDA := $(shell nvidia-smi 2>/dev/null | sed -n 's/.*CUDA Version: *\(1[23]\)\..*/,cuda\1/p')

.PHONY: demo test sweeps shaders clean

demo: $(VENV)/installed
	$(PY) -m compiler optimize models/demo/model.onnx -o $(DEMO)
	$(PY) -m compiler verify models/demo/model.onnx $(DEMO)

test: $(VENV)/installed
	$(PY) -m pytest -q -n auto --maxprocesses 8

# The WebGPU cases that `test` leaves out.
sweeps: $(VENV)/installed
	$(PY) -m pytest -q -n auto --maxprocesses 8 --sweeps=rest

# Checks the shaders that tests have saved under FUSEWRIGHT_SHADERS=build/shaders. It needs Node.js 20.
shaders:
	npm install --prefix tests/shaders --no-package-lock --ignore-scripts --no-audit --no-fund --no-update-notifier --loglevel=error
	node tests/shaders/check.mjs build/shaders

$(VENV)/installed: pyproject.toml
	$(PYTHON) -c 'import sys; sys.exit("Python 3.11 or later is needed: make PYTHON=python3.11" * (sys.version_info < (3, 11)) or 0)'
	test -x $(PY) || $(PYTHON) -m venv $(VENV)
	$(PY) -m pip install --quiet --disable-pip-version-check --editable '.[test$(CUDA)]'
	touch $@

clean:
	rm -rf $(VENV) build tests/shaders/node_modules
