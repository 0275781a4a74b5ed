"""Handing rows on: `h5pack export`, `to_arrow` and the Arrow stream."""

import datetime as dt
import os
import subprocess
import sys
from pathlib import Path

import duckdb
import fsspec
import h5py
import numpy as np
import pandas as pd
import plain
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import h5pack
from h5pack.reading import arrow
from h5pack.reports import export

ORDERS = [
    {"qty": 3.0, "price": 0.5, "id": 7, "day": dt.date(2025, 3, 1), "shop": "b", "note": "é", "seen": [1, 2]},
    {"qty": None, "price": 1.5, "id": 2**62, "day": None, "shop": None, "note": None, "seen": []},
    {"qty": 5.0, "price": None, "id": 9, "day": dt.date(1969, 1, 2), "shop": "a", "note": "x", "seen": [3]},
]


@pytest.fixture
def orders():
    pq.write_table(pa.Table.from_pylist(ORDERS), "orders.parquet")
    h5pack.convert("orders.parquet", "s.h5", field={"id": "id"}, categories={"shop": ["a", "unused", "b"]})
    with h5pack.open("s.h5") as store:
        yield store


def write(rows, **options):
    with h5pack.Writer("s.h5", overwrite=True, **options) as writer:
        writer.extend(rows)
    return h5pack.open("s.h5")


def load(path):
    return pq.read_table(path) if path.endswith(".parquet") else pa.ipc.open_file(path).read_all()


def test_to_arrow(orders):
    table = orders.to_arrow()
    table.validate(full=True)
    assert table.to_pylist() == ORDERS
    assert table["shop"].chunk(0).dictionary.to_pylist() == ["a", "unused", "b"]
    assert orders.to_arrow([2, 0]).to_pylist() == [ORDERS[2], ORDERS[0]]
    assert orders.to_arrow(slice(0)).schema == table.schema


def test_polars_pandas_and_duckdb_get_types_and_missing_values(orders):
    frame = pl.DataFrame(orders)
    assert frame.to_dicts() == ORDERS
    assert frame.dtypes[2:] == [pl.Int64, pl.Date, pl.Categorical, pl.String, pl.List(pl.Int64)]
    assert duckdb.sql("select * from orders").fetchall() == [tuple(row.values()) for row in ORDERS]
    assert duckdb.sql("select count(qty), avg(price), count(shop) from orders").fetchall() == [(2, 1.0, 2)]
    frame = pa.table(orders.select([0, 1])).to_pandas()
    assert isinstance(frame["shop"].dtype, pd.CategoricalDtype)
    assert frame.columns[frame.isna().any()].tolist() == ["qty", "day", "shop", "note"]


def test_a_stream_reads_nothing_until_it_is_asked_and_then_starts_afresh(monkeypatch):
    store, read, batch = write({"n": np.arange(2_000_000)}), [], arrow.ArrowRows.batch
    monkeypatch.setattr(arrow.ArrowRows, "batch", lambda self, rows: read.append(rows) or batch(self, rows))
    first, second = (pa.RecordBatchReader.from_stream(store) for _ in range(2))
    assert read == []
    assert len(first.read_next_batch()) < 1_000_000 and len(read) == 1
    assert np.array_equal(second.read_all()["n"], np.arange(2_000_000))


def test_types_that_arrow_or_duckdb_lack_become_the_nearest():
    store = write(
        {
            "half": np.float16([0.1]),
            "z": np.complex64([1 + 2j]),
            "hour": np.array([5], "M8[h]"),
            "wait": np.array([2], "m8[D]"),
            "image": np.arange(4, dtype="u1").reshape(1, 2, 2),
            "flags": [[True, False]],
        }
    )
    hour, image = dt.datetime(1970, 1, 1, 5), ((0, 1), (2, 3))
    row = (float(np.float16(0.1)), (1.0, 2.0), hour, dt.timedelta(2), image, (True, False))
    assert duckdb.from_arrow(pa.table(store)).fetchall() == [row]


