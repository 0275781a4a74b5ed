"""Pickled arrays or DataFrames of one shape to HDF5: shard_peer.py FOLDER OUT [ahead].

It takes every short cut that h5py offers: one contiguous dataset, made at its full size, with no checksums,
written in slabs. With ``ahead``, a thread loads the next slab while this one is written.
"""

import os
import pickle
import sys
from concurrent.futures import ThreadPoolExecutor

import h5py
import numpy as np

SLAB_BYTES = 2 << 20


def load(path):
    with open(path, "rb") as file:
        return pickle.load(file)


def load_small(path, size):
    descriptor = os.open(path, os.O_RDONLY)
    data = os.read(descriptor, size)
    os.close(descriptor)
    return pickle.loads(data)


def load_slab(paths):
    if len(paths) == 1:
        return np.atleast_2d(np.ascontiguousarray(load(paths[0])))
    size = 2 * os.path.getsize(paths[0])
    return np.array([load_small(path, size) for path in paths])


def loaded_ahead(batches):
    with ThreadPoolExecutor(1) as pool:
        coming = pool.submit(load_slab, batches[0])
        for batch in batches[1:]:
            slab, coming = coming.result(), pool.submit(load_slab, batch)
            yield slab
        yield coming.result()


def main(folder, out, ahead=False):
    paths = [f"{folder}/{name}" for name in sorted(os.listdir(folder))]
    first = np.asarray(load(paths[0])) if os.path.getsize(paths[0]) < SLAB_BYTES else None
    step = SLAB_BYTES // first.nbytes if first is not None and first.ndim == 1 else 1
    batches = [paths[start : start + step] for start in range(0, len(paths), step)]
    with h5py.File(out, "w") as file:
        data, start = None, 0
        for slab in loaded_ahead(batches) if ahead else map(load_slab, batches):
            if data is None:
                rows = len(paths) * len(slab) // len(batches[0])
                data = file.create_dataset("data", (rows, slab.shape[1]), slab.dtype)
            data[start : start + len(slab)] = slab
            start += len(slab)


if __name__ == "__main__":
    main(*sys.argv[1:])
