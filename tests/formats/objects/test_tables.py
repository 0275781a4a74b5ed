"""DataFrames, structured arrays, records and Parquet files as tables."""

import datetime
import decimal
import json
from pathlib import Path

import numpy as np
import pandas as pd
import plain
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from objects import columns, dump, pack, refusal, same, tables

import h5pack
from h5pack.formats.arrow import code_text, from_arrow
from h5pack.formats.objects.values import as_values
from h5pack.formats.rules import Trait
from h5pack.formats.table import BLOCK_BYTES
from h5pack.schema import Coded, Text

RECORDS = [{"a": 1, "b": 0.5, "name": "é", "ok": True}, {"a": 2, "b": 1.5, "name": "", "ok": False}]


def as_parquet(frame, path="in.parquet"):
    frame.to_parquet(path)
    return path


def as_jsonl(records, path="in.jsonl"):
    Path(path).write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


frame_files = pytest.mark.parametrize("save", [dump, as_parquet])
record_files = pytest.mark.parametrize("save", [dump, as_jsonl])


@pytest.mark.parametrize(
    "make",
    [
        lambda: dump(pd.DataFrame(RECORDS)),
        lambda: dump(pd.DataFrame(RECORDS).convert_dtypes(), protocol=2),
        lambda: dump(pd.DataFrame(RECORDS).convert_dtypes(dtype_backend="pyarrow"), protocol=5),
        lambda: dump(pd.DataFrame(RECORDS).astype(object)),
        lambda: dump(pd.DataFrame(RECORDS).to_records(index=False)),
        lambda: dump(RECORDS),
        lambda: as_parquet(pd.DataFrame(RECORDS)),
        lambda: as_jsonl(RECORDS),
    ],
    ids=["frame", "nullable", "arrow", "objects", "structured", "records", "parquet", "jsonl"],
)
def test_every_kind_of_table_gives_the_same_store(make):
    same(pack(make()), data=np.array([[1, 0.5, 1], [2, 1.5, 0]]), name=["é", ""])
    assert columns() == ["a", "b", "ok"]


def test_a_structured_npy_with_nested_and_array_fields():
    dtype = [("n", ">i2"), ("at", [("x", "u1"), ("y", "u1")]), ("v", "f4", 2), ("s", "U3")]
    np.save("a.npy", np.array([(1, (2, 3), (4, 5), "é")], dtype))
    same(pack("a.npy"), data=np.array([[1, 2, 3]], np.int16), v=np.array([[4, 5]], np.float32), s=["é"])
    assert columns() == ["n", "at.x", "at.y"]


def test_a_series_is_a_table():
    series = pd.Series([1.0, 2.0], pd.date_range("2020", periods=2, name="day", unit="s"), name="price")
    same(
        pack(dump(series)), data=np.array([[1.0], [2.0]]), day=np.array(["2020-01-01", "2020-01-02"], "M8[s]")
    )
    assert columns() == ["price"]


@frame_files
@pytest.mark.parametrize(
    ("index", "fields"),
    [
        (pd.RangeIndex(100, 102), {}),
        (pd.Index([7, 3]), {"index": np.array([7, 3])}),
        (pd.RangeIndex(0, 4, 2), {"index": np.array([0, 2])}),
        (pd.RangeIndex(2, name="id"), {"id": np.arange(2)}),
        (pd.Index(["p", "q"]), {"index": ["p", "q"]}),
        (
            pd.MultiIndex.from_arrays([[1, 1], ["p", "q"]], names=["k", None]),
            {"k": np.array([1, 1]), "level_1": ["p", "q"]},
        ),
    ],
)
def test_an_index_is_kept_unless_it_is_a_plain_range(save, index, fields):
    same(pack(save(pd.DataFrame({"a": [0.5, 1.5]}, index))), data=np.array([[0.5], [1.5]]), **fields)


@frame_files
def test_a_plain_range_is_kept_when_another_shard_has_labels(save):
    ranged, labelled = (
        save(pd.DataFrame({"a": [0.5]}), "a"),
        save(pd.DataFrame({"a": [1.5] * 3}, [9, 4, 5]), "b"),
    )
    same(pack([ranged, labelled]), data=np.array([[0.5], [1.5], [1.5], [1.5]]), index=np.array([0, 9, 4, 5]))
    same(pack([labelled, ranged]), data=np.array([[1.5], [1.5], [1.5], [0.5]]), index=np.array([9, 4, 5, 0]))