def test_windows_and_records():
    windows = write({"v": [0.5, np.nan, 2.5], "k": ["a", "b", "a"]}, dtype={"k": "category"}).windows(
        2, stride=1
    )
    assert windows.to_arrow().to_pydict() == {
        "v": [[0.5, None], [None, 2.5]],
        "k_0": ["a", "b"],
        "k_1": ["b", "a"],
    }
    with h5py.File("r.h5", "w") as file:
        file["r"] = np.array([(1, b"ab"), (2, b"")], [("i", ">i4"), ("s", "S2")])
    assert h5pack.open("r.h5").to_arrow().to_pydict() == {"i": [1, 2], "s": ["ab", None]}


@pytest.mark.parametrize(
    ("values", "problem"),
    [(["ok", "caf\udce9"], "is not UTF-8"), (np.array([0, 2**40], "M8[D]"), "does not fit date32")],
)
def test_what_arrow_cannot_hold_is_an_error_and_leaves_the_old_file(values, problem):
    with h5py.File("s.h5", "w") as file:
        if isinstance(values, list):
            file["v"] = np.array([each.encode(errors="surrogateescape") for each in values])
        else:
            file["v"] = values.astype(h5py.opaque_dtype(values.dtype))
    Path("out.arrow").write_text("old")
    with pytest.raises(h5pack.DataError, match=f"column 'v': .* {problem}.*--fields"):
        h5pack.export(h5pack.open("s.h5"), "out.arrow", overwrite=True)
    assert (sorted(os.listdir()), Path("out.arrow").read_text()) == (["out.arrow", "s.h5"], "old")


@pytest.mark.parametrize("out", ["out.parquet", "out.arrow"])
def test_the_command(cli, orders, out):
    assert cli("export", "s.h5", "-o", out).stderr == f"{out}: 3 rows of 6 fields\n"
    assert load(out).to_pylist() == ORDERS
    assert (pl.read_parquet if "parquet" in out else pl.read_ipc)(out).to_dicts() == ORDERS
    assert "exists; --overwrite replaces it" in cli("export", "s.h5", "-o", out, code=1).stderr
    cli("export", "s.h5", "-o", out, "--overwrite", "--fields", "shop,id", "--rows", "-1:")
    assert load(out).to_pylist() == [{"shop": "a", "id": 9}]


def test_duckdb_reads_the_parquet(orders):
    h5pack.export(orders, "out.parquet")
    assert duckdb.sql("from 'out.parquet'").fetchall() == [tuple(row.values()) for row in ORDERS]


def test_many_row_groups_keep_their_order(monkeypatch):
    for module in (arrow, export):
        monkeypatch.setattr(module, "MIB", 1024)
        monkeypatch.setattr(module, "KIB", 1)
    monkeypatch.setattr(export, "Scheduler", lambda memory, real=export.Scheduler: real(3))
    store = write(plain.make_rows(3000), **plain.KINDS)
    h5pack.export(store, "out.parquet")
    assert pq.ParquetFile("out.parquet").num_row_groups > 3
    assert load("out.parquet").to_pylist() == store.to_arrow().to_pylist()


def test_only_columns_that_repeat_get_a_dictionary():
    counts = np.arange(3000).reshape(1000, 3)
    h5pack.export(write({"id": counts[:, 0], "few": counts[:, 0] % 3, "lists": counts % 3}), "out.parquet")
    group = pq.read_metadata("out.parquet").row_group(0)
    assert [group.column(n).has_dictionary_page for n in range(3)] == [False, True, True]


@pytest.mark.parametrize(
    "link", [os.link, pytest.param(os.symlink, marks=pytest.mark.posix("symbolic links need a privilege"))]
)
@pytest.mark.parametrize("name", ["out.parquet", "out.parquet.partial"])
def test_it_never_writes_over_its_input(orders, link, name):
    link("s.h5", name)
    before = Path("s.h5").read_bytes()
    with pytest.raises(h5pack.StoreError, match="both the input and the output"):
        h5pack.export(h5pack.open(name), "out.parquet", overwrite=True)
    assert Path(name).read_bytes() == before


def test_outputs_that_cannot_be_written(orders):
    os.mkdir("folder.parquet")
    for out, problem in [
        ("out.csv", "must end in .parquet or .arrow"),
        ("absent/out.arrow", "its folder does not exist"),
        ("folder.parquet", "not a regular file"),
    ]:
        with pytest.raises(h5pack.H5packError, match=problem):
            h5pack.export(orders, out, overwrite=True)


