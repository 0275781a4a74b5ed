"""What counts as a row in arrays, lists, tuples and dicts, and that every value arrives unchanged."""

import collections
import datetime
import decimal
import pickle
from pathlib import Path

import h5py
import numpy as np
import plain
import pytest
from numpy.testing import assert_array_equal
from objects import dump, pack, refusal, same

import h5pack
from h5pack.formats.objects.rows import object_jobs, object_table
from h5pack.formats.objects.values import as_values
from h5pack.formats.options import ReadOptions

GRID = np.arange(12, dtype=np.float32).reshape(4, 3)


@pytest.mark.parametrize("row", [np.array([1.5, 2, 3]), [1.5, 2, 3], np.array([1.5, 2, 3], object)])
def test_a_flat_array_or_list_is_one_row_or_a_column(row):
    files = [dump(row, "a.pkl"), dump(row, "b.pkl")]
    same(pack(files), data=np.array([[1.5, 2, 3]] * 2))
    same(pack(files, concat=True), data=np.array([1.5, 2, 3] * 2))


def test_an_attached_flat_array_is_a_column():
    np.save("x.npy", GRID)
    np.save("y.npy", np.arange(4))
    same(pack("x.npy", attach={"y": "y.npy"}), data=GRID, y=np.arange(4))


@pytest.mark.parametrize(
    ("rows", "dtype"), [(GRID, "f4"), (list(GRID), "f4"), (GRID.tolist(), "f8"), (GRID.astype(object), "f8")]
)
def test_more_dimensions_are_rows_unless_stacked(rows, dtype):
    same(pack(dump(rows)), data=GRID.astype(dtype))
    same(pack(dump(rows), stack=True), data=GRID.astype(dtype)[None])


def test_unequal_arrays_are_ragged_rows():
    rows = [GRID, GRID[:1], GRID[:0]]
    same(pack(dump(rows)), data=rows)
    same(pack([dump(GRID, "a.pkl"), dump(GRID[:1], "b.pkl")], ragged=True), data=rows[:2])


@pytest.mark.parametrize("rows", [[GRID, GRID], [GRID, GRID[:1]]])
def test_alike_arrays_are_joined_as_lists_are(rows):
    rows = [row.astype(float) for row in rows]
    same(pack(dump(rows)), **pack(dump([row.tolist() for row in rows], "lists.pkl")))


def test_a_list_of_strings_is_rows_of_text():
    same(pack(dump(["a", "é", None])), data=["a", "é", ""])


def test_a_cifar_batch_is_rows_with_its_scalar_repeated():
    batch = {b"batch_label": b"one", b"labels": [3, 1, 4, 1], b"data": GRID, b"filenames": [b"a"] * 4}
    same(
        pack(dump(batch)),
        batch_label=["one"] * 4,
        labels=np.array([3, 1, 4, 1]),
        data=GRID,
        filenames=["a"] * 4,
    )


def test_one_array_beside_scalars_is_one_row():
    sample = {"x": GRID, "y": 7, "meta": {"name": "owl", "at": datetime.date(2020, 1, 2)}}
    rows = pack(dump(sample))
    same(
        rows,
        x=GRID[None],
        y=np.array([7]),
        **{"meta.name": ["owl"], "meta.at": np.array(["2020-01-02"], "M8[D]")},
    )
    same(pack(dump({"x": GRID, "y": 7}), concat=True), x=GRID, y=np.array([7] * 4))


def test_unequal_lengths_are_one_row():
    path = dump({"x": GRID, "box": [1, 2]})
    same(pack(path), x=GRID[None], box=np.array([[1, 2]]))
    assert "'x' has 4, 'box' has 2" in refusal(path, concat=True)


def test_a_dict_in_npz_or_npy_follows_the_same_rule():
    batch = {"x": GRID, "y": np.arange(4), "rate": np.float64(0.5)}
    np.savez("a.npz", **batch)
    np.save("a.npy", batch)
    for path in ("a.npz", "a.npy"):
        same(pack(path), x=GRID, y=np.arange(4), rate=np.full(4, 0.5))


