"""Random windows from (3, T) signals in nested groups, with labels that depend on group and offset.

Run it as `python examples/signal_windows.py`.
"""

import tempfile
from pathlib import Path

import h5py
import numpy as np

import h5pack

WINDOW = 1000


def make_file(path):
    """Noise that grows louder at some point. Returns that point for each group."""
    random, onsets = np.random.default_rng(0), {}
    with h5py.File(path, "w") as file:
        for site, day, run in np.ndindex(3, 4, 2):
            name = f"site{site}/day{day}/run{run}"
            signal = random.standard_normal((3, random.integers(20_000, 60_000)), np.float32)
            onsets[name] = int(random.integers(5, 15)) * WINDOW
            signal[:, onsets[name] :] *= 2
            file[f"{name}/data"] = signal
            file[f"{name}/calibration"] = np.eye(3)
    return onsets


def main():
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "sig.h5")
        onsets = make_file(path)
        with h5pack.open(path, group="*/*/*", fields=["data"], axis=1) as store, h5py.File(path) as file:
            windows = store.windows(WINDOW, stride=WINDOW)
            print(windows)
            seen = 0
            for batch, rows in windows.batches(64, shuffle=True, epoch=0, with_index=True):
                x = batch["data"].transpose(0, 2, 1)  # (batch, channel, time), as a convolution wants
                groups, offsets = windows.locate(rows)
                labels = offsets >= [onsets[group] for group in groups]

                assert np.array_equal(x[0], file[groups[0]]["data"][:, offsets[0] : offsets[0] + WINDOW])
                assert np.array_equal(x.std(axis=(1, 2)) > 1.5, labels)
                seen += len(x)
            assert seen == len(windows)
            print(f"all {seen} windows match their labels")


if __name__ == "__main__":
    main()