@frame_files
def test_every_column_type(save):
    frame = pd.DataFrame(
        {
            "gaps": pd.array([1, None], "Int32"),
            "maybe": pd.array([None, True], "boolean"),
            "big": [2**60 + 1, 0],
            "big_gaps": pd.array([2**60 + 1, None], "Int64"),
            "kind": pd.Categorical(["z", None], ["a", "z"]),
            "when": pd.to_datetime(["2020-01-01 01:00", None]).as_unit("ms").tz_localize("Europe/Paris"),
            "took": pd.to_timedelta([1, None], "s").as_unit("ms"),
            "day": [datetime.date(2020, 1, 2), None],
            "cost": [decimal.Decimal("1.25"), None],
            "even": [[1, 2], [3, 4]],
            "uneven": [[1.5], []],
            "blob": [b"\xff", b"\0\x01"],
        }
    )
    same(
        pack(save(frame)),
        data=np.array([[1, np.nan, 1.25], [np.nan, 1, np.nan]]),
        big=np.array([2**60 + 1, 0]),
        big_gaps=[str(2**60 + 1), ""],
        kind=["z", ""],
        when=np.array(["2020-01-01", "NaT"], "M8[ms]"),
        took=np.array([1000, "NaT"], "m8[ms]"),
        day=np.array(["2020-01-02", "NaT"], "M8[D]"),
        even=np.array([[1, 2], [3, 4]]),
        uneven=[np.array([1.5]), np.array([])],
        blob=[np.array([255], np.uint8), np.array([0, 1], np.uint8)],
    )


def test_column_types_that_only_pandas_has():
    frame = pd.DataFrame(
        {
            "sparse": pd.arrays.SparseArray([0.0, 2.0], fill_value=0.0),
            "month": pd.period_range("2020-01", periods=2, freq="M"),
            "bin": pd.IntervalIndex.from_breaks([0, 1, 2]),
            "stamp": np.array([pd.Timestamp("2020"), pd.NaT], object),
            "image": [np.eye(2), np.eye(2)],
        }
    )
    rows = pack(dump(frame))
    assert rows.pop("month").astype("M8[M]").astype(str).tolist() == ["2020-01", "2020-02"]
    assert rows.pop("stamp").astype("M8[Y]").astype(str).tolist() == ["2020", "NaT"]
    same(rows, data=np.array([[0.0], [2.0]]), bin=["(0, 1]", "(1, 2]"], image=np.stack([np.eye(2)] * 2))


def test_labels_become_unique_names():
    pack(dump(pd.DataFrame([[1, 2, 3]], columns=[0, "a", "a"])))
    assert columns() == ["0", "a", "a_2"]
    pack(dump(pd.DataFrame([[1, 2]], columns=pd.MultiIndex.from_tuples([("a", "min"), ("b", "")]))))
    assert columns() == ["a.min", "b"]


def test_a_wide_frame_is_one_grid():
    grid = np.random.default_rng(0).random((2, 50_000), np.float32)
    [table] = tables(dump(pd.DataFrame(grid).assign(name=["a", "b"])))
    assert list(table.others) == [50_000] and np.array_equal(table.grid, grid)
    assert set(table.traits.tolist()) == {Trait.FLOAT, Trait.TEXT}


@frame_files
def test_a_column_that_is_empty_in_one_shard(save):
    empty = save(pd.DataFrame({"n": [1], "s": [np.nan], "v": [None]}), "a")
    full = save(pd.DataFrame({"s": ["x"], "n": [2], "v": [[1, 2]]}), "b")
    same(pack([empty, full]), data=np.array([[1], [2]]), s=["", "x"], v=[np.array([], int), np.array([1, 2])])


@frame_files
def test_a_stacked_table_is_one_row(save):
    grid = np.random.default_rng(0).random((200_000, 3))
    same(pack(save(pd.DataFrame(grid, columns=list("abc"))), stack=True), data=grid[None])


def test_a_frame_and_series_in_a_tuple():
    frame = pd.DataFrame({"a": [1, 2], "b": [0.5, 1.5]})
    same(pack(dump((frame, pd.Series(["p", "q"])))), x=np.array([[1, 0.5], [2, 1.5]]), y=["p", "q"])
    assert columns("x") == ["a", "b"]


def test_a_cell_that_cannot_be_stored_can_be_dropped():
    path = dump(pd.DataFrame({"a": [1], "junk": [{1, 2}]}))
    assert "column 'junk'" in refusal(path)
    same(pack(path, drop="junk"), data=np.array([[1]]))


@pytest.mark.parametrize("save", [dump, as_jsonl, lambda rows: as_parquet(pd.DataFrame(rows))])
def test_nested_keys_join_and_lists_of_text_become_json(save):
    rows = [{"at": {"x": 1, "y": 2}, "tags": ["é", "b"]}, {"at": None, "tags": []}]
    path = save(rows)
    with pytest.warns(h5pack.H5packWarning, match="'tags'"):
        same(pack(path), data=np.array([[1, 2], [np.nan, np.nan]]), tags=['["é", "b"]', "[]"])
    assert columns() == ["at.x", "at.y"]


@record_files
def test_records_may_lack_keys_and_add_them(save):
    files = [save([{"a": 1}], "1"), save([{"s": "x", "b": 2}], "2"), save([{"a": 3}], "3")]
    same(pack(files), data=np.array([[1, np.nan], [np.nan, 2], [3, np.nan]]), s=["", "x", ""])