def test_dropping_a_key_gets_past_what_cannot_be_stored():
    path = dump({"x": GRID, "y": np.arange(4), "classes": ["cat", "dog"], "junk": {1, 2}})
    assert "--drop" in refusal(path)
    same(pack(path, drop="classes,junk"), x=GRID, y=np.arange(4))


def test_dropping_a_scalar_does_not_change_what_a_row_is():
    same(pack(dump({"x": GRID, "y": 7}), drop="y"), x=GRID[None])


def test_tuples_are_dicts():
    labels = np.arange(4)
    same(pack(dump((GRID, labels))), x=GRID, y=labels)
    same(pack(dump((GRID, 3))), x=GRID[None], y=np.array([3]))
    same(pack(dump(list(zip(GRID, range(4), strict=True)))), x=GRID, y=labels)
    same(pack(dump((GRID, labels, list("abcd")))), f0=GRID, f1=labels, f2=list("abcd"))


def test_every_object_in_a_file_is_read():
    with open("many.pkl", "wb") as pickles, open("many.npy", "wb") as arrays:
        for protocol, row in enumerate(GRID, 2):
            pickle.dump(row, pickles, protocol)
            np.save(arrays, row)
    same(pack("many.pkl"), data=GRID)
    same(pack("many.npy"), data=GRID)


def test_each_object_in_a_file_is_stacked_by_itself():
    Path("two.pkl").write_bytes(pickle.dumps(GRID) + pickle.dumps(GRID + 1))
    same(pack("two.pkl", stack=True), data=np.stack([GRID, GRID + 1]))


@pytest.mark.parametrize(
    "twin",
    [
        GRID.astype(">f4"),
        np.asfortranarray(GRID),
        np.repeat(GRID, 2, axis=1)[:, ::2],
        np.ma.array(GRID),
        GRID.view(np.matrix),
    ],
    ids=["big-endian", "fortran", "strided", "unmasked", "matrix"],
)
def test_the_layout_in_memory_changes_no_value(twin):
    np.save("a.npy", np.asarray(twin))
    for path in ("a.npy", dump(twin, "2.pkl", 2), dump(twin, "4.pkl", 4), dump(twin, "5.pkl", 5)):
        same(pack(path), data=GRID)


def test_masked_values_are_missing():
    masked = np.ma.masked_equal(np.arange(6).reshape(3, 2), 3)
    same(pack(dump(masked)), data=np.array([[0, 1], [2, np.nan], [4, 5]]))


def test_strings_and_bytes_keep_every_character():
    columns = {
        "u": np.array(["é", "a\0b"]),
        "s": np.array([b"a\0b", b""]),
        "nul": [b"a\0", b"\0"],
        "raw": [b"\xff\0", b"\x01"],
    }
    raw = [np.array([255, 0], np.uint8), np.array([1], np.uint8)]
    same(pack(dump(columns)), u=["é", "a\0b"], s=["a\0b", ""], nul=["a\0", "\0"], raw=raw)


def test_shards_of_different_types_are_widened_when_that_is_exact():
    small, half = dump(np.ones((1, 2), np.uint8), "a.pkl"), dump(np.full((1, 2), 0.5, np.float32), "b.pkl")
    same(pack([small, half]), data=np.array([[1, 1], [0.5, 0.5]], np.float32))
    assert str(2**60 + 1) in refusal([half, dump(np.full((1, 2), 2**60 + 1), "c.pkl")])


def test_a_shard_of_another_shape_is_named():
    message = refusal([dump(np.zeros(5), "a.pkl"), dump(np.zeros(6), "b.pkl")])
    assert all(part in message for part in ("b.pkl", "(5,)", "(6,)", "--ragged", "--concat"))


def test_an_empty_shard_gives_no_rows():
    Path("b.pkl").touch()
    with pytest.warns(h5pack.H5packWarning):
        same(pack([dump(GRID, "a.pkl"), "b.pkl", dump([], "c.pkl"), dump({}, "d.pkl")]), data=GRID)


def endless(kind):
    value = kind()
    if kind is list:
        value += [value, value]
    else:
        value.update(a=value, b=value)
    return value


