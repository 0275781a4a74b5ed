"""Each format as a file: recognised, streamed, stored under every codec, and refused when damaged."""

import gzip
import json
import tracemalloc
import zipfile
from pathlib import Path

import h5py
import numpy as np
import pandas as pd
import plain
import pytest
from objects import dump, pack, refusal, same, tables

from h5pack.files import seeking
from h5pack.formats import npy
from h5pack.formats.objects import lazy

GRID = np.random.default_rng(0).normal(size=(300, 7))


def save_hdf5(path):
    with h5py.File(path, "w") as file:
        file["data"] = GRID


WRITERS = {
    "a.pkl": lambda path: dump(GRID, path),
    "a.npy": lambda path: np.save(path, GRID),
    "a.npz": lambda path: np.savez_compressed(path, data=GRID),
    "a.joblib": lambda path: pytest.importorskip("joblib").dump(GRID, path),
    "a.pt": lambda path: (torch := pytest.importorskip("torch")).save(torch.tensor(GRID), path),
    "a.parquet": lambda path: pd.DataFrame(GRID, columns=list("abcdefg")).to_parquet(path),
    "a.jsonl": lambda path: Path(path).write_text(
        "\n".join(json.dumps(dict(zip("abcdefg", row, strict=True))) for row in GRID.tolist())
    ),
    "a.h5": save_hdf5,
}


@pytest.fixture(params=WRITERS)
def path(request):
    WRITERS[request.param](request.param)
    return Path(request.param)


@pytest.mark.parametrize("codec", plain.CODECS)
def test_every_format_by_every_codec(path, codec):
    same(pack(path, compression=codec), data=GRID)


def test_content_tells_the_format(path):
    Path("packed.gz").write_bytes(gzip.compress(path.read_bytes()))
    with zipfile.ZipFile("all.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.write(path)
    for twin in ("packed.gz", "all.zip", path.rename("wrong.csv")):
        same(pack(twin), data=GRID)


@pytest.mark.parametrize("path", ["a.pkl", "a.npz", "a.parquet", "a.h5"], indirect=True)
def test_formats_through_a_pipe(path, cli):
    cli("convert", "-", "-o", "out.h5", stdin=path.read_bytes())
    same(plain.read("out.h5"), data=GRID)


def test_a_truncated_file_is_named(path):
    data = path.read_bytes()
    for length in (len(data) // 2, len(data) - 30):
        path.write_bytes(data[:length])
        refusal(path)


def test_a_zip_of_npy_files_holds_shards():
    np.save("a.npy", GRID)
    with zipfile.ZipFile("shards.zip", "w") as archive:
        archive.write("a.npy", "1.npy")
        archive.write("a.npy", "2.npy")
    same(pack("shards.zip"), data=np.concatenate([GRID, GRID]))


@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize("kind", ["npy", "npy.gz", "npz"])
def test_large_arrays_are_streamed(order, kind, monkeypatch):
    for module in (npy, seeking, lazy):
        monkeypatch.setattr(module, "SPOOL_BYTES", 3 << 20)
    array = np.arange(8_000_000, dtype=">i4").reshape(20_000, 20, 20).copy(order)
    if kind == "npz":
        np.savez("a.npz", data=array, y=np.arange(20_000))
    else:
        with gzip.open("a.npy.gz", "wb", 0) if kind == "npy.gz" else open("a.npy", "wb") as file:
            np.save(file, array)
            np.save(file, array[:1])
    expected, done = np.concatenate([array, array[:1]]), 0
    tracemalloc.start()
    try:
        for table in tables(f"a.{kind}"):
            assert np.array_equal(table.column(0), expected[done : done + table.rows])
            done += table.rows
        assert tracemalloc.get_traced_memory()[1] < 0.6 * array.nbytes
    finally:
        tracemalloc.stop()
    assert done == 20_000 + (kind != "npz")


def test_a_flipped_bit_in_a_streamed_npz_member_is_caught():
    np.savez("a.npz", x=np.zeros((1000, 1000)))
    data = bytearray(Path("a.npz").read_bytes())
    data[len(data) // 2] ^= 1
    Path("a.npz").write_bytes(data)
    assert "CRC" in refusal("a.npz")
