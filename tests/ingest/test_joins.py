"""Labels and attached files go with the right rows: by key, by name, or not at all."""

import os
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from shell import values, write

import h5pack
from h5pack.ingest.compare import compare_sources


def save(path, array):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    np.save(path, array)


def convert(sources="in", **flags):
    return h5pack.convert(sources, "out.h5", **flags)


def frame():
    with h5pack.open("out.h5") as store:
        return store.to_pandas()


def equal(field, expected):
    np.testing.assert_array_equal(values("out.h5", field), expected)


# Labels by a column

KEYS = {
    "numbers": lambda n: n * 7 + 20250012000,
    "beyond 2**53": lambda n: n + 2**60,
    "text": lambda n: pd.Series(n).map("order-{}".format),
    "dates": lambda n: pd.Timestamp("2025-01-01") + pd.to_timedelta(n, "D"),
}


@pytest.mark.parametrize("unmatched", [None, "missing", "drop"])
@pytest.mark.parametrize("suffix", ["csv", "parquet"])
@pytest.mark.parametrize("kind", KEYS)
def test_labels_are_joined_as_pandas_merges(kind, suffix, unmatched):
    random = np.random.default_rng(0)
    rows = pd.DataFrame({"id": KEYS[kind](random.integers(300, size=500)), "x": np.arange(500) + 0.5})
    labelled = random.permutation(320)[: 200 if unmatched else None]
    labels = pd.DataFrame({"y": labelled % 3, "id": KEYS[kind](labelled), "why": labelled.astype(str) + "!"})
    os.mkdir("in")
    for number in range(5):
        getattr(rows[100 * number :][:100], f"to_{suffix}")(f"in/{number}.{suffix}", index=False)
    labels.to_csv("labels.csv", index=False)
    convert(labels="labels.csv", on="id", unmatched=unmatched)
    expected, found = rows.merge(labels, "inner" if unmatched == "drop" else "left", "id"), frame()
    np.testing.assert_array_equal(found[["x", "y"]], expected[["x", "y"]])
    assert found["why"].fillna("").tolist() == expected["why"].fillna("").tolist()
    assert compare_sources("out.h5", None) == []


@pytest.fixture
def orders():
    write("in/1.csv", "id,x\n20250012001,1.5\n20250012002,2.5\n")
    write("in/2.csv", "id,x\n20250012003,3.5\n20250012004,4.5\n")
    write("labels.csv", ",ID,y\n0,20250012004,40\n1,20250012001,10\n2,20250012003,30\n3,20250012002,20\n")
    return {"labels": "labels.csv", "on": "id"}


def test_the_key_may_be_dropped_and_the_rest_rounded(orders):
    convert(**orders, drop="id", dtype="float32")
    assert frame().to_dict("list") == {"x": [1.5, 2.5, 3.5, 4.5], "y": [10, 20, 30, 40]}


@pytest.mark.parametrize(
    "labels, message",
    [
        (
            "id,y\n20250012001,1\n20250012001,1\n",
            "labels.csv, row 1: the key '20250012001' has more than one",
        ),
        ("id,y\nA1,1\n", "the keys are numbers here, but text in labels.csv; --dtype id=text"),
        ("id,y\n", "labels.csv: it holds no labels"),
        ("", "labels.csv: it holds no labels"),
        ("key,y\n1,1\n", "labels.csv: it has no column 'id'"),
        ("id,y\n1.5,1\n", "1.5 is no exact whole number"),
        ("id,y\n20250012001,1\n", "1.csv, row 1, column 'id': no label for the key '20250012002'"),
        ("id,y,x\n" + "".join(f"2025001200{n},1,1\n" for n in range(1, 5)), "both have 'x'"),
    ],
)
def test_bad_labels_leave_the_store_as_it_was(orders, labels, message):
    convert(**orders, sync=True)
    before = Path("out.h5").read_bytes()
    write("labels.csv", labels)
    with pytest.raises(h5pack.H5packError, match=message):
        convert(**orders, sync=True)
    assert Path("out.h5").read_bytes() == before


