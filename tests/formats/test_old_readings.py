"""Sources that join a store of h5pack 1.0 are read as 1.0 read them, with a warning.

Each group of ``data/old-readings.h5.gz`` was made by 1.0.0 from the file that `WRITERS` writes for it:
``h5pack convert FILE -o old-readings.h5 --to-group KIND``, with ``--from-group df`` for ``frame``.
"""

import gzip
from pathlib import Path

import h5py
import numpy as np
import pandas as pd
import plain
import pytest

import h5pack


def write_hdf5(path, attributes, **datasets):
    with h5py.File(path, "w") as file:
        file.update(datasets)
        file["x"].attrs.update(attributes)


def write_partition(path):
    Path(path, "year=2023").mkdir(parents=True)
    pd.DataFrame({"u": [0.5, 1.5]}).to_parquet(f"{path}/year=2023/0.parquet")


def write_sparse(path):
    with open(path, "wb") as file:
        np.savez(file, x_data=[1.5, 2.5], x_indices=[0, 2], x_indptr=[0, 1, 2], x_shape=[2, 3])


STORES = Path(__file__).parent.parent / "data/old-readings.h5.gz"
GRID = np.arange(6, dtype="i2").reshape(2, 3)
MONTHS = pd.DataFrame({"month": pd.period_range("2020-01", periods=2, freq="M")})
ARFF = "@relation r\n@attribute a real\n@attribute b real\n@data\n" + "1,2\n" * 9

# For each kind, what writes a source, and a word of the warning.
WRITERS = {
    "groups": (lambda path: write_hdf5(path, {}, x=GRID, **{"obs/state": GRID}), "obs.state"),
    "matlab": (lambda path: write_hdf5(path, {"MATLAB_class": "int16"}, x=GRID), "MATLAB"),
    "packed": (lambda path: write_hdf5(path, {"scale_factor": 0.5}, x=GRID), "scale_factor"),
    "frame": (lambda path: pd.DataFrame(GRID[:, :2]).to_hdf(path, key="df"), "pandas"),
    "periods": (MONTHS.to_parquet, "month"),
    "partitions": (write_partition, "year"),
    "sparse": (write_sparse, "sparse"),
    "arff": (lambda path: Path(path).write_text(ARFF), "arff"),
    "libsvm": (lambda path: Path(path).write_text("1 1:0.5 2:1\n0 1:3 2:4\n"), "libsvm"),
}


@pytest.mark.parametrize("kind", WRITERS)
def test_append_and_like_give_the_rows_that_version_1_gave(kind):
    flags = {}
    if kind == "frame":
        pytest.importorskip("tables")
        flags = {"from_group": "df"}
    write, word = WRITERS[kind]
    write("new")
    Path("old.h5").write_bytes(gzip.decompress(STORES.read_bytes()))
    old = plain.read("old.h5", kind)
    count = len(next(iter(old.values())))

    with pytest.warns(h5pack.H5packWarning, match=word):
        h5pack.convert("new", "like.h5", like=f"old.h5:{kind}", **flags)
    assert plain.exact(plain.read("like.h5")) == plain.exact(old)
    with pytest.warns(h5pack.H5packWarning, match=word):
        h5pack.convert("new", "old.h5", to_group=kind, append=True, **flags)
    assert plain.exact(plain.cut(plain.read("old.h5", kind), count, None)) == plain.exact(old)
