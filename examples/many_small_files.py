"""Samples of 48 CSV files each, scaled file by file, with labels in another file.

From a shell, with `scale` in prep.py:

    h5pack convert csv/ -o train.h5 --sample-key 'exp(\\d+)_' --labels labels.csv --transform prep.py:scale
"""

import tempfile
from pathlib import Path

import numpy as np

import h5pack

SAMPLES, FILES, ROWS, COLUMNS = 12, 48, 32, 3


def scale(fields, path):
    data = fields["data"]
    low, high = data.min(axis=0), data.max(axis=0)
    return {"data": (data - low) / (high - low)}


with tempfile.TemporaryDirectory() as name:
    folder = Path(name)
    (folder / "csv").mkdir()
    readings = np.random.default_rng(0).normal(size=(SAMPLES, FILES, ROWS, COLUMNS))
    for sample, file in np.ndindex(SAMPLES, FILES):
        np.savetxt(folder / "csv" / f"exp{sample}_{file}.csv", readings[sample, file], delimiter=",")
    (folder / "labels.csv").write_text("exp,y\n" + "".join(f"{n},{n % 3}\n" for n in range(SAMPLES)))

    h5pack.convert(
        folder / "csv",
        folder / "train.h5",
        sample_key=r"exp(\d+)_",
        labels=folder / "labels.csv",
        transform=scale,
    )

    with h5pack.open(folder / "train.h5") as store:
        assert store["data"].shape == (SAMPLES, FILES, ROWS, COLUMNS)
        assert np.array_equal(store["data"][10][47], scale({"data": readings[10, 47]}, "")["data"])
        assert store["y"][:].tolist() == [n % 3 for n in range(SAMPLES)]
        print(store)
