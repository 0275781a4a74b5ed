"""Train a segmenter on patches of scans that all differ in shape, and check it against NumPy.

Run it as `python examples/segment_volumes.py`.
"""

import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

import h5pack

CONVERT = "convert scans/ -o scans.h5 --ragged --attach mask=masks/ --access patches --compression blosc"
SIZE = (32, 32, 32)


def make_scans(folder):
    """A bright ball in noise, and its mask."""
    random = np.random.default_rng(0)
    for kind in ("scans", "masks"):
        (folder / kind).mkdir()
    for number in range(6):
        shape = random.integers(40, 64, 3)
        distance = np.linalg.norm(np.indices(shape).T - shape * random.uniform(0.4, 0.6, 3), axis=-1).T
        mask = distance < random.uniform(12, 16)
        np.save(folder / f"scans/case{number}.npy", (mask + random.normal(0, 0.5, shape)).astype("f4"))
        np.save(folder / f"masks/case{number}.npy", mask)


def features(patches):
    """For each voxel: its value, the mean of its six neighbours, and a constant."""
    around = sum(np.roll(patches, step, axis) for step in (-1, 1) for axis in (1, 2, 3)) / 6
    return np.stack([patches, around, np.ones_like(patches)], axis=-1)


def train(patches):
    """Logistic regression on each voxel."""
    weights = np.zeros(3, "f4")
    for epoch in range(3):
        for batch in patches.batches(4, shuffle=True, epoch=epoch):
            x, y = features(batch["data"]).reshape(-1, 3), batch["mask"].reshape(-1)
            weights -= 4 * x.T @ (1 / (1 + np.exp(-x @ weights)) - y) / len(y)
    return weights


def segment(scan, weights):
    """The mask of a store's only row, put together from its patches."""
    mask = np.zeros(scan["data"].shapes()[0], bool)
    for batch in scan.patches(SIZE).batches(4):
        for corner, found in zip(batch["corner"], features(batch["data"]) @ weights > 0, strict=True):
            mask[tuple(map(slice, corner, corner + SIZE))] = found
    return mask


def main():
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        make_scans(folder)
        subprocess.run([sys.executable, "-m", "h5pack", *CONVERT.split()], cwd=folder, check=True)
        with h5pack.open(folder / "scans.h5") as store:
            patches = store.select(slice(5)).patches(SIZE, stride=24)
            for number, patch in enumerate(patches):
                source = Path(patches.locate(number).source).name
                box = tuple(map(slice, patch["corner"], patch["corner"] + SIZE))
                assert np.array_equal(patch["data"], np.load(folder / "scans" / source)[box])
                assert np.array_equal(patch["mask"], np.load(folder / "masks" / source)[box])
            print(f"all {len(patches)} patches match their files")

            found, truth = segment(store.select([5]), train(patches)), np.load(folder / "masks/case5.npy")
            dice = 2 * (found & truth).sum() / (found.sum() + truth.sum())
            print(f"Dice score on a scan that it has not seen: {dice:.2f}")
            assert dice > 0.85


if __name__ == "__main__":
    main()
