"""Choosing, typing, shaping and stacking fields."""

import pickle
from pathlib import Path

import numpy as np
import pandas as pd
import plain
import pytest
from numpy.testing import assert_array_equal

import h5pack
from h5pack import DataError, UsageError

TABLE = "id,a1,a2,b,name,day,ok\n1,0.5,1.5,7,x,2020-01-01,true\n2,2.5,3.5,8,y,2020-01-02,false\n"


def convert(sources, **flags):
    h5pack.convert(sources, "out.h5", overwrite=True, **flags)
    return plain.read("out.h5")


def columns(name):
    return next(field["columns"] for field in plain.manifest("out.h5")["fields"] if field["name"] == name)


def dump(path, *objects):
    Path(path).write_bytes(b"".join(map(pickle.dumps, objects)))


@pytest.fixture
def table():
    Path("t.csv").write_text(TABLE)
    return "t.csv"


def test_numbers_share_data_and_other_columns_are_fields(table):
    rows = convert(table)
    assert list(rows) == ["data", "name", "day"]
    assert rows["data"].tolist() == [[1, 0.5, 1.5, 7, 1], [2, 2.5, 3.5, 8, 0]]
    assert columns("data") == ["id", "a1", "a2", "b", "ok"]


@pytest.mark.parametrize(
    ("spec", "expected"),
    [
        ("a*", ["a1", "a2"]),
        ("a1..b", ["a1", "a2", "b"]),
        ("b,id", ["b", "id"]),
        ("a2..id", ["a2", "a1", "id"]),
    ],
)
def test_field_takes_names_globs_and_ranges(table, spec, expected):
    assert_array_equal(convert(table, field={"x": spec})["x"], pd.read_csv(table)[expected])
    assert columns("x") == expected


def test_an_exact_name_wins():
    Path("t.csv").write_text('"a,b",a,b,a*\n1,2,3,4\n')
    rows = convert("t.csv", field=["x=a,b", "y=a*"])
    assert (rows["x"].tolist(), rows["y"].tolist(), rows["data"].tolist()) == ([1], [4], [[2, 3]])


def test_one_column_keeps_its_own_type(table):
    rows = convert(table, field={"y": "b", "flag": "ok", "a": "a1", "x": "data"}, drop="name,day")
    assert {name: values.dtype.name for name, values in rows.items()} == {
        "x": "float64",
        "a": "float64",
        "y": "int64",
        "flag": "bool",
    }
    assert (rows["y"].tolist(), rows["flag"].tolist()) == ([7, 8], [True, False])


def test_a_bare_dtype_spares_single_values(table):
    rows = convert(table, field={"y": "b", "x": "a*"}, dtype="float32")
    assert [rows[name].dtype.name for name in ("data", "x", "y")] == ["float32", "float32", "int64"]


def test_a_column_with_a_type_of_its_own_leaves_data(table):
    rows = convert(table, dtype=["b=uint8", "id=text", "name=category"])
    assert (rows["b"].dtype, rows["id"], rows["name"]) == (np.uint8, ["1", "2"], ["x", "y"])
    assert columns("data") == ["a1", "a2", "ok"]


@pytest.mark.parametrize(
    ("cell", "dtype"), [("300", "uint8"), ("1.5", "int32"), ("", "int64"), ("1e39", "float32")]
)
def test_a_cast_that_changes_a_value_names_its_place(cell, dtype):
    Path("t.csv").write_text(f"a,b\n1,2\n3,{cell}\n")
    with pytest.raises(DataError, match="--dtype") as caught:
        convert("t.csv", dtype=dtype)
    assert (caught.value.path, caught.value.line, caught.value.row, caught.value.column) == (
        "t.csv",
        3,
        1,
        "b",
    )
    assert not list(Path().glob("out*"))


@pytest.mark.parametrize(
    "flags",
    [
        {"field": "y=nope"},
        {"field": "y"},
        {"field": "a/b=id"},
        {"field": "data=id"},
        {"drop": "nope"},
        {"drop": "*"},
        {"dtype": "nope=int8"},
        {"dtype": "float33"},
        {"dtype": "text"},
        {"shape": "nope=2"},
        {"shape": "data=a"},
        {"stack": True, "concat": True},
        {"compression": "zip"},
        {"memory": "lots"},
        {"part": "2/2"},
        {"colour": "red"},
    ],
)
def test_wrong_flags_are_refused(table, flags):
    with pytest.raises(UsageError):
        convert(table, **flags)


def test_shape():
    np.save("x.npy", np.arange(24).reshape(2, 12))
    assert_array_equal(convert("x.npy", shape="data=3,-1")["data"], np.arange(24).reshape(2, 3, 4))
    with pytest.raises(DataError, match=r"x.npy.*\(12,\).*--shape"):
        convert("x.npy", shape={"data": (5, 2)})


def test_columns_of_a_bare_array():
    np.save("x.npy", np.arange(6).reshape(2, 3))
    rows = convert("x.npy", field="y=c2")
    assert (rows["data"].tolist(), rows["y"].tolist()) == ([[0, 1], [3, 4]], [2, 5])


def test_keys_of_a_dict():
    dump("d.pkl", {"a": np.array([1, 2]), "b": np.array([0.5, 1.5]), "c": ["p", "q"], "d": [3, 4]})
    rows = convert("d.pkl", field={"x": "a,b", "y": "d"}, drop="c")
    assert {name: values.tolist() for name, values in rows.items()} == {
        "x": [[1, 0.5], [2, 1.5]],
        "y": [3, 4],
    }