def test_labels_can_begin_on_a_later_night(orders):
    write("labels.csv", "id,y\n")
    with pytest.raises(h5pack.H5packError, match="leave out --labels, --on and --unmatched until"):
        convert(**orders, unmatched="missing", sync=True)
    convert(sync=True)
    write("labels.csv", "id,y\n20250012002,7\n")
    convert(**orders, unmatched="missing", sync=True)
    equal("y", [np.nan, 7, np.nan, np.nan])


def test_keys_can_be_compared_as_text():
    write("in/1.csv", "id,x\n7,1.5\n8,2.5\n")
    write("labels.csv", "id,y\nA1,0\n007,1\n7,2\n8,3\n")
    convert(labels="labels.csv", on="id", dtype={"id": "text"})
    equal("y", [2, 3])


@pytest.mark.parametrize(
    "transform, expected",
    [
        (lambda fields, path: {"x": fields["data"][:, 1]}, [10, 20, 30, 40]),
        (lambda fields, path: {"data": fields["data"] + 1}, [10, 20, 30, 40]),
        (lambda fields, path: {"data": fields["data"][::-1]}, [20, 10, 40, 30]),
        (lambda fields, path: {"data": fields["data"][1:]}, [20, 40]),
        (lambda fields, path: {"x": fields["data"][1:, 1]}, None),
    ],
)
def test_labels_pass_a_transform_by(orders, transform, expected):
    if expected is None:
        with pytest.raises(h5pack.DataError, match="must return 'id'"):
            convert(**orders, transform=transform, workers=1)
    else:
        convert(**orders, transform=transform, workers=1)
        equal("y", expected)


@pytest.mark.parametrize("flags", [{}, {"drop": "id"}, {"unmatched": "drop"}], ids=str)
def test_a_sync_takes_labels_that_arrive_late(orders, flags):
    flags = {**orders, "unmatched": "missing", **flags}
    all_labels = Path("labels.csv").read_text()
    write("labels.csv", "id,y\n20250012002,20\n")
    convert(**flags, sync=True)
    write("labels.csv", all_labels)
    assert (convert(**flags, sync=True)["sync"]["afresh"] is None) == (
        flags == {**orders, "unmatched": "missing"}
    )
    equal("y", [10, 20, 30, 40])
    os.remove("in/1.csv")
    assert convert(**flags, sync=True)["rows_added"] == 0
    equal("y", [30, 40])
    assert compare_sources("out.h5", None) == []


def test_a_dropped_row_ends_a_segment_and_takes_its_attached_row_along(orders):
    write("in/1.csv", "id,x\n20250012001,1.5\n9,0.5\n20250012002,2.5\n")
    np.save("w.npy", np.arange(5))
    summary = convert(**orders, unmatched="drop", attach={"w": "w.npy"})
    assert summary["notes"] == ["left out 1 row without a label"]
    equal("w", [0, 2, 3, 4])
    with h5pack.open("out.h5") as store:
        assert store.windows(2, stride=1)["y"][:].tolist() == [[30, 40]]


# Labels by file


@pytest.mark.parametrize(
    "keys", [("a", "b"), ("a.npy", "b.npy"), ("x/a", "in/y/b.npy"), (".\\x\\a.npy", "./y/b.npy")]
)
def test_a_label_names_its_file_by_stem_name_or_path(keys):
    save("in/x/a.npy", np.zeros(2))
    save("in/y/b.npy", np.ones(2))
    write("labels.csv", f"file,y\n{keys[1]},4\n{keys[0]},3\n")
    convert(labels="labels.csv")
    equal("y", [3, 4])


def test_one_label_for_two_files_is_refused():
    save("in/train/1.npy", np.zeros(2))
    save("in/test/1.npy", np.ones(2))
    write("labels.csv", "id,y\n1,5\n")
    with pytest.raises(h5pack.DataError, match=r"names both in/test/1\.npy and in/train/1\.npy"):
        convert(labels="labels.csv")


