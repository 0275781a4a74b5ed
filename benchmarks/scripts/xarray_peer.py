"""Monthly netCDF files to HDF5 with xarray: xarray_peer.py FOLDER OUT [ahead].

It streams slabs of a few MB into an uncompressed dataset with no checksums, and checks nothing of the grid.
With ``ahead``, a thread reads and decodes the next slab while this one is written.
"""

import os
import sys
from concurrent.futures import ThreadPoolExecutor

import h5py
import xarray

SLAB_BYTES = 4 << 20


def slabs(folder):
    for name in sorted(os.listdir(folder)):
        with xarray.open_dataset(f"{folder}/{name}", engine="netcdf4", cache=False) as month:
            values, times = month["t2m"].variable, month["time"].values
            step = max(1, SLAB_BYTES * len(times) // values.nbytes)
            for start in range(0, len(times), step):
                yield {
                    "t2m": values[start : start + step].values,
                    "time": times[start : start + step].view("i8"),
                }


def ahead_of(items):
    with ThreadPoolExecutor(1) as pool:
        coming = pool.submit(next, items, None)
        while (item := coming.result()) is not None:
            coming = pool.submit(next, items, None)
            yield item


def main(folder, out, ahead=False):
    with h5py.File(out, "w", rdcc_nbytes=0) as file:
        start = 0
        for slab in ahead_of(slabs(folder)) if ahead else slabs(folder):
            for name, values in slab.items():
                if name not in file:
                    row = values.shape[1:]
                    chunks = (1, *row) if row else (4096,)
                    file.create_dataset(
                        name, (0, *row), values.dtype, maxshape=(None, *row), chunks=chunks, fill_time="never"
                    )
                file[name].resize(start + len(values), 0)
                file[name][start:] = values
            start += len(values)


if __name__ == "__main__":
    main(*sys.argv[1:])
