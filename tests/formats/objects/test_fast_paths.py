"""Bundles of small files and streamed pickles give what the plain path gives."""

import collections
import io
import pickle
import tracemalloc
import zlib
from pathlib import Path

import numpy as np
import pytest
from objects import dump, pack, refusal, same

from h5pack.files.bundle import Bundle
from h5pack.files.source import Source
from h5pack.formats.objects.rows import object_table
from h5pack.formats.options import ReadOptions
from h5pack.formats.registry import read_jobs, read_many
from h5pack.schema import join_values

GRID = np.arange(12, dtype=np.float32).reshape(4, 3)


def exact(values):
    if isinstance(values, np.ndarray):
        return values.dtype, values.shape, values.tobytes()
    return type(values), exact(values.values), exact(values.offsets)


def read_alone(format, data, options):
    source = Source("file", len(data), 0, data)
    with source.open() as stream:
        return [job.run() for job in read_jobs(source, stream, format, options, None)]


def agrees(format, files, **options):
    """Whether the fast path took the files. If it did, it must have given what the plain path gives."""
    options = ReadOptions(**options)
    found = read_many(format, Bundle.of(files), options, None)
    if found is None:
        return False
    table, counts = found
    alone = [table for data in files for table in read_alone(format, data, options)]
    assert counts.tolist() == [each.rows for each in alone] and table.rows == counts.sum()
    for each in alone:
        assert (each.names, each.one_row, each.others.keys()) == (
            table.names,
            table.one_row,
            table.others.keys(),
        )
    for position, values in table.others.items():
        parts = [each.column(position) for each in alone]
        assert len({part.dtype for part in parts if isinstance(part, np.ndarray)}) <= 1
        assert exact(values) == exact(join_values(parts))
    return True


def as_npy(array):
    np.save(file := io.BytesIO(), array)
    return file.getvalue()


SAMPLES = {
    "flat": lambda n: GRID.ravel() + n,
    "rows": lambda n: GRID + n,
    "fortran": lambda n: np.asfortranarray((np.arange(24).reshape(2, 3, 4) + n).astype(">i2")),
    "two lengths": lambda n: GRID[: 2 + n % 2] + n,
    "pair": lambda n: (GRID + n, n * 41 % 500),
    "nested": lambda n: {
        "x": GRID + n,
        "meta": {"at": n / 3, "ok": n % 3 == 0, "n": np.int16(n), "m": -n - 1},
    },
    "text": lambda n: {"x": GRID + n, "name": ["owl", "wren", "été"][n % 3], "box": [1, 2], "none": None},
    "repeated": lambda n: {"x": GRID + n, "y": np.arange(4) > n % 4, "rate": n, "name": f"n{n:02}"},
}


@pytest.mark.parametrize("layout", ["auto", "stack", "concat"])
@pytest.mark.parametrize("kind", SAMPLES)
def test_small_files_are_sliced_together(kind, layout):
    samples = [SAMPLES[kind](n) for n in range(16)]
    taken = (kind, layout) not in [("two lengths", "stack"), ("text", "concat")]
    for protocol in (3, 4, 5):
        assert agrees("pickle", [pickle.dumps(each, protocol) for each in samples], layout=layout) == taken
    if isinstance(samples[0], np.ndarray):
        assert agrees("npy", list(map(as_npy, samples)), layout=layout) == taken


def test_a_dropped_value_may_differ_but_must_be_sound():
    files = [pickle.dumps({"x": GRID + n, "name": f"n{n}"}) for n in range(4)]
    assert agrees("pickle", files, declared=lambda names: {1: None})
    assert not agrees("pickle", [*files, files[0].replace(b"n0", b"\xff0")], declared=lambda names: {1: None})