@pytest.mark.parametrize("unmatched, expected", [("missing", [np.nan, 5]), ("drop", [5])])
def test_files_may_lack_a_label(unmatched, expected):
    save("in/a.npy", np.zeros(2))
    save("in/b.npy", np.ones(2))
    write("labels.csv", "id,y\nb,5\n")
    convert(labels="labels.csv", unmatched=unmatched)
    equal("y", expected)


def test_the_counter_that_pandas_writes_is_no_key():
    for key in range(2):
        write(f"in/exp{key}_0.csv", "1,2\n3,4\n")
    write("labels.csv", ",0,1\n0,10.5,20.5\n1,11.5,21.5\n")
    convert(labels="labels.csv", sample_key=r"exp(\d+)_")
    equal("label", [[10.5, 11.5], [20.5, 21.5]])


# Attached files


def cases(images, masks, rows=2):
    for folder, numbers in (("in", images), ("masks", masks)):
        for number in numbers:
            save(f"{folder}/case{number}.npy", np.full((rows, 2), number))


def flip(fields, path):
    return {name: values[::-1] for name, values in fields.items()}


@pytest.mark.parametrize("transform", [None, flip])
@pytest.mark.parametrize("stack", [False, True])
@pytest.mark.parametrize("unmatched, expected", [("missing", [np.nan, 2, np.nan, 4]), ("drop", [2, 4])])
def test_files_are_paired_by_name(unmatched, expected, stack, transform):
    cases([1, 2, 3, 4], [0, 2, 4])
    flags = {"attach": {"mask": "masks"}, "stack": stack, "transform": transform, "workers": 1}
    with pytest.raises(h5pack.DataError, match=r"masks/case0\.npy: it has no namesake"):
        convert(**flags)
    convert(**flags, unmatched=unmatched)
    np.testing.assert_array_equal(values("out.h5", "mask").reshape(-1, 4)[:, 0], expected)


def test_a_pattern_gives_the_name_to_pair_by():
    for number in (1, 2):
        save(f"in/scan_{number}.npy", np.full((1, 2), number))
        save(f"masks/{'ba'[number - 1]}-{number}.npy", np.full((1, 2), number))
    convert(attach={"mask": "masks"}, pair=r"(\d)\.npy")
    equal("mask", values("out.h5"))
    assert compare_sources("out.h5", None) == []


def test_a_sync_does_not_shift_values_that_go_by_position():
    for day in (1, 2, 3):
        write(f"in/{day}.csv", f"x\n{day}\n")
    save("y.npy", [1, 2, 3])
    convert(attach={"y": "y.npy"}, sync=True)
    os.remove("in/2.csv")
    write("in/4.csv", "x\n4\n")
    with pytest.raises(h5pack.DataError, match=r"3\.csv: sources before it have come or gone"):
        convert(attach={"y": "y.npy"}, sync=True)
    assert convert(attach={"y": "y.npy"}, sync=True, pair="position", dry_run=True)["sync"]["added"]
    save("y.npy", [1, 3, 4])
    convert(attach={"y": "y.npy"}, sync=True)
    equal("y", [1, 3, 4])


def test_late_labels_are_not_joined_by_a_field_that_took_the_name_of_their_key():
    write("in/1.csv", "id,x\n1,2\n2,1\n")
    for labels in ("1,3\n", "1,3\n2,4\n"):
        write("labels.csv", f"id,y\n{labels}")
        convert(
            labels="labels.csv", on="id", unmatched="missing", field={"order": "id", "id": "x"}, sync=True
        )
    equal("y", [3, 4])


@pytest.mark.parametrize("path, text", [("in/2.csv", "id,p\n2,new\n"), ("labels.csv", "id,y,p\n1,1,7\n")])
def test_an_added_field_does_not_hide_a_later_column_of_its_name(path, text):
    write("in/1.csv", "id\n1\n")
    write("labels.csv", "id,y\n1,1\n2,2\n")
    flags = {"labels": "labels.csv", "on": "id", "pad_columns": True}
    convert(**flags, sync=True)
    h5pack.attach("out.h5", {"p": [5]}, rows=[0])
    write(path, text)
    with pytest.raises(h5pack.UsageError, match="gives a field 'p', and so did `h5pack attach`"):
        convert(**flags, sync=True)
    equal("p", [5])
    convert(**flags, overwrite=True)
    assert frame()["p"].tolist() in (["", "new"], [7])


