"""Rows that are put together from several files, and what happens to bad ones."""

import os
import pickle
from pathlib import Path

import numpy as np
import plain
import pytest
from numpy.testing import assert_array_equal

import h5pack
from h5pack import DataError, H5packWarning, UsageError

KEY = r"exp(\d+)_"


def convert(sources, **flags):
    h5pack.convert(sources, "out.h5", overwrite=True, **flags)
    return plain.read("out.h5")


def write(path, text):
    Path(path).parent.mkdir(exist_ok=True, parents=True)
    Path(path).write_text(text)


@pytest.fixture
def samples():
    data = np.random.default_rng(0).random((11, 12, 4, 2))
    os.mkdir("csv")
    for sample, file in np.ndindex(11, 12):
        np.savetxt(f"csv/exp{sample}_{file}.csv", data[sample, file], delimiter=",")
    return data


@pytest.mark.parametrize("joined", [True, False])
def test_samples_are_stacked_in_natural_order(samples, joined, monkeypatch):
    if not joined:
        monkeypatch.setattr("h5pack.ingest.reader.read_many", lambda *_: None)
    rows = convert("csv", sample_key=KEY)
    assert_array_equal(rows["data"], samples)
    assert rows["key"] == [str(n) for n in range(11)]
    assert plain.provenance("out.h5")[1] == [[n, 12 * n, 0] for n in range(11)]


def test_a_sample_may_lie_across_folders():
    for folder, offset in (("left", 0), ("right", 10)):
        for sample in (1, 2):
            os.makedirs(f"d/{folder}", exist_ok=True)
            np.save(f"d/{folder}/exp{sample}_.npy", np.array([sample + offset]))
    assert convert("d", sample_key=KEY)["data"].tolist() == [[[1], [11]], [[2], [12]]]


def test_a_sample_with_a_missing_extra_or_odd_file_is_named(samples):
    os.rename("csv/exp0_3.csv", "spare")
    with pytest.raises(DataError, match="sample '0' has 11 files, but most have 12"):
        convert("csv", sample_key=KEY)
    assert [len(row) for row in convert("csv", sample_key=KEY, ragged=True)["data"]] == [11] + [12] * 10
    np.savetxt("csv/exp0_3.csv", np.ones((5, 2)) / 3, delimiter=",")
    with pytest.raises(DataError, match=r"exp0_3.csv.*\(5, 2\)"):
        convert("csv", sample_key=KEY)
    write("csv/other.csv", "1,2\n")
    with pytest.raises(DataError, match=r"other.csv.*--exclude"):
        convert("csv", sample_key=KEY)


@pytest.mark.parametrize(
    ("text", "name"),
    [
        ("exp,y\n" + "".join(f"{n},{n * n}\n" for n in reversed(range(12))), "y"),
        ("".join(f"{n},{n * n}\n" for n in range(11)), "label"),
        (",".join(map(str, range(11))) + "\n" + ",".join(str(n * n) for n in range(11)) + "\n", "label"),
    ],
)
def test_labels_by_first_column_or_by_header(samples, text, name):
    write("csv/labels.csv", text)
    labels = convert("csv", sample_key=KEY, labels="csv/labels.csv")[name]
    assert (labels.dtype, labels.tolist()) == (np.int64, [n * n for n in range(11)])


def test_labels_join_by_file_stem_as_text():
    write("d/007.csv", "x\n1\n2\n")
    write("d/7.csv", "x\n3\n")
    write("labels.csv", "file,animal,weight\n7,owl,1.5\n007,cat,4\n")
    rows = convert("d", labels="labels.csv", dtype="animal=category")
    assert sorted(zip(rows["data"][:, 0], rows["animal"], rows["weight"], strict=True)) == [
        (1, "cat", 4),
        (2, "cat", 4),
        (3, "owl", 1.5),
    ]
    write("labels.csv", "file,animal\n7,owl\n")
    with pytest.raises(DataError, match="no label for 1 key: '007'"):
        convert("d", labels="labels.csv")
    write("labels.csv", "file,animal\n7,owl\n007,cat\n7,dog\n")
    with pytest.raises(DataError, match="'7' has 2 labels"):
        convert("d", labels="labels.csv")