@pytest.mark.parametrize(
    ("model", "other"),
    [
        (GRID, GRID.view(np.int32)),
        (GRID, GRID.astype(">f4")),
        (GRID, GRID.reshape(3, 4)),
        (GRID, np.asfortranarray(GRID)),
        ({"x": GRID, "y": 1}, {"x": GRID, "z": 1}),
        ({"x": GRID, "y": True}, {"x": GRID, "y": None}),
        ({"x": GRID, "y": [1, 2]}, {"x": GRID, "y": [1, 3]}),
        ({"x": GRID, "y": GRID}, {"x": GRID + 1, "y": GRID + 1}),
        (collections.OrderedDict(x=GRID), collections.OrderedDict(x=GRID + 1)),
        (np.ma.masked_equal(GRID, 1), np.ma.masked_equal(GRID, 2)),
    ],
)
def test_a_near_match_takes_the_plain_path(model, other):
    assert not agrees("pickle", [pickle.dumps(model, 4)] * 8 + [pickle.dumps(other, 4)])


def test_bytes_that_are_used_twice_are_not_a_value_to_slice():
    def file(side):  # the memo makes one integer both the label and the array's first length
        data = pickle.dumps({"y": 4, "x": GRID}, 3)
        return data.replace(b"K\x04K\x03", b"h\x63K\x03").replace(b"K\x04", b"K" + side + b"q\x63")

    assert agrees("pickle", [file(b"\x04")] * 2)
    assert not agrees("pickle", [file(b"\x04"), file(b"\x05")])


def test_a_file_with_two_objects_takes_the_plain_path():
    assert not agrees("pickle", [pickle.dumps(GRID) * 2] * 2)
    assert not agrees("npy", [as_npy(GRID) * 2] * 2)


@pytest.mark.parametrize("kind", ["nested", "repeated", "npy"])
def test_any_changed_byte_is_read_as_it_would_be_alone(kind):
    format, model = ("npy", as_npy(GRID)) if kind == "npy" else ("pickle", pickle.dumps(SAMPLES[kind](1), 4))
    random = np.random.default_rng(0)
    taken = 0
    for place, flip in enumerate(random.integers(1, 256, len(model)).tolist()):
        changed = model[:place] + bytes([model[place] ^ flip]) + model[place + 1 :]
        taken += agrees(format, [model, changed])
        agrees(format, [changed, changed])
    assert GRID.nbytes <= taken < GRID.nbytes + 20


@pytest.mark.parametrize("protocol", [3, 4, 5])
def test_the_large_array_of_a_pickle_is_streamed_and_checksummed(protocol):
    array = np.arange(5_000_000, dtype=">f4").reshape(-1, 1000)
    batch = {"y": np.arange(5000), "x": array, "z": np.ones((2, 5000)).T, "n": np.int8(3), "s": "é"}
    data = pickle.dumps(batch, protocol) * 2 + pickle.dumps({**batch, "x": array[:, :2]}, protocol)
    Path("a.pkl").write_bytes(data)
    expected, done = object_table(batch, ReadOptions()), 0
    tracemalloc.start()
    with (source := Source.local("a.pkl")).open() as stream:
        for job in read_jobs(source, stream, "pickle", ReadOptions(), None):
            table, rows = job.run(), slice(done % 5000, done % 5000 + job.run().rows)
            for position in range(5) if done < 10_000 else [0]:
                ours, theirs = table.column(position), expected.column(position)[rows]
                assert np.array_equal(ours, theirs) if position < 4 else exact(ours) == exact(theirs)
            done += table.rows
            del job, table, ours
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert (done, stream.crc32()) == (15_000, zlib.crc32(data))
    assert peak < 0.75 * array.nbytes


def test_a_streamed_pickle_with_its_array_dropped_or_cut_off():
    path = dump({"x": np.zeros((3000, 400)), "y": np.arange(3000)})
    same(pack(path, drop="x"), y=np.arange(3000))
    Path(path).write_bytes(Path(path).read_bytes()[:9_000_000])
    assert "truncated" in refusal(path)
