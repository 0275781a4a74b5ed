"""CSV to HDF5 as an expert would script it: csv_peer.py PEER SOURCE OUT [OPTIONS].

Each peer streams, is told every type, uses all cores and writes slabs with h5py, without checksums.
The last line printed is the time taken after the imports.
"""

import argparse
import gzip
import io
import mmap
import multiprocessing
import os
import time
from collections import deque
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from functools import partial
from importlib import import_module
from pathlib import Path

import h5py
import numpy as np

CORES = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
BLOCK_BYTES = 4 << 20
CHUNK_BYTES = 1 << 20
#: The columns of the mixed table that are not numbers.
TEXTS, TIME = ("city", "note"), "when"

# Worker processes hand arrays back through this, which is much faster than a pipe.
SLOTS, SLOT_BYTES = 2 * CORES + 1, 8 * BLOCK_BYTES
SHARED = mmap.mmap(-1, SLOTS * SLOT_BYTES)


def spans(files, header):
    """Each file as runs of whole lines."""
    for path in files:
        with open(path, "rb") as file:
            start, size = len(file.readline()) if header else 0, os.path.getsize(path)
            while start < size:
                file.seek(start + BLOCK_BYTES)
                end = min(size, start + BLOCK_BYTES + len(file.readline()))
                yield path, start, end
                start = end


def read_span(span):
    path, start, end = span
    with open(path, "rb", buffering=0) as file:
        return os.pread(file.fileno(), end - start, start)


def read_gzipped(path):
    """The rows under a header. libdeflate, given a whole file, is faster than isal or zlib."""
    from imagecodecs import gzip_decode

    data = gzip_decode(Path(path).read_bytes())
    return data[data.index(b"\n") + 1 :]


def read_joined(paths):
    return b"".join(Path(path).read_bytes() for path in paths)


def polars_schema(names):
    import polars as pl

    return {n: pl.String if n in TEXTS else pl.Datetime("us") if n == TIME else pl.Float64 for n in names}


def from_polars(frame):
    import polars as pl

    if TIME in frame.columns:
        return frame.to_arrow(compat_level=pl.CompatLevel.oldest())
    return frame.to_numpy(order="c")


def parse_polars(data, names):
    import polars as pl

    return from_polars(pl.read_csv(data, has_header=False, schema=polars_schema(names)))


def parse_pyarrow(data, names):
    import pyarrow as pa
    from pyarrow import csv

    types = {
        n: pa.string() if n in TEXTS else pa.timestamp("us") if n == TIME else pa.float64() for n in names
    }
    table = csv.read_csv(
        pa.BufferReader(data),
        csv.ReadOptions(column_names=names, use_threads=False, block_size=len(data) + 1),
        convert_options=csv.ConvertOptions(column_types=types),
    )
    return table if TIME in names else as_matrix(table)


def as_matrix(table):
    return np.asarray(table.combine_chunks().to_batches()[0].to_tensor())


def parse_pandas(data, names):
    import pandas as pd
    import pyarrow as pa

    if TIME not in names:
        return pd.read_csv(io.BytesIO(data), header=None, dtype=np.float64, na_filter=False).to_numpy()
    types = {name: str if name in TEXTS else np.float64 for name in names if name != TIME}
    frame = pd.read_csv(io.BytesIO(data), names=names, dtype=types, parse_dates=[TIME], date_format="ISO8601")
    return pa.Table.from_pandas(frame.astype({TIME: "datetime64[us]"}))


def parse_loadtxt(data, names):
    return np.loadtxt(data.decode("latin-1").splitlines(), delimiter=",", comments=None, ndmin=2)


def load_each(paths):
    return np.concatenate([np.loadtxt(path, delimiter=",", comments=None, ndmin=2) for path in paths])


def parse_task(parse, read, names, task):
    return parse(read(task), names)


def in_order(pool, work, tasks):
    waiting = deque()
    with pool:
        for task in tasks:
            waiting.append(pool.submit(work, task))
            if len(waiting) == SLOTS:
                yield waiting.popleft().result()
        yield from (future.result() for future in waiting)


def into_slot(work, numbered):
    result = work(numbered[1])
    if not isinstance(result, np.ndarray):
        return result
    offset = numbered[0] % SLOTS * SLOT_BYTES
    np.ndarray(result.shape, np.float64, SHARED, offset)[:] = result
    return result.shape, offset


def in_processes(work, tasks):
    pool = ProcessPoolExecutor(CORES, multiprocessing.get_context("fork"))
    for result in in_order(pool, partial(into_slot, work), enumerate(tasks)):
        yield np.ndarray(result[0], np.float64, SHARED, result[1]) if isinstance(result, tuple) else result


