"""Read a cold file with one reader until its epoch or its time ends, and print what that gave as JSON.

Rows are uint32, and each starts with its number. Imports are not timed; opening the file is.
"""

import argparse
import importlib
import json
import mmap
import multiprocessing
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from pathlib import Path

import h5py
import numpy as np

import h5pack

SHUFFLES = {"rows": True, "blocks": "blocks", "none": False}
# The peers wait for each read, so they get this many threads or processes.
WORKERS = 16


def read_h5pack(options, deadline):
    store = h5pack.open(options.path, group=options.group)
    chosen = range(len(store))
    if options.reader == "view":
        chosen = np.flatnonzero(np.random.default_rng(0).random(len(store)) < 0.8)
        store = store.select(chosen)
    settings = {"shuffle": SHUFFLES[options.shuffle], "rank": options.rank, "world_size": options.ranks}
    if options.reader == "loader":
        batches = h5pack.torch.loader(store, options.batch_rows, with_index=True, **settings)
    else:
        batches = store.batches(options.batch_rows, epoch=0, with_index=True, **settings)
    rows = 0
    for count, (batch, numbers) in enumerate(batches):
        rows += len(numbers)
        if count % 64 == 0 and options.check:
            assert batch["x"][0][0] == chosen[int(numbers[0])]
        if time.perf_counter() > deadline:
            break
    return rows


def take_batches(read, options, deadline, seed):
    """How many rows ``read`` gives in time, for random batches in ascending order."""
    rng, rows = np.random.default_rng(seed), 0
    while not rows or time.perf_counter() < deadline:
        numbers = np.unique(rng.integers(options.rows, size=options.batch_rows))
        assert len(read(numbers)) == len(numbers)
        rows += len(numbers)
    return rows


def on_threads(read, options, deadline):
    with ThreadPoolExecutor(WORKERS) as threads:
        return sum(threads.map(lambda seed: take_batches(read, options, deadline, seed), range(WORKERS)))


def read_memmap(options, deadline):
    """With no readahead but for the batch's own rows, which are all asked for at once."""
    with h5py.File(options.path) as file:
        offset = file["x"].id.get_offset()
    array = np.memmap(options.path, np.uint32, "r", offset, (options.rows, options.width))
    mapping, size = array.base, 4 * options.width
    mapping.madvise(mmap.MADV_RANDOM)

    def read(numbers):
        for start in (offset % mmap.ALLOCATIONGRANULARITY + numbers * size).tolist():
            for at in range(start - start % mmap.PAGESIZE, start + size, 128 << 10):  # Linux caps each
                mapping.madvise(mmap.MADV_WILLNEED, at, min(128 << 10, start + size - at))
        return array.take(numbers, axis=0)

    return on_threads(read, options, deadline)


def take_with_h5py(options, deadline, seed):
    """From a contiguous dataset by the low-level calls, with no buffer that would read more than a row."""
    access = h5py.h5p.create(h5py.h5p.FILE_ACCESS)
    access.set_sieve_buf_size(0)
    dataset = h5py.h5d.open(h5py.h5f.open(options.path.encode(), h5py.h5f.ACC_RDONLY, access), b"x")
    space, width = dataset.get_space(), options.width

    def read(numbers):
        out = np.empty((len(numbers), width), np.uint32)
        space.select_none()
        for number in numbers.tolist():
            space.select_hyperslab((number * width,), (1,), None, (width,), h5py.h5s.SELECT_OR)
        dataset.read(h5py.h5s.create_simple((out.size,)), space, out)
        return out

    return take_batches(read, options, deadline, seed)


def read_h5py(options, deadline):
    """In processes, as h5py holds one lock. They need not send their batches anywhere."""
    with ProcessPoolExecutor(WORKERS, multiprocessing.get_context("fork")) as processes:
        return sum(processes.map(take_with_h5py, [options] * WORKERS, [deadline] * WORKERS, range(WORKERS)))


def read_lance(options, deadline):
    import lance

    table = lance.dataset(options.path)
    return on_threads(lambda numbers: table.take(numbers).column(0), options, deadline)


# Each reader, and what it imports.
READERS = {
    "batches": (read_h5pack, "h5pack.reading.opening"),
    "view": (read_h5pack, "h5pack.reading.opening"),
    "loader": (read_h5pack, "h5pack.torch"),
    "np.memmap": (read_memmap, "numpy"),
    "h5py": (read_h5py, "h5py"),
    "Lance": (read_lance, "lance"),
}


def bytes_from_disk():
    return int(Path("/proc/self/io").read_text().split("read_bytes: ")[1].split()[0])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("reader", choices=READERS)
    parser.add_argument("path")
    parser.add_argument("--seconds", type=float, default=0, help="with 0, only the first batch")
    parser.add_argument("--batch-rows", type=int, required=True)
    parser.add_argument("--shuffle", choices=SHUFFLES, default="rows")
    parser.add_argument("--group")
    parser.add_argument("--rank", type=int, default=0)
    parser.add_argument("--ranks", type=int, default=1)
    parser.add_argument("--rows", type=int, help="for the peers")
    parser.add_argument("--width", type=int, help="values in a row, for the peers")
    parser.add_argument("--no-check", dest="check", action="store_false", help="the rows are all zeros")
    options = parser.parse_args()
    read, module = READERS[options.reader]
    importlib.import_module(module)

    before, began = bytes_from_disk(), time.perf_counter()
    rows = read(options, began + options.seconds)
    seconds = time.perf_counter() - began
    line = json.dumps({"rows": rows, "seconds": seconds, "bytes": bytes_from_disk() - before})
    print(f"{line}\n", end="", flush=True)  # in one write, as ranks share the pipe


if __name__ == "__main__":
    main()
