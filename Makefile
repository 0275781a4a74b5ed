PYTHON ?= python3
BIN := .venv/bin
PIP := $(BIN)/python -m pip install --quiet
BUILD_INPUTS := pyproject.toml setup.py $(wildcard h5pack/native/*.?pp)

.PHONY: demo test lint sanitize kills bench reference clean

demo: .venv/.core ## Make small shards, convert them, and show the store
	rm -rf demo
	$(BIN)/python examples/make_shards.py demo/shards
	$(BIN)/h5pack convert demo/shards -o demo/train.h5 --field y=label --dtype float32
	$(BIN)/h5pack info demo/train.h5
	$(BIN)/h5pack cat demo/train.h5 --rows 0:3

test: .venv/.test ## Run the tests
	$(BIN)/python -m compileall -q h5pack
	$(BIN)/pytest -q -n auto

lint: .venv/.test ## Check style, types, and that imports point down the layers
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/mypy --platform win32 --follow-imports silent --cache-dir .mypy_cache/windows h5pack/system
	$(BIN)/python .ci/layers.py

sanitize: .venv/.test ## Test the C++ kernels under the address and undefined-behaviour sanitizers
	bash .ci/sanitize

kills: .venv/.test ## Kill conversions, syncs and attaches at 1,000 write steps
	H5PACK_KILLS=1000 $(BIN)/pytest -q -n auto tests/ingest/test_crashes.py -k kill_at

bench: .venv/.bench ## Run all benchmarks, or those named in B
	$(PIP) --no-deps litdata obstore tifffile  # LitData's own requirements would replace torch
	$(BIN)/python -m benchmarks $(B)

reference: .venv/.core ## Write docs/commands.md from --help
	$(BIN)/python docs/make_commands.py > docs/commands.md

clean:
	rm -rf .venv build demo dist h5pack.egg-info h5pack/native/*.so h5pack/native/*.pyd

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/.core: $(BUILD_INPUTS) | $(BIN)/python
	$(PIP) --editable .
	touch $@

.venv/.test .venv/.bench: .venv/.%: $(BUILD_INPUTS) | $(BIN)/python
	$(PIP) --editable '.[$*]'
	touch $@ .venv/.core