@pytest.mark.parametrize("out", ["out.parquet", "out.arrow"])
@pytest.mark.posix("it limits the size of files")
def test_a_full_disk_leaves_nothing(out):
    import resource

    write({"v": np.random.default_rng(0).random(100_000)})
    done = subprocess.run(
        [sys.executable, "-B", "-m", "h5pack", "export", "s.h5", "-o", out],
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000)),
        capture_output=True,
        text=True,
    )
    assert done.stderr == f"h5pack: error: {out} cannot be written: File too large\n"
    assert os.listdir() == ["s.h5"]


def test_a_url_is_uploaded_whole(orders):
    url = f"memory://{Path.cwd().name}/out.parquet"
    h5pack.export(orders, url)
    with fsspec.open(url) as file:
        assert pq.read_table(file).to_pylist() == ORDERS
    with pytest.raises(h5pack.StoreError, match="exists"):
        h5pack.export(orders, url)
    assert sorted(os.listdir()) == ["orders.parquet", "s.h5"]


def described(path):
    with h5pack.open(path) as store:
        names = {name: store[name].categories for name in store.fields}
    return plain.manifest(path)["fields"], names, plain.exact(plain.read(path))


@pytest.mark.parametrize("out", ["out.parquet", "out.arrow"])
def test_a_table_converts_back_to_the_same_store(out):
    Path("a.csv").write_text(
        "x,y,p0,p1,q0,q1,q2,q3,one,label,a/b,shop,seen,when\n"
        '0.5,,1,2,1,2,3,4,9007199254740993,1,é,b,"[""u""]",2025-03-01 10:00:01\n'
        '1.5,2,3,4,5,6,7,8,7,0,,,"[""v"", null]",\n',
        "utf-8",
    )
    fields = {"y": "label", "p": "p0,p1", "q": "q*"}
    types = ["float32", "p=float16", "q=uint8", "seen=category"]
    flags = {"shape": {"q": (2, 2)}, "categories": {"shop": ["a", "unused", "b"]}}
    h5pack.convert("a.csv", "s.h5", field=fields, dtype=types, **flags)
    h5pack.export(h5pack.open("s.h5"), out)
    h5pack.convert(out, "back.h5")
    assert described("back.h5") == described("s.h5")

    h5pack.convert(out, "other.h5", field={"first": "p0"}, drop="x")
    assert h5pack.open("other.h5")["p"].columns == ["p1"]


@pytest.mark.parametrize("out", ["out.parquet", "out.arrow"])
def test_arrays_of_every_kind_convert_back(monkeypatch, out):
    monkeypatch.setattr(arrow, "MIB", 64)
    monkeypatch.setattr(arrow, "KIB", 1)
    rows = plain.make_rows(40) | {
        "z": np.arange(40) * np.complex64(1 + 2j),
        "zs": np.ones((40, 3)) * 1j,
        "ok": np.arange(40) % 2 == 0,
        "wait": np.arange(40).astype("m8[D]"),
        "even": [np.ones(2, "u2")] * 40,
    }
    h5pack.export(write(rows, dtype={"label": "category"}, ragged=["path", "even"]), out)
    h5pack.convert(out, "back.h5")
    assert described("back.h5") == described("s.h5")


def test_convert_does_not_write_hdf5_under_the_name_of_parquet(cli, orders):
    assert (
        "`h5pack export train.h5 -o train.parquet`"
        in cli("convert", "s.h5", "-o", "o.parquet", code=2).stderr
    )
    assert not os.path.exists("o.parquet")


def test_a_very_wide_field_stays_one_column_and_keeps_its_names():
    names = [f"gene{n}" for n in range(10_001)]
    Path("a.csv").write_text(",".join(names) + "\n" + ",".join(["0.5"] * len(names)) + "\n")
    h5pack.convert("a.csv", "s.h5")
    h5pack.export(h5pack.open("s.h5"), "out.parquet")
    h5pack.convert("out.parquet", "back.h5")
    assert load("out.parquet").column_names == ["data"] and described("back.h5") == described("s.h5")


def test_exported_columns_serve_as_labels(orders):
    h5pack.export(h5pack.open("s.h5", fields=["id", "data"]), "labels.parquet")
    Path("9.csv").write_text("v\n0.5\n")
    h5pack.convert("9.csv", "out.h5", labels="labels.parquet")
    assert h5pack.open("out.h5")["qty"][:].tolist() == [5]
