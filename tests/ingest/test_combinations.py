"""Flags that meet: a store that is merged, appended to or verified equals the one made in a single run."""

import json
import os
import pickle
import threading
from pathlib import Path

import numpy as np
import pandas as pd
import plain
import pytest

import h5pack
from h5pack import DataError, H5packWarning, UsageError
from h5pack.formats.table import BLOCK_BYTES
from h5pack.ingest.compare import compare_sources


def save(folder, suffix, *contents, first=0):
    Path(folder).mkdir(exist_ok=True)
    for number, content in enumerate(contents, first):
        path = Path(f"{folder}/{number}.{suffix}")
        if suffix == "npy":
            np.save(path, content)
        else:
            path.write_bytes(pickle.dumps(content) if suffix == "pkl" else content.encode())


def values(name, path="out.h5"):
    return [row if isinstance(row, str) else row.tolist() for row in plain.read(path)[name]]


def merged(parts, **flags):
    for index in range(parts):
        h5pack.convert("x", f"part{index}.h5", part=(index, parts), **flags)
    h5pack.merge("part*.h5", "out.h5")
    h5pack.convert("x", "whole.h5", **flags)
    assert plain.exact(plain.read("out.h5")) == plain.exact(plain.read("whole.h5"))
    assert plain.provenance("out.h5") == plain.provenance("whole.h5")
    for path in Path().glob("*.h5"):
        assert compare_sources(str(path), None) == []


def test_merged_parts_list_attached_files_as_one_machine_does():
    save("x", "npy", *np.ones((3, 1, 2)))
    save("y", "npy", [1], [2], [3])
    save("z", "npy", [4], [5], [6])
    merged(4, attach={"y": "y", "z": "z"})
    assert (values("y"), values("z")) == ([1, 2, 3], [4, 5, 6])


def test_merge_makes_lists_ragged_when_parts_differ_in_length():
    save("x", "jsonl", '{"a": [1, 2]}\n', '{"a": [3.5]}\n')
    merged(2, field={"b": "a"})
    assert values("b") == [[1, 2], [3.5]]


@pytest.mark.parametrize("layout", ["stack", "ragged"])
def test_one_new_pair_of_files_is_attached_like_those_before(layout):
    save("x", "npy", *np.ones((2, 2, 2)))
    save("y", "npy", [1, 2], [3, 4])
    h5pack.convert("x", "out.h5", attach={"y": "y"}, **{layout: True})
    save("x", "npy", np.ones((2, 2)), first=2)
    save("y", "npy", [5, 6], first=2)
    h5pack.convert("x", "out.h5", attach={"y": "y"}, append=True)
    assert values("y") == [[1, 2], [3, 4], [5, 6]]
    assert compare_sources("out.h5", None) == []


def test_attached_cells_that_are_to_be_text_keep_their_spelling():
    save("x", "npy", np.ones((3, 2)))
    save("y", "csv", "code\n1.10\n1.1\n1e3\n")
    h5pack.convert("x", "out.h5", attach={"y": "y"}, dtype={"y": "category"})
    assert values("y") == ["1.10", "1.1", "1e3"]


def test_appended_labels_and_attachments_are_text_where_the_store_has_text():
    flags = {"attach": {"y": "y"}, "labels": "labels.csv", "append": True}
    for number, (one, other) in enumerate([("a", "b"), ("1.10", "2")]):
        save("x", "npy", np.ones((2, 2)), first=number)
        save("y", "csv", f"code\n{one}\n{other}\n", first=number)
        Path("labels.csv").write_text(f"file,kind\n{number},{one}\n")
        h5pack.convert("x", "out.h5", **flags)
    assert (values("y"), values("kind")) == (["a", "b", "1.10", "2"], ["a", "a", "1.10", "1.10"])


def test_skip_row_leaves_out_a_row_whose_attached_value_does_not_fit():
    save("x", "npy", [[1], [2], [3]])
    save("y", "npy", [7, 300, 9])
    with pytest.warns(H5packWarning, match="300 does not fit uint8"):
        h5pack.convert("x", "out.h5", attach={"y": "y"}, dtype={"y": "uint8"}, on_error="skip-row")
    assert (values("data"), values("y")) == ([[1], [3]], [7, 9])
    assert compare_sources("out.h5", None) == []


@pytest.mark.parametrize("table", ["0,1.10\n1,1.1\n2,3\n", "0,1,2\n1.10,1.1,3\n"])
def test_unnamed_labels_that_are_to_be_categories_keep_their_spelling(table):
    save("x", "npy", *np.ones((3, 2)))
    Path("labels.csv").write_text(table)
    h5pack.convert("x", "out.h5", labels="labels.csv", dtype={"label": "category"})
    assert values("label") == ["1.10", "1.1", "3"]


def test_labels_under_a_header_of_keys_may_mix_words_and_numbers():
    save("x", "npy", *np.ones((3, 2)))
    Path("labels.csv").write_text("0,1,2\ncat,1,2.50\n")
    h5pack.convert("x", "out.h5", labels="labels.csv")
    assert values("label") == ["cat", "1", "2.50"]


@pytest.mark.parametrize("flags", [{"labels": "labels.csv"}, {"attach": {"y": "y"}}])
def test_an_append_that_forgets_labels_or_attachments_is_refused(flags):
    save("x", "npy", [1, 2])
    save("y", "npy", [7])
    Path("labels.csv").write_text("file,y\n0,7\n1,8\n")
    h5pack.convert("x", "out.h5", **flags)
    save("x", "npy", [3, 4], first=1)
    with pytest.raises(UsageError, match=f"made with --{next(iter(flags))} .* again"):
        h5pack.convert("x", "out.h5", append=True, on_error="skip-file")


