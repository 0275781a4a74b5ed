"""Dicts of samples, sparse parts in an npz, and the warnings for what an object holds beside its values."""

import io
import json
import pickle
import zipfile
from contextlib import nullcontext
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from objects import columns, dump, pack, refusal, same

from h5pack import H5packWarning

GRID = np.arange(12, dtype=np.float32).reshape(4, 3)
VECTORS = np.arange(600.0).reshape(150, 4)
NAMES = [f"id{n}" for n in range(150)]
DENSE = np.array([[0, 1.5, 0, 0], [0, 0, 0, 0], [2.5, 0, 0, 3.5]])


def warns(text):
    return pytest.warns(H5packWarning, match=text)


def records(keys, first=0):
    return {key: {"a": n, "b": {"c": n + 0.5}} for n, key in enumerate(keys, first)}


@pytest.mark.parametrize("keys", [NAMES, np.arange(150) * 7, np.arange(300).reshape(150, 2)])
def test_many_like_records_give_a_row_for_each_key(keys):
    plain_keys = [tuple(key) if np.ndim(key) else key for key in np.asarray(keys).tolist()]
    files = [dump(records(plain_keys[:140]), "a.pkl"), dump(records(plain_keys[140:], 140), "b.pkl")]
    same(pack(files), key=keys, data=np.arange(150)[:, None] + [0, 0.5])
    assert columns() == ["a", "b.c"]


@pytest.mark.parametrize("indent", [None, 1])
def test_a_json_file_that_is_one_dict_follows_the_same_rules(indent):
    Path("a.json").write_text(json.dumps(records(NAMES), indent=indent))
    same(pack("a.json"), key=NAMES, data=np.arange(150)[:, None] + [0, 0.5])
    Path("twice.json").write_text((Path("a.json").read_text() + "\n") * 2)
    assert pack("twice.json")["data"].shape == (2, 300)
    Path("b.json").write_text(json.dumps(dict(zip(NAMES, VECTORS.tolist(), strict=True)), indent=indent))
    assert "--keyed" in refusal("b.json")
    assert len(pack("b.json", concat=True)) == len(pack("b.json", stack=True)) == 150
    same(pack("b.json", keyed=True), key=NAMES, data=VECTORS)


def test_a_record_keeps_a_key_of_its_own():
    same(pack(dump({"p": {"key": "q"}}), keyed=True), key=["q"], key_2=["p"])


def test_few_keys_are_fields_unless_keyed():
    path = dump({3: GRID[0], 5: GRID[1]})
    same(pack(path), **{"3": GRID[0], "5": GRID[1]})
    same(pack(path, keyed=True), key=np.array([3, 5]), data=GRID[:2])


def test_many_named_arrays_need_a_flag():
    path = dump(dict(zip(NAMES, VECTORS, strict=True)))
    assert "--keyed" in refusal(path)
    assert len(pack(path, concat=True)) == 150
    same(pack(path, keyed=True), key=NAMES, data=VECTORS)
    np.savez("a.npz", **dict(zip(NAMES, VECTORS, strict=True)))
    same(pack("a.npz", keyed=True), key=NAMES, data=VECTORS)


@pytest.mark.parametrize(
    ("samples", "fields"),
    [
        ({"p": GRID, "q": GRID[:1]}, {"data": [GRID, GRID[:1]]}),
        ({"p": (GRID, 3), "q": (GRID, 4)}, {"x": np.stack([GRID, GRID]), "y": np.array([3, 4])}),
        ({"p": 0.5, "q": None}, {"data": np.array([0.5, np.nan])}),
        ({"p": "owl", "q": "wren"}, {"data": ["owl", "wren"]}),
    ],
)
def test_keyed_values_are_read_as_their_list_would_be(samples, fields):
    same(pack(dump(samples), keyed=True), key=["p", "q"], **fields)