def test_path_field():
    for path in ("d/owl/1.csv", "d/owl/2.csv", "d/cat/1.csv"):
        write(path, "x\n1\n2\n")
    assert convert("d", path_field=r"y=d/(\w+)/")["y"] == ["cat"] * 2 + ["owl"] * 4


def test_attach_pairs_rows_across_any_file_boundaries():
    x = np.arange(20.0).reshape(10, 2)
    np.save("x1.npy", x[:3])
    np.save("x2.npy", x[3:])
    np.save("y.npy", np.arange(10, dtype=np.int8))
    write("z1.csv", "z\n" + "5\n" * 6)
    write("z2.csv", "z\n" + "6\n" * 4)
    rows = convert("x*.npy", attach={"y": "y.npy", "z": "z*.csv"})
    assert plain.exact(rows) == plain.exact(
        {"data": x, "y": np.arange(10, dtype=np.int8), "z": np.array([5] * 6 + [6] * 4)}
    )


@pytest.mark.parametrize(("rows", "message"), [(2, "only 2 rows"), (5, "5 rows, but the sources have 3")])
def test_attached_rows_must_add_up(rows, message):
    np.save("x.npy", np.zeros((3, 2)))
    np.save("y.npy", np.arange(rows))
    with pytest.raises(DataError, match=f"--attach y has {message}"):
        convert("x.npy", attach="y=y.npy")


def test_a_skipped_row_takes_its_attached_row_along():
    write("x.csv", "a,b\n1,1\n2\n3,3\n4,400\n5,5\n")
    np.save("y.npy", np.array([1, 2, 3, 4, 5]))
    with pytest.warns(H5packWarning):
        rows = convert("x.csv", attach="y=y.npy", on_error="skip-row", dtype="uint8")
    assert rows["y"].tolist() == rows["data"][:, 0].tolist() == [1, 3, 5]


def test_a_transform_runs_once_a_file_before_casts_and_stacking(samples):
    def scale(fields, path):
        with open("calls", "a") as calls:
            calls.write(f"{os.getpid()} {path}\n")
        return {"data": np.floor(fields["data"] * 100), "top": fields["data"].max()}

    rows = convert("csv", sample_key=KEY, transform=scale, dtype="data=uint8", workers=2)
    assert plain.exact({"data": rows["data"]}) == plain.exact(
        {"data": np.floor(samples * 100).astype(np.uint8)}
    )
    assert_array_equal(rows["top"], samples.max(axis=(2, 3)))
    processes, paths = zip(*(line.split() for line in Path("calls").read_text().splitlines()), strict=True)
    assert sorted(paths) == sorted(map(Path.as_posix, Path("csv").iterdir()))
    assert str(os.getpid()) not in processes


def test_a_transform_may_filter_rows_and_add_scalars():
    write("t.csv", "x,name\n1,a\n2,b\n3,c\n")

    def keep_odd(fields, path):
        odd = fields["data"][:, 0] % 2 == 1
        return {"data": fields["data"][odd], "name": fields["name"][odd], "file": path}

    rows = convert("t.csv", transform=keep_odd)
    assert (rows["data"].tolist(), rows["name"], rows["file"]) == ([[1], [3]], ["a", "c"], ["t.csv"] * 2)


def test_a_transform_sees_a_one_row_object_as_it_was_saved():
    Path("a.pkl").write_bytes(pickle.dumps(np.arange(6)))
    assert convert("a.pkl", transform=lambda fields, _: {"data": fields["data"][:2]})["data"].tolist() == [
        [0, 1]
    ]


