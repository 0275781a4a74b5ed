"""Convert CIFAR-style batches: pickled dicts with bytes keys, in files without an extension.

Each batch holds flat images, a list of labels, a list of file names and the batch's own name. All but the
last have the same length, so every batch gives rows, and its name is repeated for each of them.
"""

import pickle
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

import h5pack

BATCHES, ROWS = 3, 500


def write_batches(folder: Path, images: np.ndarray, labels: np.ndarray) -> None:
    for number in range(BATCHES):
        rows = range(number * ROWS, (number + 1) * ROWS)
        batch = {
            b"batch_label": f"training batch {number + 1} of {BATCHES}".encode(),
            b"labels": labels[rows].tolist(),
            b"data": images[rows].reshape(ROWS, 3072),
            b"filenames": [f"image_{row}.png".encode() for row in rows],
        }
        (folder / f"data_batch_{number + 1}").write_bytes(pickle.dumps(batch, protocol=2))


def main() -> None:
    random = np.random.default_rng(0)
    images = random.integers(0, 256, (BATCHES * ROWS, 3, 32, 32), np.uint8)
    labels = random.integers(0, 10, BATCHES * ROWS)

    with tempfile.TemporaryDirectory() as folder:
        write_batches(Path(folder), images, labels)
        command = (
            "convert data_batch_* -o cifar.h5 --field x=data --field y=labels "
            "--shape x=3,32,32 --dtype y=uint8 --drop batch_label"
        )
        subprocess.run([sys.executable, "-m", "h5pack", *command.split()], cwd=folder, check=True)

        with h5pack.open(Path(folder, "cifar.h5")) as store:
            assert np.array_equal(store["x"][:], images)
            assert np.array_equal(store["y"][:], labels)
            assert store[ROWS]["filenames"] == f"image_{ROWS}.png"
            batch = next(iter(store.batches(64, shuffle=True, epoch=0)))
            print(f"a batch has x {batch['x'].dtype} {batch['x'].shape} and y {batch['y'].dtype}")


if __name__ == "__main__":
    main()