def test_keys_that_make_no_field_become_text():
    samples = {("owl", n): vector for n, vector in enumerate(VECTORS)}
    same(pack(dump(samples)), key=[f'["owl", {n}]' for n in range(150)], data=VECTORS)


def test_a_transform_gets_the_fields_of_a_plain_conversion():
    np.savez("a.npz", **sparse_parts("x_", "csr"), y=np.arange(3))
    for path in ("a.npz", dump(records(NAMES))):
        same(pack(path, transform=lambda fields, path: fields), **pack(path))


def sparse_parts(prefix, format, dense=DENSE):
    matrix = pytest.importorskip("scipy.sparse").coo_matrix(dense).asformat(format)
    return {prefix + part: getattr(matrix, part) for part in ("data", "indices", "indptr", "shape")}


@pytest.mark.parametrize("format", ["csr", "csc"])
@pytest.mark.parametrize(("prefix", "name"), [("x_", "x"), ("x.", "x"), ("", "data")])
def test_sparse_parts_give_dense_rows(format, prefix, name):
    np.savez("a.npz", **sparse_parts(prefix, format), rate=2)
    same(pack("a.npz"), rate=np.full(3, 2), **{name: DENSE})


def test_a_square_matrix_must_name_its_format_to_be_sure():
    square = DENSE[:, :3]
    for format in ("csr", "csc"):
        np.savez("a.npz", **sparse_parts("x_", format, square), y=np.arange(3))
        assert "--sparse csr" in refusal("a.npz")
        same(pack("a.npz", sparse=format), x=square, y=np.arange(3))
        same(pack("a.npz", drop="x"), y=np.arange(3))
        np.savez("a.npz", **sparse_parts("x_", format, square), **sparse_parts("z_", format))
        same(pack("a.npz"), x=square, z=DENSE)
        np.savez("a.npz", **sparse_parts("x_", format, square + square.T))
        same(pack("a.npz"), x=square + square.T)
    np.savez("a.npz", **sparse_parts("x_", "csc", DENSE[:, :3]), x_format="csc")
    same(pack("a.npz"), x=DENSE[:, :3])


def test_members_beside_a_sparse_matrix_must_fit_it():
    np.savez("a.npz", **sparse_parts("a_", "csr"), **sparse_parts("b_", "csr", DENSE[:2]), y=np.arange(3))
    assert "'b' has 2; --drop" in refusal("a.npz")
    same(pack("a.npz", drop="b"), a=DENSE, y=np.arange(3))
    same(pack("a.npz", drop="a,y"), b=DENSE[:2])


def test_too_few_row_pointers_are_no_rows_of_zeros():
    np.savez("a.npz", **sparse_parts("", "csr") | {"shape": (5, 4)}, format="csr")
    assert "row pointers" in refusal("a.npz")


def test_every_member_of_an_npz_is_stored_or_dropped():
    np.save(file := io.BytesIO(), GRID)
    with zipfile.ZipFile("a.npz", "w") as archive:
        archive.writestr("x.npy", file.getvalue())
        archive.writestr("x", file.getvalue() * 2)
        archive.writestr("about.txt", "words")
    assert "'x_2': more follows its array; --drop" in refusal("a.npz")
    assert "'about.txt'" in refusal("a.npz", drop="x_2")
    same(pack("a.npz", drop="x_2,about.txt"), x=GRID)


def test_the_attrs_of_a_frame_are_named():
    frame = pd.DataFrame(GRID)
    frame.attrs["unit"] = "mm"
    with warns(r"attrs\[unit\]"):
        same(pack(dump(frame)), data=GRID)


@pytest.mark.parametrize("index", [None, [7, 5, 3, 1]])
@pytest.mark.parametrize("wrap", [lambda s: (s, GRID), lambda s: [s, s], lambda s: [{"v": s}]])
def test_the_index_of_an_inner_series_is_named(wrap, index):
    with warns(r"\.index' is not stored") if index else nullcontext():
        pack(dump(wrap(pd.Series(GRID[:, 0], index))))


