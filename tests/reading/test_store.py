"""Indexing h5pack's own stores, alone and several at once."""

import pickle
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import h5py
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import h5pack
from h5pack.reading.blocks import read_block, scan, schema_of
from h5pack.reading.parts import order_parts
from h5pack.schema import Coded, Ragged, Text
from h5pack.storage import format as layout
from h5pack.storage.format import Manifest
from h5pack.storage.history import Part
from h5pack.storage.read import memory

ROWS = 3000


def objects(items):
    return np.fromiter(items, object)


def write(path, fields, **options):
    with h5pack.Writer(path, **options) as writer:
        writer.extend(fields)
    return path


def edit_manifest(path, **changes):
    with h5py.File(path, "a") as file:
        data = replace(layout.read_manifest(file, path), **changes).to_json()
        del file[layout.MANIFEST]
        file[layout.MANIFEST] = np.frombuffer(data, np.uint8)


@pytest.fixture(scope="module", params=["none", "blosc", "gzip"])
def every_kind(request, tmp_path_factory):
    random, rows = np.random.default_rng(0), np.arange(ROWS)
    expected = {
        "x": random.random((ROWS, 3, 5), np.float32),
        "flag": rows % 3 == 0,
        "when": np.where(rows % 7, rows.astype("M8[ms]"), np.datetime64("NaT", "ms")),
        "note": objects("é" * (row % 40) for row in rows),
        "kind": rows % 4,
        "path": objects(random.integers(9, size=(row % 5, 2)) for row in rows),
    }
    given = {**expected, "note": list(expected["note"]), "path": list(expected["path"])}
    given["kind"] = ["abcd"[code] for code in expected["kind"]]
    path = tmp_path_factory.mktemp("kinds") / "a.h5"
    write(path, given, compression=request.param, dtype={"kind": "category"}, ragged=["path"])
    with h5pack.open(path) as store:
        yield store, expected


def assert_same(found, expected):
    if isinstance(found, list):
        assert len(found) == len(expected)
        for one, other in zip(found, expected, strict=True):
            assert_same(one, other)
    else:
        assert type(found) is type(expected)
        np.testing.assert_array_equal(found, expected, strict=True)


rows = st.integers(-ROWS, ROWS - 1)
bounds = st.none() | st.integers(-ROWS - 5, ROWS + 5)
indices = st.one_of(
    rows,
    rows.map(np.int16),
    st.lists(rows, max_size=20),
    st.lists(st.lists(rows, min_size=2, max_size=2), min_size=1, max_size=4).map(np.array),
    st.builds(slice, bounds, bounds, st.sampled_from([None, 1, 97, -1, -300])),
    st.integers(20, 999).map(lambda step: np.arange(ROWS) % step == 0),
)


@given(index=indices)
def test_every_kind_indexes_like_numpy(every_kind, index):
    store, expected = every_kind
    batch = store[index]
    assert list(batch) == store.fields == list(expected)
    for name, values in expected.items():
        assert_same(batch[name], values[index])


@pytest.mark.parametrize(
    "index",
    [
        ROWS,
        -ROWS - 1,
        [0, ROWS],
        2**70,
        np.array([2**64 - 1], "u8"),
        [True, False],
        1.0,
        [0.5],
        None,
        (1, 2),
        True,
    ],
)
def test_bad_indices_raise_index_error(every_kind, index):
    with pytest.raises(IndexError):
        every_kind[0][index]


def test_a_field_acts_like_an_array(every_kind):
    store, expected = every_kind
    x = store["x"]
    assert (x.shape, x.dtype, x.ndim, x.columns, x.categories) == ((ROWS, 3, 5), np.float32, 3, None, None)
    assert (store["path"].shape, store["note"].dtype) == ((ROWS, None, 2), object)
    assert store["kind"].categories == ["a", "b", "c", "d"]
    for index in np.s_[(5, 1), (slice(2, 9), ..., 0), ([4, 2], [0, 1]), ([4, 2], slice(1), 3), (..., 1), ()]:
        assert_same(x[index], expected["x"][index])
    assert_same(np.asarray(x), expected["x"])
    assert [row["note"] for row in store] == list(store["note"]) == list(expected["note"])
    x[:3][:] = x[[0, 1, 2]][:] = 0
    assert_same(x[[0, 1, 2]], expected["x"][:3])
    assert "x" in store and "w" not in store
    with pytest.raises(KeyError, match="no field 'w' among 'x', 'flag'"):
        store["w"]


def test_blocks_stream_the_whole_store(every_kind):
    store, expected = every_kind
    assert [each.kind for each in schema_of(store)] == [
        "array",
        "array",
        "datetime",
        "text",
        "category",
        "ragged",
    ]
    blocks = [read_block(store, rows) for rows in scan(store, 50_000)]
    assert len(blocks) > 2
    assert [type(blocks[0][name]) for name in ("note", "kind", "path")] == [Text, Coded, Ragged]
    assert [note for block in blocks for note in block["note"].tolist()] == list(expected["note"])
    assert read_block(store, np.array([6, 1]), ["kind"])["kind"].tolist() == ["c", "b"]