def unmasked(fields, path):
    return {name: values[fields["keep"] > 0] for name, values in fields.items()}


def test_added_values_do_not_go_to_other_rows_when_a_mask_makes_the_transform_choose_others():
    save("in/a.npy", [[1, 1], [2, 2]])
    save("masks/a.npy", [1, 0])
    flags = {"attach": {"keep": "masks"}, "transform": unmasked, "workers": 1, "sync": True}
    convert(**flags)
    h5pack.attach("out.h5", {"p": [1.5]})
    save("masks/a.npy", [0, 1])
    with pytest.raises(h5pack.UsageError, match=r"a\.npy now gives other rows"):
        convert(**flags)


def test_dropping_every_row_says_so():
    write("in/1.csv", "id\n1\n")
    write("labels.csv", "id,y\n2,1\n")
    with pytest.raises(h5pack.DataError, match="no rows that have a partner"):
        convert(labels="labels.csv", on="id", unmatched="drop")


def test_position_does_not_give_a_scan_the_mask_of_another_case():
    for scan, mask in ((1, 1), (2, 3), (10, 10)):
        save(f"in/case{scan}_t1.npy", np.full((1, 2), scan))
        save(f"masks/seg-{mask:03}.npy", np.full((1, 2), mask))
    with pytest.raises(h5pack.DataError, match=r"case2_t1\.npy: .*masks/seg-003\.npy.*--pair REGEX"):
        convert(attach={"mask": "masks"})
    convert(attach={"mask": "masks"}, pair=r"0*(\d+)", unmatched="drop")
    equal("mask", [[1, 1], [10, 10]])
    convert(attach={"mask": "masks"}, pair="position", overwrite=True)
    with pytest.raises(h5pack.DataError, match="the names suggest otherwise"):
        h5pack.attach("out.h5", {"again": "masks"})
    os.remove("masks/seg-003.npy")
    save("masks/seg-002.npy", np.full((1, 2), 2))
    convert(attach={"mask": "masks"}, overwrite=True)
    equal("mask", values("out.h5"))


def test_equal_names_are_told_apart_by_their_folders():
    for side, order in (("in", "ab"), ("masks", "Ab")):
        for folder in order:
            save(f"{side}/{folder}/x.npy", np.full((1, 2), ord(folder.lower())))
    convert(["in/b", "in/a"], attach={"mask": "masks"})
    equal("mask", values("out.h5"))


@pytest.mark.parametrize("transform", [None, flip])
@pytest.mark.parametrize(
    "rows, word", [((2, 3), "fewer"), ((4, 1), "more"), ((3, 3), "more"), ((3, 1), "fewer")]
)
def test_each_pair_must_agree_in_rows(rows, word, transform):
    for name, ours, theirs in zip("ab", (3, 2), rows, strict=True):
        save(f"in/{name}.npy", np.ones((ours, 2)))
        save(f"masks/{name}.npy", np.ones((theirs, 2)))
    name = "b" if rows[0] == 3 else "a"
    with pytest.raises(h5pack.DataError, match=rf"masks/{name}\.npy: it has {word} rows than in/{name}\.npy"):
        convert(attach={"mask": "masks"}, transform=transform, workers=1)
    convert()
    with pytest.raises(h5pack.DataError, match=rf"masks/{name}\.npy: it has {word} rows than in/{name}\.npy"):
        h5pack.attach("out.h5", {"mask": "masks"})
    if sum(rows) == 5:
        convert(attach={"mask": "masks"}, pair="position", overwrite=True)
        h5pack.attach("out.h5", {"again": "masks"}, pair="position")