@pytest.mark.parametrize(
    ("shards", "name", "expected"),
    [
        ([pd.DataFrame({"a": [1, 2]}), pd.DataFrame({"a": [3, 4]}, index=[7, 4])], "index", [0, 1, 7, 4]),
        ([[{"a": 1}], [{"a": 2, "b": "x"}]], "b", ["", "x"]),
    ],
)
def test_a_column_that_only_a_later_pickle_has_is_verified_and_appended_to(shards, name, expected):
    save("x", "pkl", *shards)
    h5pack.convert("x", "out.h5")
    save("x", "pkl", shards[0], first=2)
    h5pack.convert("x", "out.h5", append=True)
    assert values(name) == expected + expected[: len(shards[0])]
    assert compare_sources("out.h5", None) == []


def test_an_append_that_skipped_every_file_verifies():
    save("x", "csv", "a,b\n1,2\n")
    h5pack.convert("x", "out.h5")
    save("x", "csv", "a,b\n1,2\n3\n", first=1)
    with pytest.warns(H5packWarning, match="skipped"):
        h5pack.convert("x", "out.h5", append=True, on_error="skip-file")
    assert compare_sources("out.h5", None) == []


@pytest.mark.parametrize("flags", [{"like": "out.h5", "output": "test.h5"}, {"append": True}])
def test_a_store_is_not_given_values_rounded_for_another_type(flags):
    save("x", "csv", "a,b\n1,2\n", "a,b\n0.1,2\n")
    h5pack.convert("x/0.csv", "out.h5")
    flags = {"output": "out.h5", **flags}
    with pytest.raises(UsageError, match="asks for float32, but the store's 'data' is float64"):
        h5pack.convert("x/1.csv", dtype="float32", **flags)
    h5pack.convert("x/1.csv", dtype="float64", **flags)
    assert values("data", flags["output"])[-1] == [0.1, 2]


def test_an_extra_column_in_an_append_is_named():
    save("x", "csv", "a,b\n1,2\n", "a,b,z\n3,4,5\n")
    h5pack.convert("x/0.csv", "out.h5")
    with pytest.raises(DataError, match=r"adds 'z'; .*--drop"):
        h5pack.convert("x", "out.h5", append=True)
    h5pack.convert("x", "out.h5", append=True, drop="z")
    assert values("data") == [[1, 2], [3, 4]]


@pytest.mark.posix("it makes a named pipe in a folder")
def test_a_late_key_on_a_pipe_is_explained():
    os.mkfifo("pipe")
    text = (json.dumps({"a": "x" * 1000}) + "\n") * (BLOCK_BYTES // 800) + '{"a": "x", "late": 1}\n'
    feeder = threading.Thread(target=Path("pipe").write_text, args=[text], daemon=True)
    feeder.start()
    with pytest.raises(DataError, match=r"adds 'late'; .*a pipe's first rows"):
        h5pack.convert("pipe", "out.h5")
    feeder.join()


def test_a_skipped_row_ends_a_segment_under_a_transform_too():
    save("x", "csv", "a,b\n1,2\n3\n5,6\n")
    with pytest.warns(H5packWarning, match="skipped"):
        h5pack.convert("x", "out.h5", transform=lambda fields, path: fields, on_error="skip-row")
    assert plain.provenance("out.h5")[1] == [[0, 0, 0], [1, 0, 2]]


def test_like_leaves_out_a_label_that_json_records_lack():
    save("x", "jsonl", '{"label": 1, "a": 0.5, "b": 2}\n', '{"a": 1.5}\n', '{"a": 2.5, "label": 7}\n')
    h5pack.convert("x/0.jsonl", "train.h5", field={"y": "label"})
    with pytest.warns(H5packWarning, match="no 'y'"):
        h5pack.convert("x/1.jsonl", "out.h5", like="train.h5")
    assert list(plain.read("out.h5")) == ["data"]
    np.testing.assert_array_equal(values("data"), [[1.5, np.nan]])
    assert compare_sources("out.h5", None) == []
    h5pack.convert(["x/2.jsonl", "x/0.jsonl"], "valid.h5", like="train.h5")
    assert values("y", "valid.h5") == [7, 1]
    np.testing.assert_array_equal(values("data", "valid.h5"), [[2.5, np.nan], [0.5, 2]])


@pytest.mark.parametrize(
    ("unsettled", "one", "other"), [("01/02/2024", "21/02/2024", "02/21/2024"), ("2", "2,5", "2.5")]
)
def test_parts_that_settled_a_spelling_differently_are_not_merged(unsettled, one, other):
    start = "x;t\n" + f"1;{unsettled}\n" * 12_000
    save("x", "csv", f"{start}1;{one}\n", f"{start}1;{other}\n")
    for index in range(2):
        h5pack.convert("x", f"part{index}.h5", part=f"{index}/2", delimiter=";")
    with pytest.raises(DataError, match=r"part0.h5, column 't': its decimal mark, or its order of day"):
        h5pack.merge("part*.h5", "out.h5")


def test_a_late_huge_integer_in_an_attached_file_is_verified_and_appended():
    labels = [*[1] * 12_000, 2**53 + 3]
    for night in range(2):
        save("x", "csv", "a,b\n" + "1,2\n" * len(labels), first=night)
        save("y", "csv", "y\n" + "".join(f"{label}\n" for label in labels), first=night)
        h5pack.convert("x", "out.h5", attach={"y": "y"}, append=night > 0)
    assert values("y") == 2 * labels
    assert compare_sources("out.h5", None) == []
