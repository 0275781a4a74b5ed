"""Read random 64-cubes:  random_patches.py TOOL PATH CORNERS [SHARE SHARES]

It prints the seconds and CPU seconds after its imports, its peak memory, and a sum over the patches.
"""

import mmap
import sys
import time
from collections import deque
from itertools import islice

import numpy as np

SIDE, BATCH = 64, 8


def own_bytes():
    """The memory in use, without the pages of mapped files, which belong to the page cache."""
    with open("/proc/self/statm") as file:
        _, resident, shared, *_ = map(int, file.read().split())
    return (resident - shared) * mmap.PAGESIZE


def regions(corners):
    return [(row, *(slice(first, first + SIDE) for first in corner)) for row, *corner in corners.tolist()]


def by_h5pack(path, corners):
    """The corners are those of this epoch."""
    with h5pack.open(path) as store:
        batches = store.patches((SIDE,) * 3, stride=1).batches(BATCH, shuffle=True, epoch=0)
        yield from (batch["volume"] for batch in islice(batches, len(corners) // BATCH))


def by_h5py(path, corners):
    # Random patches seldom share a tile, and h5py is faster without a cache than with a large one.
    with h5py.File(path, rdcc_nbytes=0) as file:
        volumes = file["volume"]
        for start in range(0, len(corners), BATCH):
            batch = np.empty((BATCH, *[SIDE] * 3), volumes.dtype)
            for patch, region in zip(batch, regions(corners[start : start + BATCH]), strict=True):
                volumes.read_direct(patch, region)
            yield batch


def by_tensorstore(path, corners):
    volumes, waiting = tensorstore.open({"driver": "zarr", "kvstore": f"file://{path}/"}).result(), deque()
    for region in regions(corners):
        waiting.append(volumes[region].read())
        if len(waiting) > 2 * BATCH:
            yield waiting.popleft().result()[None]
    yield from (each.result()[None] for each in waiting)


tool, path, corners_path, *share = sys.argv[1:]
if tool == "h5pack":
    import h5pack
elif tool == "h5py":
    import h5py
    import hdf5plugin  # noqa: F401
else:
    import tensorstore
corners = np.load(corners_path)
corners = np.array_split(corners, int(share[1]))[int(share[0])] if share else corners
read = {"h5pack": by_h5pack, "h5py": by_h5py, "tensorstore": by_tensorstore}[tool]
list(read(path, corners[:BATCH]))  # which imports what a tool leaves until it is needed
began, cpu, total, peak = time.perf_counter(), time.process_time(), 0, 0
for number, batch in enumerate(read(path, corners)):
    total += int(batch[:, ::9, ::9, ::9].astype(np.int64).sum())
    peak = max(peak, own_bytes()) if number % 16 == 0 else peak
# One write, so that processes side by side do not mix their lines.
sys.stdout.write(f"{time.perf_counter() - began} {time.process_time() - cpu} {peak} {total}\n")
