"""Arrow files and streams give what the same table gives as Parquet."""

from pathlib import Path

import numpy as np
import pandas as pd
import plain
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import h5pack

TABLE = pa.table(
    {"x": [0.5, None, 2.5], "s": ["a", None, "a long string, not inline"], "l": [[1], [], [2, 3]]}
)


def stream(path):
    with pa.ipc.new_stream(path, TABLE.schema) as writer:
        writer.write_table(TABLE, max_chunksize=2)


def converted(source, **flags):
    h5pack.convert(source, "out.h5", overwrite=True, **flags)
    return plain.exact(plain.read("out.h5"))


@pytest.mark.parametrize("save", [stream, pl.DataFrame(TABLE).write_ipc, TABLE.to_pandas().to_feather])
def test_each_writer(save):
    Path("in").mkdir()
    save("in/t.arrow")
    pq.write_table(TABLE, "t.parquet")
    assert converted("in") == converted("t.parquet")


def test_a_large_batch_is_cut_and_keeps_pandas_index():
    frame = pd.DataFrame({"x": np.arange(1e6)}, pd.RangeIndex(0, 2_000_000, 2, name="id"))
    frame.to_feather("t.feather", chunksize=10**6)
    frame.to_parquet("t.parquet")
    assert converted("t.feather") == converted("t.parquet")


def test_a_file_that_is_cut_short_is_refused():
    TABLE.to_pandas().to_feather("t.feather")
    Path("t.feather").write_bytes(Path("t.feather").read_bytes()[:-20])
    with pytest.raises(h5pack.DataError, match=r"t\.feather"):
        converted("t.feather")


def test_a_stream_keeps_pandas_index():
    table = pa.table(pd.DataFrame({"x": [0.5, 1.5, 2.5]}, pd.RangeIndex(0, 6, 2, name="id")))
    with pa.ipc.new_stream("t.arrow", table.schema) as writer:
        writer.write_table(table, max_chunksize=2)
    pq.write_table(table, "t.parquet")
    assert converted("t.arrow") == converted("t.parquet")