def test_scan_bounds_rows_far_above_the_mean():
    rows = [np.zeros(20_000 if 50 <= row < 60 else 1, "u1") for row in range(5000)]
    store = h5pack.open(write("a.h5", {"x": rows}, ragged=["x"]))
    assert max(read_block(store, rows)["x"].nbytes for rows in scan(store, 20_000)) <= 40_000


def test_to_pandas(every_kind):
    store, expected = every_kind
    frame = store.to_pandas()
    assert list(frame.columns) == list(expected)
    assert frame["kind"].tolist()[:5] == list("abcda") and frame["kind"].dtype == "category"
    assert frame["when"].isna().sum() == len(range(0, ROWS, 7))
    assert np.array_equal(frame["x"][9], expected["x"][9]) and frame["path"][9].shape == (4, 2)
    assert store.to_pandas([5, -1])["note"].to_dict() == {5: "é" * 5, ROWS - 1: expected["note"][-1]}
    assert store.to_pandas(slice(0)).shape == (0, 6)
    assert store.windows(2, stride=1).to_pandas(3)["kind"][3].tolist() == [3, 0]


def test_named_columns_and_how_stores_show():
    write("a.h5", {"data": np.arange(6.0).reshape(3, 2), "pair": np.ones((3, 2)), "<b>": [1, 2, 3]})
    data, *others = schema_of(store := h5pack.open("a.h5"))
    store.close()
    edit_manifest("a.h5", schema=(replace(data, columns=("u", "<v>")), *others))
    store = h5pack.open("a.h5")
    assert store["data"].columns == ["u", "<v>"]
    assert list(store.to_pandas().columns) == ["u", "<v>", "pair_0", "pair_1", "<b>"]
    assert repr(store).startswith("<h5pack.Store: 3 rows, a.h5\n  data  float64 (2,)  2 columns: 'u', '<v>'")
    assert "float64 (2, 2), 1 row, windows of 2 every 2 in a.h5" in repr(store.windows(2, stride=2)["data"])
    html = store._repr_html_() + store["data"]._repr_html_()
    assert "&lt;b&gt;" in html and "&lt;v&gt;" in html and "<b><b>" not in html and "<v>" not in html


@pytest.mark.parametrize("compression", ["none", "blosc"])
def test_rows_that_span_several_chunks(compression):
    expected = np.random.default_rng(0).integers(99, size=(3, 7, 45_001), dtype="i4")
    x = h5pack.open(write("a.h5", {"x": expected}, compression=compression))["x"]
    assert np.array_equal(x[[2, 0, 2]], expected[[2, 0, 2]])
    assert np.array_equal(x[1:], expected[1:])


@pytest.mark.parametrize("compression", ["none", "blosc"])
def test_threads_and_copies_read_the_same(compression, monkeypatch):
    monkeypatch.setattr(memory, "_KEPT_BYTES", 0)
    expected = np.arange(800_000).reshape(-1, 8)
    store = h5pack.open(write("a.h5", {"x": expected}, compression=compression))
    picks = np.random.default_rng(0).integers(len(expected), size=(40, 64))
    with ThreadPoolExecutor(4) as pool:
        assert np.array_equal(list(pool.map(store["x"].__getitem__, picks)), expected[picks])
    pickled = pickle.dumps(store.windows(2, stride=2))
    assert len(pickled) < 10_000
    assert np.array_equal(pickle.loads(pickled)["x"][3], expected[6:8])


def test_several_stores_widen_and_renumber():
    options = {"dtype": {"c": "category", "t": "category"}}
    first = {"n": np.array([1, 2], "u1"), "c": ["a", "b"], "t": ["p", ""], "r": np.ones((2, 1), "f4")}
    write("2.h5", {**first, "w": np.array([1, 2], "M8[s]")}, **options)
    second = {"n": [-0.5, 3, 4], "c": ["z", "", "a"], "t": ["q", "r", "s"], "r": [[2.0], [], [3.0, 4.0]]}
    write("10.h5", {**second, "w": np.array([3, 4, 5], "M8[ms]")}, dtype={"c": "category"}, ragged=["r"])
    store = h5pack.open("*.h5")
    batch = store[[4, 0, 3, 2, 1]]
    assert batch["n"].tolist() == [4, 1, 3, -0.5, 2]
    assert (batch["c"].tolist(), store["c"].categories) == ([0, 0, -1, 2, 1], ["a", "b", "z"])
    assert batch["t"].tolist() == ["s", "p", "r", "q", ""]
    assert [row.tolist() for row in batch["r"]] == [[3, 4], [1], [], [2], [1]]
    assert batch["w"].view("i8").tolist() == [5, 1000, 4, 3, 2000]
    assert store["t"][1:4].tolist() == ["", "q", "r"]
    assert store.locate([1, 2]).source.tolist() == ["2.h5", "10.h5"]