@pytest.mark.parametrize("attached", ["masks", "all.npy"])
@pytest.mark.parametrize("workers", [1, 2])
def test_a_transform_gets_attached_fields(attached, workers):
    rows = np.arange(24).reshape(12, 2)
    for number in range(4):
        save(f"in/{number}.npy", rows[3 * number :][:3])
        save(f"masks/{number}.npy", -rows[3 * number :][:3])
    save("all.npy", -rows)
    write(
        "prep.py",
        "def flip(f, path): return {k: v[::-1] for k, v in f.items()}\n"
        "def half(f, path): return {'x': f['data'] / 2}\n"
        "def cut(f, path): return {'x': f['data'][1:]}",
    )
    flags = {"attach": {"mask": attached}, "workers": workers, "overwrite": True}
    convert(**flags, transform="prep.py:flip")
    equal("mask", -values("out.h5"))
    assert compare_sources("out.h5", None, transform="prep.py:flip") == []
    convert(**flags, transform="prep.py:half")
    equal("mask", -rows)
    with pytest.raises(h5pack.DataError, match="must return 'mask' too"):
        convert(**flags, transform="prep.py:cut")


@pytest.mark.parametrize("how", ["sync", "append", "parts"])
def test_pairs_hold_as_a_store_grows(how):
    flags = {"attach": {"mask": "masks"}, "unmatched": "missing"}
    cases([1, 2], [2])
    if how != "parts":
        convert(**flags, **{how: True})
        cases([3], [])
        convert(**flags, **{how: True})
    cases([4, 5] if how != "parts" else [3, 4, 5], [5])
    if how == "parts":
        for part in range(3):
            h5pack.convert("in", f"{part}.h5", part=(part, 3), **flags)
        h5pack.merge(["0.h5", "1.h5", "2.h5"], "out.h5")
    else:
        assert convert(**flags, **{how: True})["rows_added"] == 4
    np.testing.assert_array_equal(values("out.h5", "mask")[::2, 0], [np.nan, 2, np.nan, np.nan, 5])
    assert compare_sources("out.h5", None) == []
    if how == "sync":
        cases([6], [1, 6])
        convert(**flags, sync=True)
        np.testing.assert_array_equal(values("out.h5", "mask")[::2, 0], [1, 2, np.nan, np.nan, 5, 6])


def test_a_resumed_conversion_keeps_its_pairs():
    flags = {"attach": {"y": "y"}, "unmatched": "missing", "resume": True}
    for number in range(5):
        write(f"in/{number}.csv", f"a,b\n{number},0\n{number},{'1,1' if number == 3 else 1}\n")
        write(f"y/{number}.csv", f"y\n{number}\n{number}\n")
    os.remove("y/1.csv")
    with pytest.raises(h5pack.DataError):
        convert(**flags)
    write("in/3.csv", "a,b\n3,0\n3,1\n")
    assert "resuming after 6 rows" in convert(**flags)["notes"]
    equal("y", np.repeat([0, np.nan, 2, 3, 4], 2))


@pytest.mark.parametrize(
    "flags", [{"attach": {"y": "y.csv"}}, {"labels": "l.csv"}, {"path_field": {"y": "(in)"}}]
)
def test_a_sync_never_drops_a_joined_field(flags):
    write("in/1.csv", "a,b\n1,2\n")
    write("y.csv", "y\n5\n")
    write("l.csv", "file,y\n1,5\n")
    convert(sync=True, **flags)
    with pytest.raises(h5pack.UsageError, match="would drop the store's field 'y'"):
        convert(sync=True)


def test_a_sync_counts_all_rows_of_a_short_attached_file():
    write("in/1.csv", "a,b\n1,2\n3,4\n")
    write("y.csv", "y\n0\n1\n")
    convert(sync=True, attach={"y": "y.csv"})
    write("in/2.csv", "a,b\n5,6\n")
    with pytest.raises(h5pack.DataError, match="has only 2 rows"):
        convert(sync=True, attach={"y": "y.csv"})