def read_blocks(peer, files, names, options):
    """Arrays or, for the mixed table, Arrow tables."""
    if peer == "polars-scan":
        import polars as pl

        scan = pl.scan_csv(files, has_header=options.header, schema=polars_schema(names))
        return map(from_polars, scan.collect_batches())
    if options.stack:
        step = options.stack * 4
        read, tasks = read_joined, [files[i : i + step] for i in range(0, len(files), step)]
        if peer.startswith("loadtxt"):
            return map(load_each, tasks) if peer == "loadtxt-single" else in_processes(load_each, tasks)
    elif files[0].endswith(".gz"):
        read, tasks = read_gzipped, files
    else:
        read, tasks = read_span, spans(files, options.header)
    parse = {
        "polars": parse_polars,
        "pyarrow": parse_pyarrow,
        "pandas": parse_pandas,
        "loadtxt": parse_loadtxt,
    }
    work = partial(parse_task, parse[peer], read, names)
    if peer in ("polars", "pyarrow"):  # they release the GIL
        return in_order(ThreadPoolExecutor(CORES), work, tasks)
    return in_processes(work, tasks)


def extend(file, name, values):
    if name not in file:
        shape = values.shape[1:]
        chunks = (max(1, CHUNK_BYTES // values[:1].nbytes), *shape)
        file.create_dataset(name, (0, *shape), values.dtype, maxshape=(None, *shape), chunks=chunks)
    dataset = file[name]
    start = len(dataset)
    dataset.resize(start + len(values), 0)
    dataset[start:] = values


def write_table(file, table):
    """Text goes in as Arrow's own bytes and offsets, which is far faster than HDF5's strings."""
    import pyarrow as pa

    extend(file, "data", as_matrix(table.drop_columns([*TEXTS, TIME])))
    extend(file, TIME, np.from_dlpack(table[TIME].combine_chunks().view(pa.int64())))
    for name in TEXTS:
        text = table[name].combine_chunks().cast(pa.large_string())
        offsets = np.frombuffer(text.buffers()[1], np.int64)[text.offset :][: len(text) + 1]
        held = len(file.get(f"{name}/values", ()))
        extend(file, f"{name}/offsets", (offsets + (held - offsets[0]))[bool(held) :])
        extend(file, f"{name}/values", np.frombuffer(text.buffers()[2], np.uint8)[offsets[0] : offsets[-1]])


def write_slabs(peer, files, names, options):
    file_rows = Path(files[0]).read_bytes().count(b"\n") if options.stack else 0
    with h5py.File(options.out, "w", rdcc_nbytes=0) as file:  # without a cache, slabs are not copied
        for block in read_blocks(peer, files, names, options):
            if not isinstance(block, np.ndarray):
                write_table(file, block)
            elif options.stack:
                extend(file, "data", block.reshape(-1, options.stack, file_rows, len(names)))
            else:
                extend(file, "data", block)


def write_hdfstore(files, options):
    import pandas as pd

    with pd.HDFStore(options.out, "w") as store:
        for path in files:
            for frame in pd.read_csv(path, header=0 if options.header else None, chunksize=200_000):
                store.append("data", frame, index=False)


def main():
    parser = argparse.ArgumentParser()
    for name in ("peer", "source", "out"):
        parser.add_argument(name)
    parser.add_argument("--header", action="store_true")
    parser.add_argument("--stack", type=int, default=0, help="files to a sample")
    parser.add_argument("--fsync", action="store_true")
    options = parser.parse_args()
    modules = {"polars": ["polars"], "pyarrow": ["pyarrow.csv"], "pandas": ["pandas"], "loadtxt": []}
    first = next(os.scandir(options.source)).path
    with (gzip.open if first.endswith(".gz") else open)(first, "rt") as file:
        cells = file.readline().rstrip("\n").split(",")
    names = cells if options.header else [f"c{i}" for i in range(len(cells))]
    for module in modules.get(options.peer.partition("-")[0], ["pandas", "tables"]):
        import_module(module)
    if TIME in names:
        import_module("pyarrow.compute")

    began = time.perf_counter()
    files = [os.path.join(options.source, name) for name in sorted(os.listdir(options.source))]
    if options.peer == "hdfstore":
        write_hdfstore(files, options)
    else:
        write_slabs(options.peer, files, names, options)
    if options.fsync:
        os.fsync(os.open(options.out, os.O_RDONLY))
    print(time.perf_counter() - began)


if __name__ == "__main__":
    main()