def test_widening_never_changes_a_value():
    store = h5pack.open([write("a.h5", {"n": [1, 2**53 + 1]}), write("b.h5", {"n": [0.5]})])
    assert store["n"][[0, 2]].tolist() == [1, 0.5]
    with pytest.raises(h5pack.StoreError, match=r"a\.h5: field 'n': 9007199254740993 does not fit float64"):
        store[1]


def test_stores_in_groups():
    for name in ("train", "valid"):
        write("a.h5", {"t": [name] * 2}, group=f"sets/{name}")
    with pytest.raises(h5pack.StoreError, match=r"'sets/train', 'sets/valid'.*group="):
        h5pack.open("a.h5")
    assert h5pack.open("a.h5", group="sets/*")["t"][1:3].tolist() == ["train", "valid"]
    assert len(h5pack.open("a.h5", group="**")) == 4


def test_parts_are_put_in_order_and_checked():
    for name, index in (("a", 2), ("b", 0), ("c", 1)):
        write(f"{name}.h5", {"n": [index]})
        edit_manifest(f"{name}.h5", part=Part(index, 3, "p"))
    edit_manifest("c.h5", schema=(), rows=0)
    assert h5pack.open("*.h5")["n"][:].tolist() == [0, 2]
    assert (len(h5pack.open("c.h5")), h5pack.open("c.h5").fields) == (0, [])

    def part(index, plan="p"):
        return f"p{index}", Manifest(part=Part(index, 2, plan))

    assert order_parts([("a", Manifest()), ("b", Manifest())]) == [0, 1]
    for parts, message in [
        ([part(1)], "part 0/2 is missing"),
        ([part(0), part(1), part(1)], "both part 1/2"),
        ([part(0), part(1, "q")], "different conversions"),
        ([part(0), part(1), ("whole", Manifest())], "whole was not"),
    ]:
        with pytest.raises(h5pack.StoreError, match=message):
            order_parts(parts)


def test_an_unfinished_store_is_refused():
    edit_manifest(write("a.h5", {"n": [1]}), cursor={"source": 1})
    with pytest.raises(h5pack.StoreError, match="--resume"):
        h5pack.open("a.h5")


def test_edits_with_h5py_are_followed_or_refused():
    write("a.h5", {"x": np.ones((9000, 4)), "y": np.arange(9000), "z": np.arange(9000)}, compression="gzip")
    with h5py.File("a.h5", "a") as file:
        file["x"][5] = 7
        del file["y"]
        file["y"], file["added"] = np.full((9000, 2), 0.5), np.arange(9000) * 2
    with h5pack.open("a.h5", fields=["x", "y", "added"]) as store:
        assert {name: values.tolist() for name, values in store[5].items()} == {
            "x": [7] * 4,
            "y": [0.5] * 2,
            "added": 10,
        }
    with h5py.File("a.h5", "a") as file:
        file["z"].resize(9005, axis=0)
    with pytest.raises(h5pack.StoreError, match=r"'z' has 9,005 rows, not 9,000.*fields="):
        h5pack.open("a.h5")


@pytest.mark.skipif(not shutil.which("h5repack"), reason="h5repack is not installed")
@pytest.mark.parametrize("flags", ["-l CONTI", "-l x:CHUNK=100x3", "-f GZIP=1", "-L", ""])
def test_a_repacked_store_reads_the_same(flags):
    x = np.arange(80_000.0).reshape(-1, 4) * (np.arange(20_000) > 9000)[:, None]
    write("a.h5", {"x": x, "t": [str(row) for row in range(20_000)]})
    subprocess.run(["h5repack", *flags.split(), "a.h5", "b.h5"], check=True)
    store = h5pack.open("b.h5")
    assert np.array_equal(store["x"][::-1], x[::-1])
    assert store["t"][[19_999, 4]].tolist() == ["19999", "4"]
    assert store.locate(12_345).row == 12_345


@pytest.mark.parametrize("wrong", [3, 2.5, [[3]], ["x", 3]])
def test_an_argument_that_is_no_name_is_refused(wrong):
    with h5pack.Writer("a.h5") as writer:
        writer.extend({"x": np.zeros((4, 2, 2))})
    with h5pack.open("a.h5") as store:
        for message, call in [
            ("fields= takes", lambda: h5pack.open("a.h5", fields=wrong)),
            ("fields= takes", lambda: store.patches((1, 1), fields=wrong)),
            ("nearest= takes", lambda: store.batches(2, nearest=wrong)),
            ("last= takes", lambda: store.windows(2, stride=1, last=wrong)),
            ("pack takes", lambda: store.pack(wrong, 2)),
            ("axis= takes a whole number", lambda: h5pack.open("a.h5", axis="x")),
            ("must be a path", lambda: h5pack.open(wrong)),
        ]:
            with pytest.raises(h5pack.UsageError, match=message):
                call()
