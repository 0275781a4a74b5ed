"""Damaged files, and files that change while they are open. No read may return wrong numbers."""

import os
import pickle
import subprocess
import sys
from pathlib import Path

import h5py
import numpy as np
import pytest

import h5pack
from h5pack.storage.read import handle, memory

X = np.random.default_rng(0).integers(1, 99, (20_000, 8)).astype("f4")


def write(path="a.h5", x=X, **options):
    with h5pack.Writer(path, chunk_rows=400, **options) as writer:
        writer.extend({"x": x})


def chunk_at(row, dataset="x"):
    with h5py.File("a.h5") as file:
        return file[dataset].id.get_chunk_info_by_coord((row, 0)[: file[dataset].ndim])


def overwrite(address, data):
    with open("a.h5", "r+b") as file:
        file.seek(address)
        file.write(data)


@pytest.mark.parametrize("compression", ["none", "blosc", "gzip"])
@pytest.mark.parametrize("harm", ["flipped", "zeroed"])
@pytest.mark.parametrize("kept_bytes", [0, 1 << 25])
def test_a_damaged_chunk_names_file_field_and_rows(compression, harm, kept_bytes, monkeypatch):
    monkeypatch.setattr(memory, "_KEPT_BYTES", kept_bytes)
    write(compression=compression)
    chunk = chunk_at(800)
    middle = chunk.byte_offset + chunk.size // 2
    if harm == "flipped":
        overwrite(middle, bytes([Path("a.h5").read_bytes()[middle] ^ 4]))
    else:
        overwrite(chunk.byte_offset, bytes(chunk.size))
    store = h5pack.open("a.h5")
    reads = [
        lambda: store[[5, 1000]],
        lambda: store[1000],
        lambda: store[:],
        lambda: store[1199:1201],
        lambda: store.windows(10, stride=10)[[80]],
        lambda: list(store.batches(500, shuffle=True, epoch=0)),
        lambda: list(store.batches(500, shuffle="blocks", epoch=0)),
    ]
    for read in reads * 2:
        with pytest.raises(
            h5pack.StoreError, match=r"a\.h5 is damaged: field 'x', rows 800 to 1199: "
        ) as caught:
            read()
    assert str(pickle.loads(pickle.dumps(caught.value))) == str(caught.value)
    assert np.array_equal(store["x"][[799, 1200]], X[[799, 1200]])


def test_zeros_that_were_written_are_not_damage():
    x = X.copy()
    x[400:1200] = 0
    write(x=x)
    chunk = chunk_at(2000)
    with h5pack.open("a.h5") as store:
        assert np.array_equal(store["x"][::-1], x[::-1])
    overwrite(chunk.byte_offset, bytes(chunk.size))
    with pytest.raises(h5pack.StoreError, match=r"zeroed.*verify=False"):
        h5pack.open("a.h5")[2000]
    assert not h5pack.open("a.h5", verify=False)["x"][2000].any()


def test_a_missing_chunk_is_damage():
    write()
    with h5py.File("a.h5", "a") as file:
        file["x"].resize(19_600, axis=0)
        file["x"].resize(20_000, axis=0)
    with pytest.raises(h5pack.StoreError, match="rows 19600 to 19999: a chunk is missing"):
        h5pack.open("a.h5")[[0, -1]]


def test_damaged_text_is_placed_by_row():
    with h5pack.Writer("a.h5") as writer:
        writer.extend({"t": ["x" * 1000] * 200})
    overwrite(chunk_at(65_536, "t/values").byte_offset, b"y")
    with pytest.raises(h5pack.StoreError, match="field 't', rows 65 to 131: a chunk fails its checksum"):
        h5pack.open("a.h5")[:]


@pytest.mark.posix("Windows cannot cut a mapped file short")
def test_a_file_cut_short_is_an_error_not_a_crash():
    write()
    store = h5pack.open("a.h5")
    store[::50]
    os.truncate("a.h5", 100_000)
    with pytest.raises(h5pack.StoreError, match="cut short"):
        store[[-1]]
    with pytest.raises(h5pack.StoreError, match="cut short"):
        h5pack.open("a.h5")


@pytest.mark.posix("Windows cannot replace an open file")
def test_an_open_store_outlives_its_replacement_and_copies_notice():
    write()
    store = h5pack.open("a.h5")
    copy = pickle.loads(pickle.dumps(store))
    write(x=X + 1, overwrite=True)
    assert np.array_equal(store["x"][::-7], X[::-7])
    assert store.locate(5).row == 5
    with pytest.raises(h5pack.StoreError, match="replaced"):
        copy[0]


def test_an_open_store_keeps_appends_away_until_it_is_closed():
    write()
    with h5pack.open("a.h5") as store:
        windows = store.windows(2, stride=1)
        windows[[3]]
        with pytest.raises(h5pack.StoreError):
            write(append=True)
    write(append=True)
    assert len(h5pack.open("a.h5")) == 40_000
    with pytest.raises(h5pack.UsageError, match="closed"):
        windows[0]


def test_any_change_is_noticed():
    write()
    store = h5pack.open("a.h5")
    store[0]
    os.utime("a.h5", ns=(1, 1))
    with pytest.raises(h5pack.StoreError, match="changed"):
        store[0]


def test_a_cold_batch_is_asked_for_at_once_and_a_warm_one_is_not(monkeypatch):
    write()
    asked = []
    monkeypatch.setattr(handle.OpenFile, "request", lambda _, addresses, sizes: asked.append(sizes.tolist()))
    store, rows = h5pack.open("a.h5", verify=False), np.arange(0, 20_000, 1000)
    store[rows]
    assert asked[-1] == [32] * 20
    for _ in range(40):
        asked.clear()
        store[rows]
    assert not asked


FUZZ = """
import os, re, numpy as np, h5pack
from h5pack.storage.read import memory
memory._KEPT_BYTES = 0
x = h5pack.open("a.h5")["x"][:]
whole = open("a.h5", "rb").read()
nodes = [match.start() for match in re.finditer(b"TREE\\x01", whole)]
nodes = [at for at in nodes if whole[at + 6] > 1]
if os.name == "posix":
    import resource
    resource.setrlimit(resource.RLIMIT_DATA, (2 << 30, 2 << 30))
    resource.setrlimit(resource.RLIMIT_CPU, (60, 60))
random, refused = np.random.default_rng(0), 0
with open("a.h5", "r+b", buffering=0) as file:
    for _ in range(120):
        node = int(random.choice(nodes))
        at = node + int(random.integers(8 if random.random() < 0.2 else 24 + 40 * whole[node + 6]))
        new = bytes([whole[at] ^ 1 << int(random.integers(8))])
        if random.random() < 0.2:  # a child that is another node, or the node itself
            at = node + 56 + 40 * int(random.integers(2))
            new = int(random.choice(nodes)).to_bytes(8, "little")
        file.seek(at), file.write(new)
        try:
            with h5pack.open("a.h5") as store:
                rows = random.integers(len(x), size=300)
                assert np.array_equal(store["x"][rows], x[rows]), at
        except h5pack.StoreError:
            refused += 1
        file.seek(at), file.write(whole[at : at + len(new)])
assert refused > 60, refused
"""


@pytest.mark.parametrize("compression", ["none", "gzip"])
def test_a_damaged_index_is_refused_or_harmless(compression):
    write(x=np.arange(480_000, dtype="u4").reshape(-1, 8), compression=compression)
    environment = {**os.environ, "OPENBLAS_NUM_THREADS": "1"}
    done = subprocess.run([sys.executable, "-c", FUZZ], capture_output=True, text=True, env=environment)
    assert done.returncode == 0, done.stderr