def test_a_failing_transform_shows_its_own_traceback(cli):
    write("t.csv", "x\n1\n")
    write("prep.py", "def scale(fields, path):\n    return 1 / 0\n")
    message = cli("convert", "t.csv", "-o", "out.h5", "--transform", "prep.py:scale", code=1).stderr
    assert all(part in message for part in ("t.csv", 'prep.py", line 2, in scale', "ZeroDivisionError"))
    assert "ingest" not in message
    cli("convert", "t.csv", "-o", "out.h5", "--transform", "prep.py:nope", code=2)


def test_like_keeps_types_codes_and_tuning():
    write("train.csv", "zip,x,kind,label\n007,1.5,owl,1\n100,2.5,cat,0\n")
    write("test.csv", "kind,x,zip\ncat,3,200\ndog,4,300\n")
    h5pack.convert(
        "train.csv",
        "train.h5",
        field="y=label",
        dtype=["float32", "kind=category", "zip=text"],
        compression="gzip",
    )
    with pytest.warns(H5packWarning) as caught:
        rows = convert("test.csv", like="train.h5")
    assert [("no 'y'" in str(w.message), "'dog'" in str(w.message)) for w in caught] == [
        (True, False),
        (False, True),
    ]
    assert (list(rows), rows["zip"], rows["data"].dtype) == (
        ["data", "zip", "kind"],
        ["200", "300"],
        np.float32,
    )
    with h5pack.open("out.h5") as store:
        assert store["kind"][:].tolist() == [1, 2]
    assert plain.manifest("out.h5")["tuning"]["compression"] == "gzip:1"


def test_a_skipped_row_is_recorded_and_ends_a_segment():
    write("t.csv", "a,b\n1,2\n3\n5,6\n7,8\n9,1000\n11,12\n")
    with pytest.warns(H5packWarning, match=r"skipped t.csv, line [36]"):
        rows = convert("t.csv", on_error="skip-row", dtype="uint8")
    assert rows["data"][:, 0].tolist() == [1, 5, 7, 11]
    assert plain.provenance("out.h5")[1] == [[0, 0, 0], [1, 0, 2], [3, 0, 5]]
    assert plain.manifest("out.h5")["skipped_rows"] == 2


@pytest.mark.parametrize("shuffle", [False, True])
def test_a_skipped_file_leaves_no_row_or_category(shuffle):
    write("1.csv", "x,kind\n1,owl\n")
    write("2.csv", "x,kind\n" + "2,ghost-of-a-category\n" * 300_000 + "2,2,2\n" + "2,more\n" * 10)
    Path("3.pkl").write_bytes(b"\x80\x04\x95 cut short")
    write("4.csv", "x,kind\n4,cat\n")
    with pytest.warns(H5packWarning, match=r"2.csv, line 300002|3.pkl"):
        rows = convert("[1-4].*", on_error="skip-file", dtype="kind=category", shuffle=shuffle, memory="8M")
    assert sorted(zip(rows["data"][:, 0], rows["kind"], strict=True)) == [(1, "owl"), (4, "cat")]
    assert plain.manifest("out.h5")["skipped_files"] == 2
    with h5pack.open("out.h5") as store:
        assert list(store["kind"].categories) == ["owl", "cat"]


def test_empty_shards_get_one_warning_and_no_rows_is_an_error():
    for name, text in {"1.csv": "", "2.csv": "x,y\n", "3.csv": "x,y\n1,2\n", "4.csv": ""}.items():
        write(name, text)
    with pytest.warns(H5packWarning, match=r"1.csv has no rows") as caught:
        assert convert("*.csv")["data"].tolist() == [[1, 2]]
    assert len(caught) == 1
    with pytest.warns(H5packWarning), pytest.raises(DataError, match="no rows"):
        convert(["1.csv", "2.csv"])


def test_attach_cannot_skip_files():
    with pytest.raises(UsageError):
        convert("x.npy", attach="y=y.npy", on_error="skip-file")