@pytest.mark.parametrize(
    ("value", "reason"),
    [
        ({"graph": collections.defaultdict(list, {n: [n] for n in range(101)})}, "look-up table"),
        ([GRID, "text", 3], "array, int, str"),
        ([GRID, GRID[:, :1]], "could be fields or rows"),
        ([["a", "b"], ["c"]], "lists of text"),
        ({1, 2}, "holds no rows"),
        (None, "holds no rows"),
        (endless(list), "nested more than 30"),
        (endless(dict), "nested more than 30"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_holds_no_rows_is_refused(value, reason):
    assert reason in refusal(dump(value))


def test_a_large_object_is_cut_and_stays_one_object():
    random = np.random.default_rng(0)
    batch = {"x": random.random((700, 1000)), "name": [str(n) for n in range(700)], "rate": 2}
    same(pack(dump(batch)), x=batch["x"], name=batch["name"], rate=np.full(700, 2))
    assert plain.provenance("out.h5")[0] == ["in.pkl"]
    assert len(plain.provenance("out.h5")[1]) == 1
    h5pack.convert([dump(batch["x"])], "stacked.h5", stack=True)
    with h5py.File("stacked.h5") as file:
        assert_array_equal(file["data"][:], batch["x"][None])


def test_a_large_object_is_cut_into_views_and_its_last_job_counts_all_of_it():
    array = np.zeros((2500, 1000))
    *jobs, last = object_jobs(array, ReadOptions(), None)
    pieces = [job.run() for job in (*jobs, last)]
    assert all(np.shares_memory(piece.column(0), array) for piece in pieces)
    assert [job.nbytes for job in jobs] == [piece.column(0).nbytes for piece in pieces[:-1]]
    assert last.nbytes == pieces[-1].column(0).nbytes + array.nbytes


@pytest.mark.filterwarnings("ignore::h5pack.H5packWarning")
def test_each_piece_of_a_large_array_skips_only_its_own_bad_rows():
    array, bad = np.ones((2500, 1000)), [3, 700, 2400]
    array[bad, 5] = 0.5
    np.save("in.npy", array)
    for path in ("in.npy", dump(array)):
        pack(path, dtype="uint8", on_error="skip-row")
        with h5pack.open("out.h5") as store:
            assert_array_equal(store.locate(slice(None)).row, np.delete(np.arange(2500), bad))


def test_a_table_marks_an_added_axis():
    assert object_table(GRID, ReadOptions()).one_row is False
    for obj, layout in ((GRID[0], "auto"), (GRID, "ragged"), ({"x": GRID, "y": 1}, "auto")):
        table = object_table(obj, ReadOptions(layout=layout))
        assert (table.one_row, table.rows, len(table.column(0)), table.traits) == (True, 1, 1, None)


@pytest.mark.parametrize(
    "cell", [GRID, GRID.T, GRID.astype(">f4"), np.float32(2), np.array(3), 1.5, True, 7, -(2**63), 2**63]
)
def test_one_cell_is_copied_and_read_like_two(cell):
    one, two = as_values([cell], "x"), as_values([cell, cell], "x")
    assert one.dtype.newbyteorder("=") == two.dtype.newbyteorder("=")
    assert_array_equal(one, two[:1])
    assert not np.shares_memory(one, cell) and not np.shares_memory(two, cell)


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        ([1, None], np.array([1, np.nan])),
        ([2**63, 1], np.array([2**63, 1], np.uint64)),
        ([2**53 + 1, 0.5], [str(2**53 + 1), "0.5"]),
        ([2**53 + 1, None], [str(2**53 + 1), ""]),
        ([2**64, -1], [str(2**64), "-1"]),
        ([decimal.Decimal("1.5"), None], np.array([1.5, np.nan])),
        ([decimal.Decimal("0.12345678901234567890")], ["0.12345678901234567890"]),
        (
            [datetime.datetime.fromisoformat("2020-01-01T01:00+01:00"), None],
            np.array(["2020", "NaT"], "M8[us]"),
        ),
        ([datetime.timedelta(seconds=1)], np.array([10**6], "m8[us]")),
    ],
)
def test_cells_are_never_rounded(cells, expected):
    values = as_values(cells, "x")
    same({"x": values if isinstance(values, np.ndarray) else values.tolist()}, x=expected)
