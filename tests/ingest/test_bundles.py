"""Like pickles of a megabyte or more are read in bundles, and written from where they were read."""

import os
import pickle
from pathlib import Path

import numpy as np
import plain
import pytest

import h5pack
from h5pack.ingest import reader, tasks

OBJECTS = {
    "even halves": lambda values: values[:140_000],
    "uneven pieces": lambda values: values[:140_001],
    "whole chunk": lambda values: values[:70_000],
    "many rows": lambda values: values[:70_000].reshape(-1, 7),
    "fortran": lambda values: values[:70_000].reshape(7, -1).T,
    "big-endian": lambda values: values[:70_000].astype(">f8"),
    "dict": lambda values: {"x": values[:140_000].reshape(2, -1), "y": values[-3:], "n": float(values[0])},
}


@pytest.mark.parametrize("flags", [{}, {"compression": "blosc", "dtype": "float32"}, {"shuffle": True}])
@pytest.mark.parametrize("kind", OBJECTS)
def test_a_bundle_gives_the_store_that_single_files_give(monkeypatch, kind, flags):
    os.mkdir("in")
    for number, values in enumerate(np.random.default_rng(0).random((9, 140_001))):
        Path(f"in/{number}.pkl").write_bytes(pickle.dumps(OBJECTS[kind](values)))
    bundled, read_many = [], reader.read_many
    monkeypatch.setattr(tasks, "_MIN_TASK_BYTES", 4 << 20)
    monkeypatch.setattr(reader, "read_many", lambda *given: bundled.append(read_many(*given)) or bundled[-1])
    h5pack.convert("in", "fast.h5", **flags)
    assert len(bundled) > 1 and all(bundled)
    monkeypatch.setattr(reader, "read_many", lambda *_: None)
    h5pack.convert("in", "plain.h5", **flags)
    assert plain.exact(plain.read("fast.h5")) == plain.exact(plain.read("plain.h5"))
    with h5pack.open("fast.h5") as fast, h5pack.open("plain.h5") as slow:
        assert all(map(np.array_equal, fast.locate(slice(None)), slow.locate(slice(None))))
