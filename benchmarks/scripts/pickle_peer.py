"""Pickled rows to HDF5 with well-tuned h5py: pickle_peer.py CODEC FOLDER COUNT OUT.

Row-aligned chunks, a large cache, 2-D slabs and byte shuffle. It prints the time taken after the imports.
"""

import pickle
import sys
import time
from pathlib import Path

import h5py
import hdf5plugin
import numpy as np

SLAB_ROWS = 8
FILTERS = {
    "none": {},
    "blosc": dict(hdf5plugin.Blosc("lz4", 5, hdf5plugin.Blosc.SHUFFLE)),
    "gzip": {"compression": "gzip", "shuffle": True},
}


def load(path):
    with open(path, "rb") as file:
        return pickle.load(file)


def main(codec, folder, count, out):
    began = time.perf_counter()
    paths = sorted(Path(folder).iterdir())[: int(count)]
    width = len(load(paths[0]))
    slab = np.empty((SLAB_ROWS, width))
    with h5py.File(out, "w", rdcc_nbytes=64 << 20, rdcc_nslots=10007) as file:
        data = file.create_dataset(
            "data", (len(paths), width), "f8", chunks=(1, width // 2), **FILTERS[codec]
        )
        for start in range(0, len(paths), SLAB_ROWS):
            batch = paths[start : start + SLAB_ROWS]
            for row, path in enumerate(batch):
                slab[row] = load(path)
            data[start : start + len(batch)] = slab[: len(batch)]
    print(time.perf_counter() - began)


if __name__ == "__main__":
    main(*sys.argv[1:])