def test_an_inner_index_that_holds_data_is_a_field():
    days = pd.date_range("2020", periods=4, name="day", unit="s")
    series, stamps = pd.Series(GRID[:, 0], days), days.to_numpy()
    pair = dump((pd.DataFrame(GRID, days), series))
    same(pack(pair), x=GRID, y=GRID[:, 0], **{"x.day": stamps})
    same(pack(pair, drop="x.day"), x=GRID, y=GRID[:, 0])
    same(pack(dump([series] * 2)), data=np.array([series] * 2), **{"data.day": np.array([stamps] * 2)})
    for one_row in ({"v": series, "n": 1}, [{"v": series}], pd.DataFrame({"v": [series]})):
        rows = pack(dump(one_row))
        same({"v": rows["v"], "day": rows["v.day"]}, v=GRID[None, :, 0], day=stamps[None])


def test_inner_pandas_objects_line_up_by_their_labels():
    x, y = pd.Series([1, 2, 3], list("abc")), pd.Series([30, 10, 20], list("cab"))
    same(pack(dump((x, y))), x=np.array([1, 2, 3]), y=np.array([10, 20, 30]), **{"x.index": list("abc")})
    for rows, field in (([x, y], "data"), ([{"v": x}, {"v": y}], "v")):
        same(pack(dump(rows)), **{field: np.array([[1, 2, 3], [10, 20, 30]])})
        assert columns(field) == list("abc")
    assert "the labels 'c', 'a', 'z' here" in refusal(dump([x, y.rename({"b": "z"})]))


def test_times_with_and_without_a_zone_do_not_mix():
    times = [pd.Timestamp("2020-01-01"), pd.Timestamp("2020-01-01", tz="Asia/Tokyo")]
    assert "zone" in refusal(dump({"t": times, "n": [1, 2]}))


def test_frames_in_a_list_are_matched_by_name_and_never_rounded():
    frame = pd.DataFrame({"a": [1], "b": [0.5]})
    same(pack(dump([frame, frame[["b", "a"]]])), data=np.array([[[1, 0.5]]] * 2))
    assert columns() == ["a", "b"]
    refusal(dump([pd.DataFrame({"a": [2**60 + 1], "b": [0.5]})] * 2))


@pytest.mark.parametrize("text", ['{"a": 1, "a": 2}\n', '[\n{"a": 1,\n"a": 2}]'])
def test_a_repeated_json_key_keeps_both_values(text):
    Path("a.json").write_text(text)
    with warns("becomes 'a_2'"):
        same(pack("a.json"), data=np.array([[1, 2]]))


@pytest.mark.parametrize("text", ['{"a": 0.5}\n{"a": 12E400}\n', '[\n{"a": 0.5}, {"a": 12E400}]'])
def test_a_finite_json_number_never_becomes_infinite(text):
    Path("a.json").write_text(text)
    with warns("stored as text"):
        same(pack("a.json"), a=["0.5", "12E400"])


def test_a_text_pickle_may_have_crlf_and_a_last_line_end():
    data = pickle.dumps({"x": GRID, "y": ["a\nb", "c\r", "", "d"]}, 0) + b"\n"
    for name, content in (("lf.pkl", data), ("crlf.pkl", data.replace(b"\n", b"\r\n"))):
        Path(name).write_bytes(content)
        same(pack(name), x=GRID, y=["a\nb", "c\r", "", "d"])
    Path("binary.pkl").write_bytes(pickle.dumps(GRID, 2).replace(b"\n", b"\r\n"))
    assert "line endings" in refusal("binary.pkl")


@pytest.mark.parametrize("trust", [False, True])
def test_every_object_of_an_old_torch_file_is_read(trust):
    torch = pytest.importorskip("torch")
    with open("a.pt", "wb") as file:
        for row in GRID:
            torch.save(torch.tensor(row), file, _use_new_zipfile_serialization=False)
    same(pack("a.pt", trust_pickle=trust), data=GRID)