@pytest.mark.parametrize("suffix", [".csv", ".npy", ".pkl"])
def test_stack_concat_and_ragged(suffix):
    def save(name, array):
        savers = {".csv": lambda p, a: np.savetxt(p, a, delimiter=","), ".npy": np.save, ".pkl": dump}
        savers[suffix](name + suffix, array)
        return name + suffix

    arrays = [np.random.default_rng(n).random((rows, 2)) for n, rows in enumerate([3, 3, 3, 5])]
    paths = [save(str(n), array) for n, array in enumerate(arrays)]
    assert_array_equal(convert(paths[:3], stack=True)["data"], arrays[:3])
    assert plain.provenance("out.h5") == (paths[:3], [[0, 0, 0], [1, 1, 0], [2, 2, 0]])
    assert_array_equal(convert(paths, concat=True)["data"], np.concatenate(arrays))
    assert plain.exact(convert(paths, ragged=True)) == plain.exact({"data": arrays})
    with pytest.raises(DataError, match=rf"3\{suffix}.*\(5, 2\).*\(3, 2\).*--ragged"):
        convert(paths, stack=True)


def test_each_pickled_frame_is_one_row():
    frames = [pd.DataFrame({"a": np.arange(rows) + 0.5}) for rows in (2, 3)]
    dump("f.pkl", *frames)
    assert [row.tolist() for row in convert("f.pkl", ragged=True)["data"]] == [
        f.values.tolist() for f in frames
    ]


def test_text_cannot_be_stacked(table):
    with pytest.raises(DataError, match=r"'name'.*--drop"):
        convert(table, stack=True)


def test_shards_widen_as_if_the_widest_came_first():
    for number, dtype in enumerate(["uint8", "int16", "float32", "int32"]):
        np.save(f"{number}.npy", np.full((2, 2), number + 1, dtype))
    data = convert("*.npy")["data"]
    assert (data.dtype, data[::2, 0].tolist()) == (np.float64, [1, 2, 3, 4])
    np.save("4.npy", np.full((2, 2), 2**53 + 1))
    with pytest.raises(DataError, match=r"4.npy, row 0.*9007199254740993"):
        convert("*.npy")


def test_a_late_large_integer_leaves_data_in_typed_tables():
    dump("1.pkl", pd.DataFrame({"id": [1], "x": [2]}))
    dump("2.pkl", pd.DataFrame({"x": [3], "id": [2**60 + 1]}))
    assert convert("*.pkl")["data"].tolist() == [[1, 2], [2**60 + 1, 3]]
    dump("3.pkl", pd.DataFrame({"id": [4], "x": [0.5]}))
    rows = convert("*.pkl")
    assert (rows["id"].tolist(), rows["data"].tolist()) == ([1, 2**60 + 1, 4], [[2], [3], [0.5]])


def test_a_column_that_is_empty_in_one_frame():
    dump("1.pkl", pd.DataFrame({"x": [1.0], "note": [None]}))
    dump("2.pkl", pd.DataFrame({"x": [2.0], "note": ["hello"]}))
    assert convert("*.pkl")["note"] == ["", "hello"]


@pytest.mark.parametrize("codec", plain.CODECS)
def test_workers_and_memory_change_no_value(codec):
    random, frames = np.random.default_rng(0), []
    for number, rows in enumerate([5, 120_000, 40, 40, 3]):
        frame = pd.DataFrame(
            {"x": random.random(rows), "z": random.random(rows), "n": random.integers(0, 50, rows)}
        )
        frames.append(frame.assign(kind=[f"k{n}" for n in frame["n"]]))
        frames[-1].to_csv(f"{number}.csv", index=False)
    expected = pd.concat(frames)
    seen = []
    for workers, memory in [(1, "512M"), (2, "1M"), (5, "16M")]:
        rows = convert("*.csv", workers=workers, memory=memory, compression=codec, dtype="kind=category")
        assert_array_equal(rows["data"], expected[["x", "z", "n"]])
        assert rows["kind"] == expected["kind"].tolist()
        seen.append(plain.provenance("out.h5")[1])
    assert seen == [[[0, 0, 0], [5, 1, 0], [120_005, 2, 0], [120_045, 3, 0], [120_085, 4, 0]]] * 3


def test_a_dry_run_says_how_to_decide_otherwise():
    for number in range(3):
        Path(f"{number}.csv").write_text("p,label\n1,0\n200,1\n")
    notes = "\n".join(h5pack.convert("*.csv", "out.h5", dry_run=True)["notes"])
    assert "each file gave 2 rows of (2,); --stack" in notes
    assert "--field y=label" in notes
    assert "fit uint8" in notes
    assert h5pack.convert("*.csv", "out.h5", field="y=label")["notes"] == []


@pytest.mark.parametrize("dtype", ["text", "category"])
def test_a_whole_number_has_one_name_whatever_its_type(dtype):
    np.savez("1.npz", id=np.array([1_000_000, 3]))
    np.savez("2.npz", id=np.array([1_000_000, 0.5], np.float32))
    h5pack.convert(["1.npz", "2.npz"], "out.h5", dtype={"id": dtype}, concat=True)
    with h5pack.open("out.h5") as store:
        assert store.to_pandas()["id"].tolist() == ["1000000", "3", "1000000", "0.5"]
