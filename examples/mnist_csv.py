"""An MNIST-style CSV, with a label column and 784 pixel columns, becomes images and labels."""

import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

import h5pack

with tempfile.TemporaryDirectory() as folder:
    random = np.random.default_rng(0)
    labels, images = random.integers(0, 10, 500), random.integers(0, 256, (500, 28, 28))
    header = ",".join(["label", *(f"pixel{n}" for n in range(784))])
    table = np.column_stack([labels, images.reshape(500, -1)])
    np.savetxt(Path(folder, "train.csv"), table, "%d", ",", header=header, comments="")

    command = "convert train.csv -o train.h5 --field x=pixel* --field y=label --shape x=28,28 --dtype x=uint8"
    subprocess.run([sys.executable, "-m", "h5pack", *command.split()], cwd=folder, check=True)

    with h5pack.open(Path(folder, "train.h5")) as store:
        rows = store[:]
        assert rows["x"].dtype == np.uint8 and np.array_equal(rows["x"], images)
        assert np.array_equal(rows["y"], labels)
        print(store)
