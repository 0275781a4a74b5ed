"""--memory counts decoded bytes, however small the files are on disk."""

import gzip
import io
import os
import sys
from pathlib import Path

import numpy as np
import pytest
from shell import (
    H5PACK,
    run,
)

pytestmark = pytest.mark.posix("the peak is measured with getrusage")

MIB = 1 << 20


def peak_bytes(*arguments):
    """The peak memory of a conversion. A small process starts it, as a child inherits its parent's peak."""
    measure = (
        "import resource, subprocess, sys; subprocess.run(sys.argv[1:], check=True);"
        "print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)"
    )
    flags = ["-o", "out.h5", "--memory", "64M", "--workers", "2", "--compression", "blosc"]
    code, log = run(sys.executable, "-c", measure, *H5PACK, "convert", *arguments, *flags, timeout=120)
    assert code == 0, log
    return int(log.split()[-1]) * 1024


ALLOWED_BYTES = 64 * MIB + 250_000_000


def test_many_small_compressed_files_stay_within_memory():
    array, buffer = np.ones((1024, 1024)), io.BytesIO()
    np.save(buffer, array)
    packed = gzip.compress(buffer.getvalue())
    os.mkdir("shards")
    for number in range(80):
        Path(f"shards/{number}.npy.gz").write_bytes(packed)
    assert peak_bytes("shards") // MIB <= (ALLOWED_BYTES + array.nbytes) // MIB


def test_a_small_sparse_file_is_made_dense_within_memory():
    rows = 8000
    np.savez(
        "sparse.npz",
        format=b"csr",
        shape=[rows, 10_000],
        data=np.ones(rows * 20),
        indices=np.tile(np.arange(0, 10_000, 500, dtype=np.int32), rows),
        indptr=np.arange(rows + 1, dtype=np.int32) * 20,
    )
    assert peak_bytes("sparse.npz") // MIB <= ALLOWED_BYTES // MIB


def test_parquet_with_long_repeated_text_stays_within_memory():
    import pyarrow as pa
    import pyarrow.parquet as pq

    rows = 600_000
    text = pa.DictionaryArray.from_arrays(np.arange(rows, dtype=np.int32) % 2, ["a" * 1000, "b" * 1000])
    table = pa.table({"x": np.random.default_rng(0).random(rows), "text": text})
    pq.write_table(table, "a.parquet", store_schema=False)
    assert peak_bytes("a.parquet") // MIB <= ALLOWED_BYTES // MIB
