"""Columns that come and go, integers under a bare --dtype, and categories in lists."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import plain
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import h5pack
from h5pack import DataError, UsageError
from h5pack.ingest import commit
from h5pack.ingest.compare import compare_sources
from h5pack.reports.cat import to_csv

SAVE = {
    "csv": lambda frame, path: frame.to_csv(path, index=False),
    "parquet": pd.DataFrame.to_parquet,
    "pkl": pd.DataFrame.to_pickle,
    "jsonl": lambda frame, path: frame.to_json(path, orient="records", lines=True, date_format="iso"),
}
DAYS = [
    pd.DataFrame({"a": [1.5, 2.5], "legacy": [9, 8], "note": ["x", "y"]}),
    pd.DataFrame({"note": ["z"], "a": [3.5], "discount": [0.25], "legacy": [7]}),
    pd.DataFrame({"a": [4.5], "discount": [0.5], "shop": ["north"], "when": pd.to_datetime(["2025-03-04"])}),
]
LISTS = [
    pd.DataFrame({"item": [7, 5], "hist": [[5, 20000001], []]}),
    pd.DataFrame({"item": [9], "hist": [[3]]}),
    pd.DataFrame({"item": [3, 1], "hist": [[7, 7, 2], [4]]}),
]
IDS = [pd.DataFrame({"id": [20250012000 + day], "amount": [0.1], "count": [day]}) for day in range(3)]


def save(frames, format="csv", first=0):
    Path("in").mkdir(exist_ok=True)
    for number, frame in enumerate(frames, first):
        SAVE[format](frame, f"in/{number}.{format}")


def convert(out="out.h5", **flags):
    h5pack.convert("in", out, overwrite=True, **flags)
    with h5pack.open(out) as store:
        return store.to_arrow().to_pydict()


def contents(path):
    with h5pack.open(path) as store:
        codes = [store[name].categories for name in store.fields]
    return plain.manifest(path)["fields"], codes, plain.exact(plain.read(path))


# Columns that come and go


@pytest.mark.parametrize("format", SAVE)
def test_a_column_that_a_shard_lacks_is_missing_in_its_rows(format):
    save(DAYS, format)
    found = convert(pad_columns=True)
    assert [when and str(when)[:10] for when in found.pop("when")] == [None, None, None, "2025-03-04"]
    assert found == {
        "a": [1.5, 2.5, 3.5, 4.5],
        "legacy": [9, 8, 7, None],
        "discount": [None, None, 0.25, 0.5],
        "note": ["x", "y", "z", None],
        "shop": [None, None, None, "north"],
    }


@pytest.mark.parametrize("format", ["csv", "parquet", "pkl"])
def test_without_the_flag_the_error_names_it_and_a_likely_renaming(format):
    save([pd.DataFrame({"a": [1], "price": [2]}), pd.DataFrame({"price_usd": [3], "a": [4]})], format)
    with pytest.raises(DataError, match=r"if 'price' was renamed 'price_usd'.*--pad-columns"):
        convert()


def test_padding_keeps_the_types_of_typed_columns():
    wait, kind = pd.to_timedelta([5], "s"), pd.Categorical(["k"])
    first = pd.DataFrame({"a": np.float32([1])})
    save([first, first.assign(b=np.float32([2]), wait=wait, kind=kind, tags=[[1, 2]]), first], "parquet")
    assert convert(pad_columns=True)["tags"] == [[], [1, 2], []]
    kinds = [(each["kind"], each["dtype"][:3]) for each in plain.manifest("out.h5")["fields"]]
    assert kinds == [("array", "<f4"), ("datetime", "<m8"), ("category", "<i8"), ("ragged", "<i8")]


@pytest.mark.filterwarnings("ignore:column 'id' is kept as text")
@pytest.mark.parametrize("format", ["csv", "parquet"])
def test_padding_rounds_no_large_integer(format):
    save([pd.DataFrame({"a": [0.5], "id": [2**53 + 1]}), pd.DataFrame({"a": [1.5]})], format)
    assert convert(pad_columns=True)["id"] == [str(2**53 + 1), None]


def test_flags_may_name_a_column_that_comes_later():
    save(DAYS)
    found = convert(pad_columns=True, field={"d": "discount"}, dtype={"shop": "category"})
    assert (found["d"], h5pack.open("out.h5")["shop"].categories) == ([None, None, 0.25, 0.5], ["north"])


def test_a_shard_that_shares_no_column_is_not_padded():
    save([DAYS[0], pd.DataFrame({"other": [1.5]})])
    with pytest.raises(DataError, match="mend the file"):
        convert(pad_columns=True)


@pytest.mark.parametrize("format", SAVE)
def test_a_shard_may_lack_what_is_dropped_but_some_shard_must_have_it(format):
    save(DAYS, format)
    assert convert(drop=["legacy,note", "disc*", "shop,when"]) == {"a": [1.5, 2.5, 3.5, 4.5]}
    with pytest.raises(UsageError, match="--drop: 'shpo' matches no column"):
        convert(drop="legacy,note,discount,shpo,when")


def test_a_dropped_key_may_come_in_a_later_dict():
    Path("in").mkdir()
    np.savez("in/0.npz", x=np.ones(2), y=np.ones(2))
    np.savez("in/1.npz", x=np.ones(2), y=np.ones(2), extra=np.ones(2))
    assert list(convert(drop="extra")) == ["x", "y"]


def test_a_range_does_not_drop_other_columns_in_a_reordered_shard():
    frame = pd.DataFrame({"a": [1], "b": [2], "keep": ["k"]})
    save([frame, frame[["a", "keep", "b"]]], "parquet")
    with pytest.raises(DataError, match="a range of --drop takes 'keep'"):
        convert(drop="a..b")


@pytest.mark.parametrize("format", ["csv", "parquet"])
@pytest.mark.parametrize("pad", [False, True])
def test_an_append_refuses_a_new_column_and_names_sync(format, pad):
    save(DAYS[:1], format)
    convert(pad_columns=pad)
    before = contents("out.h5")
    save(DAYS[1:2], format, 1)
    with pytest.raises(DataError, match=r"adds 'discount'.*--sync") as error:
        h5pack.convert("in", "out.h5", append=True)
    assert ("--pad-columns" in str(error.value)) != pad and contents("out.h5") == before


def test_a_sync_copies_the_unchanged_rows_until_a_column_goes_with_its_last_file():
    save(DAYS)
    convert(pad_columns=True)
    save([DAYS[1].assign(a=6.5)], first=1)
    assert h5pack.convert("in", "out.h5", sync=True, pad_columns=True)["rows_added"] == 1
    Path("in/2.csv").unlink()
    h5pack.convert("in", "out.h5", sync=True, pad_columns=True)
    convert("fresh.h5", pad_columns=True)
    assert contents("out.h5") == contents("fresh.h5")


def test_like_pads_to_the_columns_of_its_model_but_leaves_out_labels():
    save([DAYS[0].assign(label=1), DAYS[1].assign(label=0)])
    convert("train.h5", pad_columns=True, field={"y": "label"})
    DAYS[0].to_csv("test.csv", index=False)
    with pytest.warns(h5pack.H5packWarning, match="have no 'y'"):
        h5pack.convert("test.csv", "test.h5", like="train.h5")
    assert h5pack.open("test.h5")["data"].columns == ["a", "legacy", "discount"]


# Integers


@pytest.mark.parametrize("format", SAVE)
@pytest.mark.parametrize("gap", [False, True])
def test_a_bare_float_type_refuses_to_change_an_integer(format, gap):
    ids = pd.array([2**24, None if gap else 3, 2**24 + 1], "Int64")
    save([pd.DataFrame({"amount": [2.0**24 + 1.5, 0.1, 0.2], "id": ids})], format)
    for on_error in ("stop", "skip-row"):
        with pytest.raises(DataError, match="row 2, column 'id': float32 would change the integer 16777217"):
            convert(dtype="float32", on_error=on_error)
    assert convert(dtype="float32", field={"id": "id"})["id"][2] == 2**24 + 1
    assert convert(dtype="float32", drop="id")["amount"][0] == 2**24 + 2
    for named in ("id=float32", "data=float32"):
        assert convert(dtype=["float32", named])["id"][2] == 2**24


def test_whole_floats_and_integers_that_fit_are_cast():
    save([pd.DataFrame({"time": [2.0**24 + 1], "even": [2**40]})])
    assert convert(dtype="float32") == {"time": [2**24], "even": [2**40]}


def test_integers_in_arrays_lists_stacks_and_transforms_are_kept_too():
    save(LISTS, "jsonl")
    with pytest.raises(DataError, match=r"row 0, column 'hist'.*20000001; --dtype hist=int64 keeps it"):
        convert(dtype="float32")
    np.save("a.npy", np.array([[1, 2049]], np.int16))
    IDS[1].to_csv("a.csv", index=False)
    for source, flags in [
        ("a.npy", {"dtype": "float16"}),
        ("a.csv", {"dtype": "float32", "stack": True}),
        ("a.csv", {"dtype": "float32", "transform": lambda fields, _: fields, "workers": 1}),
    ]:
        with pytest.raises(DataError, match="would change the integer"):
            h5pack.convert(source, "out.h5", **flags)


# Lists of categories


@pytest.mark.parametrize("format", SAVE)
def test_lists_of_names_or_numbers_become_ragged_codes(format):
    save([LISTS[0].assign(tags=[["é", "b"], None]), LISTS[1].assign(tags=[["b"]])], format)
    found = convert(dtype={"hist,tags": "category"})
    assert (found["hist"], found["tags"]) == ([["5", "20000001"], [], ["3"]], [["é", "b"], [], ["b"]])
    with h5pack.open("out.h5") as store:
        assert ([row.tolist() for row in store["tags"][:]], store["tags"].categories) == (
            [[0, 1], [], [1]],
            ["é", "b"],
        )
        assert store.to_pandas()["tags"][0].tolist() == ["é", "b"]
        assert b'"[""\xc3\xa9"", ""b""]"' in b"".join(to_csv(store))


def test_a_first_shard_without_any_list_and_lists_of_one_length():
    Path("in").mkdir()
    for number, tags in enumerate([None, ["a", "b"], ["b", "c"]]):
        Path(f"in/{number}.jsonl").write_text(json.dumps({"x": 1, "tags": tags}) + "\n")
    assert convert(dtype={"tags": "category"})["tags"] == [[], ["a", "b"], ["b", "c"]]
    with pytest.raises(DataError, match="'c' is none of 'b', 'a'"):
        convert(categories={"tags": ["b", "a"]})


def test_text_that_only_looks_like_lists_stays_one_name():
    save([pd.DataFrame({"x": [1, 2], "t": ["[1]", "[unknown]"], "u": ["['a' 'b']", "['c' 'd']"]})])
    found = convert(dtype={"t,u": "category"})
    assert (found["t"], found["u"]) == (["[1]", "[unknown]"], ["['a' 'b']", "['c' 'd']"])


def test_stores_with_other_codes_open_together_and_convert():
    for number, tags in enumerate([[[7, 8]], [[8], [9, 7]]]):
        with h5pack.Writer(f"{number}.h5", dtype={"tags": "category"}) as writer:
            for row in tags:
                writer.append({"tags": row})
    both = h5pack.open(["0.h5", "1.h5"])
    h5pack.convert(both, "out.h5", shuffle=True)
    assert both.to_arrow()["tags"].to_pylist() == [["7", "8"], ["8"], ["9", "7"]]
    assert sorted(h5pack.open("out.h5").to_arrow()["tags"].to_pylist()) == [["7", "8"], ["8"], ["9", "7"]]


def test_a_transform_keeps_lists_of_categories():
    Path("in").mkdir()
    tags = pa.array([["a", "b"], []], pa.list_(pa.dictionary(pa.int8(), pa.string())))
    pq.write_table(pa.table({"tags": tags}), "in/0.parquet")
    assert convert(transform=lambda fields, _: fields, workers=1) == convert() == {"tags": [["a", "b"], []]}


def test_shared_codes_follow_the_rows():
    save(LISTS, "parquet")
    convert(share_codes="hist,item")
    with h5pack.open("out.h5") as store:
        assert store["item"].categories == store["hist"].categories == ["7", "5", "20000001", *"93214"]
    h5pack.attach("out.h5", {"item": ["new", "4", "4", "4", "4"]}, dtype={"item": "category"}, overwrite=True)
    with h5pack.open("out.h5") as store:
        assert store["item"].categories == store["hist"].categories and store["item"][:2].tolist() == [8, 7]


def test_codes_that_cannot_be_shared_are_refused():
    save(LISTS[:2], "parquet")
    with pytest.raises(UsageError, match="--share-codes: there is no 'itme'"):
        convert(share_codes="hist,itme")
    with pytest.raises(UsageError, match="two or more fields"):
        convert(share_codes="hist")
    convert(dtype={"hist,item": "category"})
    save(LISTS, "parquet")
    with pytest.raises(UsageError, match="the store gave them different codes"):
        h5pack.convert("in", "out.h5", append=True, share_codes="hist,item")


# Each of them, with every way to convert

CASES = {
    "pad": (DAYS, {"pad_columns": True}),
    "drop": (DAYS, {"drop": "legacy,note,discount,shop,when"}),
    "integers": (IDS, {"dtype": "float32", "field": {"id": "id"}}),
    "lists": (LISTS, {"dtype": {"hist": "category"}}),
    "shared": (LISTS, {"share_codes": ["hist", "item"]}),
}


@pytest.fixture(params=[(case, format) for case in CASES for format in ("csv", "parquet")], ids="-".join)
def case(request):
    """The shards, their format and the flags, with which they have been converted into fresh.h5."""
    (frames, flags), format = CASES[request.param[0]], request.param[1]
    save(frames, format)
    convert("fresh.h5", **flags)
    return frames, format, flags


def assert_as_fresh(path="out.h5"):
    assert contents(path) == contents("fresh.h5")
    assert compare_sources(path, "/") == []


@pytest.mark.parametrize("mode", ["sync", "append"])
def test_growing(case, mode):
    frames, format, flags = case
    save([frames[0]], format, 3)
    h5pack.convert("in", "fresh.h5", overwrite=True, **flags)
    for hidden in ("3", None) if mode == "append" or "drop" in flags else ("[123]", "[23]", "3", None):
        h5pack.convert("in", "out.h5", exclude=f"{hidden}.*", **{mode: True}, **flags)
    assert_as_fresh()


def test_parts(case):
    for index in range(3):
        h5pack.convert("in", f"part{index}.h5", part=(index, 3), **case[2])
    h5pack.merge("part*.h5", "out.h5")
    assert_as_fresh()


def test_resuming(case, monkeypatch):
    frames, format, flags = case
    monkeypatch.setattr(commit, "CHECKPOINT_SECONDS", 0)
    Path(f"in/3.{format}").write_bytes(b"%PDF-1.7")
    with pytest.raises(DataError, match="a PDF"):
        h5pack.convert("in", "out.h5", **flags)
    assert Path("out.h5.partial").exists()
    save(frames[:1], format, 3)
    h5pack.convert("in", "out.h5", resume=True, **flags)
    convert("fresh.h5", **flags)
    assert_as_fresh()


@pytest.fixture(scope="module")
def scheduler():
    distributed = pytest.importorskip("distributed")
    local = {"host": "127.0.0.1", "protocol": "tcp", "dashboard_address": "127.0.0.1:0"}
    with distributed.LocalCluster(n_workers=1, threads_per_worker=1, **local) as cluster:
        yield cluster.scheduler_address


@pytest.mark.parametrize("case", [(case, "csv") for case in CASES], ids="-".join, indirect=True)
def test_a_cluster(case, scheduler):
    h5pack.convert("in", "out.h5", scheduler=scheduler, **case[2])
    assert_as_fresh()


def test_a_cluster_refuses_a_transform_that_needs_this_program(scheduler):
    code = (
        "import numpy as np\ndef noise(fields, path):\n    return {'x': np.random.default_rng(0).random(2)}"
    )
    Path("prep.py").write_text(code)
    Path("a.csv").write_text("a,b\n1,2\n")
    with pytest.raises(h5pack.UsageError, match=r"seed and settings.*FILE:FUNC"):
        h5pack.convert("a.csv", "out.h5", scheduler=scheduler, transform=lambda *_: {"x": np.random.rand(2)})
    h5pack.convert("a.csv", "out.h5", scheduler=scheduler, transform="prep.py:noise")
    assert h5pack.open("out.h5")["x"][:].tolist() == np.random.default_rng(0).random(2).tolist()
