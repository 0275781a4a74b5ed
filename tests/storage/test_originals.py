"""Sync and merge copy compressed chunks that keep their rows, and give the store that encoding would."""

import itertools
import os
from pathlib import Path

import h5py
import hdf5plugin  # noqa: F401
import numpy as np
import pytest

import h5pack
from h5pack import system
from h5pack.ingest import stores
from h5pack.storage.write import arrays
from h5pack.storage.write.originals import Original

times = itertools.count(10**9)


def save(name, values):
    os.makedirs("in", exist_ok=True)
    np.save(f"in/{name}.npy", values)
    os.utime(f"in/{name}.npy", (0, next(times)))


def noise(rng, rows, shape, dtype="f4"):
    return rng.integers(0, 99, (rows, *shape)).astype(dtype)


def assert_holds_sources(path):
    expected = np.concatenate([np.load(each) for each in sorted(Path("in").iterdir())])
    with h5pack.open(path) as store:
        assert np.array_equal(store["data"][:], expected)
    with h5py.File(path) as file:
        assert file["data"][:].astype(expected.dtype).tobytes() == expected.tobytes()


@pytest.fixture
def copied(monkeypatch):
    """The number of rows in each run of chunks that was taken from an original."""
    counts, read = [], Original.read

    def counting(self, rows, *rest):
        encoded = read(self, rows, *rest)
        counts.append(len(rows) if encoded else 0)
        return encoded

    monkeypatch.setattr(Original, "read", counting)
    return counts


@pytest.mark.parametrize("compression", ["gzip", "blosc"])
@pytest.mark.parametrize(("shape", "rows"), [((5,), 4000), ((5000,), 6), ((270_001,), 2), ((), 9000)])
def test_syncs_give_the_rows_of_the_sources(shape, rows, compression, copied, monkeypatch):
    monkeypatch.setattr(stores, "_COPY_BYTES", 50_000)
    monkeypatch.setattr(arrays, "_MIN_SLAB_BYTES", 30_000)
    rng = np.random.default_rng(rows)
    for name in "abcdef":
        save(name, noise(rng, rows, shape))
    for _ in range(7):
        h5pack.convert("in", "out.h5", sync=True, compression=compression, concat=True)
        assert_holds_sources("out.h5")
        for name in rng.choice(list("abcdef"), 2):
            save(name, noise(rng, rng.choice([rows, rows, rows + 1]), shape))
    assert sum(copied) > 6 * rows


@pytest.mark.parametrize("dtype", ["f4", "?", "M8[s]"])
def test_a_merge_has_the_same_bytes_with_and_without_copying(dtype, copied, monkeypatch):
    for name in "ab":
        save(
            name,
            noise(np.random.default_rng(0), 700, (20_000,), "i8").astype(dtype)[:: 1 + 3 * (dtype != "?")],
        )
    parts = [f"{name}.h5" for name in "ab"]
    for name, part in zip("ab", parts, strict=True):
        h5pack.convert(f"in/{name}.npy", part, compression="blosc")
    rows = h5pack.merge(parts, "copied.h5")["rows"]
    assert sum(copied) == rows
    assert_holds_sources("copied.h5")
    monkeypatch.setattr(Original, "read", lambda *_: None)
    h5pack.merge(parts, "encoded.h5")
    assert Path("copied.h5").read_bytes() == Path("encoded.h5").read_bytes()


@pytest.mark.parametrize(
    "change", [{"compression": "gzip:6"}, {"checksum": False}, {"chunk_rows": 2}, {"dtype": "float64"}]
)
def test_chunks_of_another_encoding_are_not_copied(change, copied):
    rng = np.random.default_rng(0)
    for name, flags in {"a": change, "b": {}}.items():
        save(name, noise(rng, 64, (5000,)))
        h5pack.convert(f"in/{name}.npy", f"{name}.h5", **{"compression": "gzip", **flags})
    h5pack.merge(["a.h5", "b.h5"], "out.h5")
    assert sum(copied) == 64
    with h5pack.open("out.h5") as store:
        assert np.array_equal(store["data"][:], np.concatenate([np.load(f"in/{name}.npy") for name in "ab"]))


def test_values_that_were_changed_on_the_way_are_encoded(copied):
    """Seconds and milliseconds are both stored as int64, in chunks that look alike."""
    save("a", noise(np.random.default_rng(0), 64, (5000,), "i8").astype("M8[s]"))
    save("b", np.load("in/a.npy").astype("M8[ms]"))
    for name in "ab":
        h5pack.convert(f"in/{name}.npy", f"{name}.h5", compression="gzip")
    h5pack.merge(["a.h5", "b.h5"], "out.h5")
    assert_holds_sources("out.h5")
    assert sum(copied) == 64


def test_a_damaged_chunk_is_not_copied():
    save("a", noise(np.random.default_rng(0), 64, (5000,)))
    h5pack.convert("in", "a.h5", compression="gzip")
    with h5py.File("a.h5") as file:
        address = file["data"].id.get_chunk_info(30).byte_offset
    with open("a.h5", "r+b") as file:
        system.write_at(file.fileno(), b"damage", address + 100)
    with pytest.raises(h5pack.StoreError, match="rows 30 to 30"):
        h5pack.merge(["a.h5"], "out.h5")
    assert not Path("out.h5").exists()
