PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
READY := $(VENV)/.installed

# With an NVIDIA driver, CuPy's CUDA libraries are installed too. CUDA 13 needs driver 580 or later.
GPU := $(shell nvidia-smi --query-gpu=driver_version --format=csv,noheader 2>/dev/null | sed -n '1s/^\([0-9][0-9]*\)\..*/\1/p')
EXTRAS := $(if $(GPU),$(shell [ $(GPU) -ge 580 ] && echo dev,cuda13 || echo test,cuda12),dev)

# `gpu-check` leaves its logs and figures in RESULTS, and takes any wheels in WHEELS before what is installed.
RESULTS ?= build/gpu-check
WHEELS ?= build/wheels
# `gpu-wheels` fetches these packages for that Python on x86-64 Linux.
GPU_PACKAGES ?= optree platformdirs
GPU_PYTHON ?= 3.12

.PHONY: demo test lint fuzz bench gpu-check gpu-wheels

demo: $(READY)
	$(BIN)/python examples/digits.py

test: $(READY)
	$(BIN)/python -m pytest -q -n auto --maxprocesses 8 --dist worksteal

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

fuzz: $(READY)
	$(BIN)/python -m tests.fuzz evaluator cpu --count 20000
	$(BIN)/python -m tests.fuzz cpu cuda-sim --count 1000 --batch 8
	$(BIN)/python -m tests.fuzz cpu cuda-sim --count 1000 --batch 8 --derivatives
	$(BIN)/python -m tests.fuzz cpu --count 1000 --large --machines
	$(BIN)/python -m tests.fuzz cpu --count 2000 --sizes --machines
	$(BIN)/python -m tests.fuzz cuda-sim --count 200 --sizes
	$(BIN)/python -m tests.fuzz cpu --count 300 --sizes --derivatives
	$(BIN)/python -m tests.fuzz cpu --count 2000 --writes --machines
	$(BIN)/python -m tests.fuzz cuda-sim --count 200 --writes
	$(BIN)/python -m tests.fuzz cpu --count 500 --aliases
	$(BIN)/python -m tests.fuzz cpu --count 1000 --gaps
	$(BIN)/python -m tests.fuzz cpu --count 2000 --callouts
	$(BIN)/python -m tests.fuzz cuda-sim --count 100 --callouts
	$(BIN)/python -m tests.fuzz cpu --count 2000 --nests --machines
	$(BIN)/python -m tests.fuzz cuda-sim --count 300 --nests
	$(BIN)/python -m tests.fuzz cpu --count 10000 --flow
	$(BIN)/python -m tests.fuzz cuda-sim --count 1000 --flow
	$(BIN)/python -m tests.fuzz cpu --count 1000 --flow-derivatives
	$(BIN)/python -m tests.fuzz cpu cuda-sim --count 400 --batch 8 --jaxpr
	$(BIN)/python -m pytest -q -n auto tests/tracer/jaxpr/long_cases.py
	$(BIN)/python -m tests.fuzz cpu --count 300 --nest-derivatives
	$(BIN)/python -m tests.fuzz cuda-sim --count 50 --nest-derivatives

bench: $(READY)
	$(BIN)/python -m bench --target $(if $(GPU),cuda,cpu)

# It needs no network, and changes nothing in the environment of $(PYTHON).
gpu-check:
	$(PYTHON) bench/gpu_check.py --results "$(RESULTS)" --wheels "$(WHEELS)"

gpu-wheels:
	rm -f "$(WHEELS)"/*.whl
	$(PYTHON) -m pip download --quiet --dest "$(WHEELS)" --no-deps --only-binary=:all: --python-version $(GPU_PYTHON) \
		$(foreach glibc,2_28 2_27 2_24 2_17,--platform manylinux_$(glibc)_x86_64) --platform manylinux2014_x86_64 \
		$(GPU_PACKAGES)

$(READY): pyproject.toml
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --editable ".[$(EXTRAS)]"
	touch $@