@pytest.mark.posix("Windows cannot replace an open file")
def test_a_sync_adds_files_while_the_store_is_read():
    write("in/1.csv", "a,b\n1,2\n")
    convert(sync=True)
    write("in/2.csv", "a,b\n3,4\n")
    with h5pack.open("out.h5") as store:
        assert convert(sync=True)["rows_added"] == 1
        assert store["data"][:].tolist() == [[1, 2]]
    equal("data", [[1, 2], [3, 4]])


# h5pack attach


def test_files_for_a_shuffled_store_need_their_order():
    save("x.npy", np.arange(20.0)[:, None] * np.ones(2))
    save("y.npy", np.arange(20))
    convert("x.npy", shuffle=True)
    with pytest.raises(h5pack.UsageError, match="--order sources"):
        h5pack.attach("out.h5", {"y": "y.npy"})
    h5pack.attach("out.h5", {"y": "y.npy", "name": list(map(str, range(20)))}, order="sources")
    h5pack.attach("out.h5", {"place": "y.npy"}, order="stored")
    found = frame()
    assert found["y"].tolist() == values("out.h5")[:, 0].tolist() == found["name"].astype(int).tolist()
    assert found["place"].tolist() == list(range(20))
    assert compare_sources("out.h5", None) == []
    assert sorted(os.listdir()) == ["out.h5", "x.npy", "y.npy"]


def test_attach_pairs_files_with_the_sources_of_the_store():
    cases([1, 2, 3], [0, 1, 2, 3])
    convert(["in/case3.npy", "in/case1.npy"], stack=True)
    h5pack.attach("out.h5", {"mask": "masks"})
    equal("mask", values("out.h5"))
    assert compare_sources("out.h5", None) == []


@pytest.mark.parametrize("how", ["sync", "append"])
def test_a_field_for_some_rows_is_missing_in_the_others(how):
    write("in/1.csv", "a,b\n1,2\n3,4\n")
    write("in/2.csv", "a,b\n5,6\n")
    convert()
    given = {"p": [30, 10], "kind": ["c", "a"], "list": [[3, 3], [1]], "day": np.array([3, 1], "M8[D]")}
    h5pack.attach("out.h5", given, rows=[2, 0], dtype={"kind": "category"})
    write("in/3.csv", "a,b\n7,8\n")
    convert(**{how: True})
    equal("p", [10, np.nan, 30, np.nan])
    equal("kind", [0, -1, 1, -1])
    equal("day", np.array([1, "NaT", 3, "NaT"], "M8[D]"))
    assert [row.tolist() for row in values("out.h5", "list")] == [[1], [], [3, 3], []]
    write("in/1.csv", "a,b\n0,0\n")
    convert(sync=True)
    equal("p", [np.nan, 30, np.nan])
    assert compare_sources("out.h5", None) == []


@pytest.mark.parametrize("rows", [[0, 0], [0, 2], [-1, 0], [0.5, 1], [1]])
def test_rows_must_name_one_stored_row_for_each_value(rows):
    write("in/1.csv", "a,b\n1,2\n3,4\n")
    convert()
    with pytest.raises(h5pack.H5packError, match="rows"):
        h5pack.attach("out.h5", {"p": [1, 2]}, rows=rows)


def test_an_added_field_outlives_a_new_column():
    write("in/1.csv", "a,b\n1,2\n3,4\n")
    convert(sync=True)
    h5pack.attach("out.h5", {"p": [0.5]}, rows=[1])
    write("in/2.csv", "a,c,b\n5,6,7\n")
    convert(sync=True, pad_columns=True)
    equal("p", [np.nan, 0.5, np.nan])


@pytest.mark.parametrize(("ours", "theirs"), [("uint64", "int64"), ("int64", "uint64")])
def test_a_huge_key_does_not_get_the_label_of_a_negative_one(ours, theirs):
    pd.DataFrame({"id": np.array([5, -1]).astype(ours)}).to_parquet("rows.parquet")
    pd.DataFrame({"id": np.array([-1, 5]).astype(theirs), "y": [1.5, 2.5]}).to_parquet("labels.parquet")
    convert("rows.parquet", labels="labels.parquet", on="id", unmatched="missing")
    equal("y", [2.5, np.nan])
