"""Feed h5pack.Writer spectrogram patches one at a time: write_patches.py ROWS OUT."""

import sys

import numpy as np

import h5pack


def main(rows, out):
    steps = np.random.default_rng(0).integers(-1, 2, (60, 44, 257))
    patch = steps.cumsum(axis=2).astype(np.float32)
    with h5pack.Writer(out, compression="blosc") as writer:
        for row in range(int(rows)):
            writer.append({"x": patch + row % 7, "y": row})


if __name__ == "__main__":
    main(*sys.argv[1:])