def test_parquet_is_read_in_batches():
    grid = np.random.default_rng(0).random((BLOCK_BYTES // 6, 2))
    pq.write_table(pa.table({"a": grid[:, 0], "b": grid[:, 1]}), "a.parquet", row_group_size=BLOCK_BYTES // 7)
    assert max(table.grid.nbytes for table in tables("a.parquet")) <= BLOCK_BYTES
    same(pack("a.parquet"), data=grid)


def test_parquet_tensors_and_nested_lists():
    cube = np.arange(12, dtype=np.float32).reshape(2, 3, 2)
    table = {"tensor": pa.FixedShapeTensorArray.from_numpy_ndarray(cube), "lists": cube.tolist()}
    pq.write_table(pa.table(table), "a.parquet")
    same(pack("a.parquet"), tensor=cube, lists=cube.astype(float))


@pytest.mark.parametrize(
    ("cells", "kind"),
    [
        ([True, None, False], pa.bool_()),
        ([1, None, -3], pa.int64()),
        ([1.5, None, 2.0], pa.float64()),
        (["a", None, "é"], pa.string()),
        (["a", None, "é"], pa.large_string()),
        ([[1], None, [2, 3]], pa.list_(pa.int64())),
        ([[1, 2], None, [3, 4]], pa.list_(pa.int64(), 2)),
        ([datetime.date(2020, 1, 1), None, datetime.date(1960, 1, 1)], pa.date32()),
    ],
)
def test_arrow_buffers_agree_with_python_objects(cells, kind):
    array = pa.array(cells * 5, kind)[4:14]
    direct, slow = from_arrow(array, "x"), as_values(array.to_pylist(), "x")
    assert type(direct) is type(slow)
    if hasattr(slow, "offsets"):
        direct, slow = direct.tolist(), slow.tolist()
    same({"x": direct}, x=slow)


@pytest.mark.parametrize("words", [[], [""], ["b", "", "é", "b", "a\0"]])
def test_arrow_codes_text_as_python_does(words):
    fast, slow = code_text(Text.of(words)), Coded.of(words)
    assert (fast.codes.tolist(), fast.names) == (slow.codes.tolist(), slow.names)


@pytest.mark.parametrize(
    "rows",
    [
        pd.DataFrame({"u": [0.5, 1.5], "s": ["a", "b"], "c": pd.Categorical(["x", None])}, index=[5, 9]),
        {"y": np.arange(2), "obs": {"state": np.eye(2), "speed": [0.5, 1.5]}, "name": "run"},
        [{"n": 1, "s": "a"}, {"n": 2, "s": "b"}],
        (np.eye(3, 2), np.arange(3)),
        np.ones(2, [("a", "f4"), ("b", "i2")]),
        {f"k{n}": {"n": n} for n in range(150)},
        pd.Series([1.5, 2.5], ["p", "q"], name="v"),
        {"x": pd.DataFrame({"a": [1, 2], "b": [3, 4]}, ["p", "q"])},
        [(np.eye(2), 0), (np.eye(2), 1)],
    ],
    ids=["frame", "nested", "records", "pair", "structured", "keyed", "series", "inner frame", "pairs"],
)
def test_a_writer_stores_what_convert_stores_of_the_pickle(rows):
    with h5pack.Writer("written.h5") as writer:
        writer.extend(rows)
    same(plain.read("written.h5"), **pack(dump(rows)))
    assert plain.manifest("written.h5")["fields"] == plain.manifest("out.h5")["fields"]


def test_a_writer_refuses_columns_in_another_order():
    frame = pd.DataFrame({"a": [1], "b": [2]})
    with h5pack.Writer("written.h5") as writer:
        writer.extend({"x": frame})
        with pytest.raises(h5pack.DataError, match="columns 'b', 'a' here"):
            writer.extend({"x": frame[["b", "a"]]})


@pytest.mark.parametrize("word", ["<NA>", "#DIV/0!", " NaT", b"NaN", b""])
def test_the_words_that_are_missing_in_csv_are_missing_among_numbers(word):
    same(pack(dump([{"a": 1}, {"a": word}])), data=np.array([[1], [np.nan]]))


def reverse_columns(fields, path):
    return {**fields, "data": fields["data"][:, ::-1]}


def test_a_transform_keeps_categories_and_leaves_no_wrong_column_names():
    frame = pd.DataFrame({"u": [1.0, 2], "v": [3.0, 4], "bird": pd.Categorical(["owl", None])})
    same(pack(dump(frame), transform=reverse_columns), data=np.array([[3.0, 1], [4, 2]]), bird=["owl", ""])
    with h5pack.open("out.h5") as store:
        assert list(store["data"].columns or []) in ([], ["v", "u"])
        assert list(store["bird"].categories) == ["owl"]
