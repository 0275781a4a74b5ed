"""Spectrogram patches that would not fit in memory, written and read in flat memory, in two ways.

A row is 60 overlapping patches of 44 frames by 257 frequencies: 2.7 MB. The first store holds every row.
The second holds each spectrogram once, and reads the same rows as windows of windows.

Run it as `python examples/bigger_than_ram.py [ROWS]`. 16813 rows make a store of 46 GB, under TMPDIR.
"""

import argparse
import sys
import tempfile
from pathlib import Path

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

import h5pack

PATCHES, FRAMES, FREQUENCIES, HOP = 60, 44, 257, 4
ROWS_PER_RECORDING = 4


def recordings(rows):
    """Stands in for loading sound files: a name, a spectrogram and a label for each."""
    for number, first in enumerate(range(0, rows, ROWS_PER_RECORDING)):
        patches = min(ROWS_PER_RECORDING, rows - first) * PATCHES
        shape = ((patches - 1) * HOP + FRAMES, FREQUENCIES)
        yield f"call{number}.wav", np.random.default_rng(number).random(shape, np.float32), number % 10


def write_patches(path, rows):
    with h5pack.Writer(path, memory="128M") as writer:
        for name, spectrogram, label in recordings(rows):
            patches = sliding_window_view(spectrogram, (FRAMES, FREQUENCIES))[::HOP, 0]
            for first in range(0, len(patches), PATCHES):
                writer.append({"x": patches[first : first + PATCHES], "y": label}, source=name)


def write_spectrograms(path, rows):
    with h5pack.Writer(path, memory="128M") as writer:
        for name, spectrogram, label in recordings(rows):
            writer.extend({"x": spectrogram, "y": np.full(len(spectrogram), label)}, source=name)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("rows", nargs="?", type=int, default=40)
    rows = parser.parse_args().rows
    with tempfile.TemporaryDirectory() as folder:
        large, small = Path(folder, "patches.h5"), Path(folder, "spectrograms.h5")
        write_patches(large, rows)
        write_spectrograms(small, rows)
        print(f"every row stored: {large.stat().st_size / 1e6:,.0f} MB")
        print(f"each spectrogram once: {small.stat().st_size / 1e6:,.0f} MB")
        if sys.platform == "linux":
            import resource

            peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
            print(f"peak memory while writing: {peak / 1e6:,.0f} MB")

        with h5pack.open(large) as stored, h5pack.open(small) as frames:
            windows = frames.windows(FRAMES, stride=HOP, last="y").windows(PATCHES, stride=PATCHES, last="y")
            assert stored["x"].shape == windows["x"].shape == (rows, PATCHES, FRAMES, FREQUENCIES)
            epochs = (store.batches(4, shuffle=True, epoch=0) for store in (stored, windows))
            for one, other in zip(*epochs, strict=True):
                assert np.array_equal(one["x"], other["x"]) and np.array_equal(one["y"], other["y"])
        print(f"both give the same {rows} rows of {PATCHES, FRAMES, FREQUENCIES}")


if __name__ == "__main__":
    main()
