"""`h5pack.Writer`, judged by plain h5py."""

import gc
import importlib.util
import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise

import h5py
import numpy as np
import plain
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from plain import CODECS, KINDS, cut, exact, make_rows

from h5pack import DataError, StoreError, UsageError, Writer

ROWS = make_rows(5000)


def write(path, rows, **options):
    with Writer(path, **{**KINDS, **options}) as writer:
        writer.extend(rows)


@pytest.mark.parametrize("checksum", [True, False])
@pytest.mark.parametrize(
    "codec", [*CODECS, "gzip:3", "gzip:9", "blosc:zstd:3", "blosc:zlib", "blosc:blosclz"]
)
def test_every_kind_and_codec_reads_back(codec, checksum):
    write("s.h5", ROWS, compression=codec, checksum=checksum)
    assert exact(plain.read("s.h5")) == exact(ROWS)
    with h5py.File("s.h5") as file:
        assert (file.attrs["h5pack_format"], file["x"].fletcher32) == (1, checksum)
    assert os.listdir() == ["s.h5"]


@pytest.mark.parametrize("codec", CODECS)
def test_every_number_type_in_any_memory_layout(codec):
    base = np.random.default_rng(0).integers(0, 100, (700, 5, 3))
    types = ["?", "i1", "u2", ">i4", "u8", "f2", ">f4", "f8", "g", "c8", "c16", "m8[s]", ">M8[D]"]
    rows = {f"f{n}": np.asfortranarray(base.astype(dtype))[::-1] for n, dtype in enumerate(types)}
    with Writer("s.h5", compression=codec) as writer:
        writer.extend(rows)
    for name, values in plain.read("s.h5").items():
        assert values.dtype == rows[name].dtype.newbyteorder("<")
        np.testing.assert_array_equal(values, rows[name])


@pytest.mark.parametrize("codec", CODECS)
@pytest.mark.parametrize("shape", [(131_101,), (2, 131_101), (7, 20_011)])
def test_rows_larger_than_a_chunk(codec, shape):
    rows = np.arange(3 * np.prod(shape)).reshape(3, *shape)
    for row in rows:
        with Writer("s.h5", compression=codec, append=True) as writer:
            writer.append(row)
    np.testing.assert_array_equal(plain.read("s.h5")["data"], rows)


@settings(max_examples=25)
@given(
    st.lists(st.integers(0, 5000), max_size=12),
    st.sampled_from(CODECS),
    st.integers(1, 3),
    st.sampled_from(["1M", "3M", "512M"]),
)
def test_blocks_workers_and_memory_change_nothing(cuts, codec, workers, memory):
    with Writer("s.h5", overwrite=True, compression=codec, workers=workers, memory=memory, **KINDS) as writer:
        for start, stop in zip([0, *sorted(cuts)], [*sorted(cuts), 5000], strict=True):
            writer.extend(cut(ROWS, start, stop))
    assert exact(plain.read("s.h5")) == exact(ROWS)
    assert plain.provenance("s.h5") == ([""], [[0, 0, 0]])


def test_rows_one_by_one_and_in_blocks_keep_their_order_and_sources():
    with Writer("s.h5", **KINDS) as writer:
        for n in range(3000):
            writer.append({name: values[n] for name, values in ROWS.items()}, source=f"{n // 1400}.wav")
            assert len(writer) == n + 1
        writer.extend(cut(ROWS, 3000, 5000))
    assert exact(plain.read("s.h5")) == exact(ROWS)
    assert plain.provenance("s.h5") == (["0.wav", "1.wav", "2.wav"], [[0, 0, 0], [1400, 1, 0], [2800, 2, 0]])


CELLS = [
    *(3, -1, 2**63, 2**70, 0.1, 1e39, float("nan"), True, None, 1j, "a", "", "\ud800", b"\xff", [1, 2]),
    *(
        np.float32(0.5),
        np.uint8(7),
        np.array(4),
        np.str_("b"),
        np.datetime64("2020-01-01"),
        np.timedelta64(1, "s"),
    ),
    *(np.datetime64("NaT", "D"), np.array([0.1, 2]), np.array([1, 2], ">i8"), np.zeros(0), np.arange(3)),
    np.ma.array([1.0, 2.0], mask=[0, 1]),
]


@pytest.mark.parametrize(
    ("first", "options"),
    [
        *(
            (first, {})
            for first in (1, 0.5, True, np.uint8(1), "a", np.datetime64("2020-01-01"), np.zeros(2))
        ),
        (0.5, {"dtype": {"v": "float32"}}),
        (np.zeros(2), {"dtype": {"v": "float16"}}),
        ("a", {"dtype": {"v": "category"}}),
        (np.zeros(2), {"ragged": ["v"]}),
    ],
)
def test_append_takes_and_refuses_just_what_extend_does(first, options):
    def outcome(add):
        refusals = []
        with Writer("s.h5", overwrite=True, **options) as writer:
            for cell in [first, *CELLS]:
                try:
                    add(writer, cell)
                except DataError as error:
                    refusals.append(str(error))
        return refusals, exact(plain.read("s.h5"))

    assert outcome(lambda w, cell: w.append({"v": cell})) == outcome(lambda w, cell: w.extend({"v": [cell]}))


def test_writers_in_threads_leave_each_other_and_h5py_alone():
    rows = np.random.default_rng(0).random((200_000, 8))

    def write_and_read(number):
        with Writer(f"{number}.h5", chunk_rows=160) as writer:
            writer.extend(rows + number)
        with h5py.File(f"{number}.h5") as file:
            return np.array_equal(file["data"][:], rows + number)

    with ThreadPoolExecutor(4) as threads:
        assert all(threads.map(write_and_read, range(12)))


def test_arrays_may_be_reused():
    buffer = np.zeros((2, 4))
    with Writer("s.h5", ragged=["r"]) as writer:
        for n in range(5):
            buffer[:] = n
            writer.extend({"x": buffer, "r": buffer})
            writer.append({"x": buffer[0], "r": buffer[0]})
    rows = plain.read("s.h5")
    assert rows["x"][:, 0].tolist() == [row[0] for row in rows["r"]] == np.repeat(range(5), 3).tolist()


@pytest.mark.parametrize(
    ("row", "words"),
    [
        ({"x": np.zeros(3), "y": 1}, r"float64 \(3,\) here, but float64 \(2,\) before"),
        ({"x": np.zeros(2), "y": 1.5}, "a.wav, row 2, column 'y': 1.5 does not fit int64"),
        ({"x": np.zeros(2)}, "have the fields 'x', not 'x', 'y'"),
    ],
)
def test_a_refused_row_leaves_the_writer_usable(row, words):
    with Writer("s.h5") as writer:
        for y in range(2):
            writer.append({"x": np.zeros(2), "y": y}, source="a.wav")
        with pytest.raises(DataError, match=words):
            writer.append(row)
        writer.append({"x": np.zeros(2), "y": 2})
    assert plain.read("s.h5")["y"].tolist() == [0, 1, 2]
    with pytest.raises(UsageError, match="closed"):
        writer.append({"x": np.zeros(2), "y": 3})


def test_names_that_hdf5_cannot_hold():
    for _ in range(2):
        with Writer("s.h5", append=True) as writer:
            writer.append({"a/b": 1, "a_b": 2, "": 3, "_h5pack": 4})
    fields = plain.manifest("s.h5")["fields"]
    assert [field["name"] if field["original"] is None else field["original"] for field in fields] == [
        *("a/b", "a_b", "", "_h5pack")
    ]
    assert [values.tolist() for values in plain.read("s.h5").values()] == [[n, n] for n in (1, 2, 3, 4)]


def test_nothing_appears_without_rows_or_without_close():
    with pytest.raises(DataError, match="no rows"), Writer("s.h5"):
        pass
    writer = Writer("s.h5")
    writer.append([1])
    del writer
    gc.collect()
    assert os.listdir() == []


@pytest.mark.parametrize("options", [{"append": True}, {"overwrite": True}, {"group": "new"}])
def test_an_exception_leaves_the_file_as_it_was(options, tmp_path):
    write("s.h5", ROWS)
    before = (tmp_path / "s.h5").read_bytes()
    with pytest.raises(KeyError), Writer("s.h5", memory="1M", **KINDS, **options) as writer:
        writer.extend(ROWS)
        raise KeyError
    assert (tmp_path / "s.h5").read_bytes() == before
    assert os.listdir() == ["s.h5"]


@pytest.mark.parametrize("codec", CODECS)
def test_appends_add_up(codec):
    stops = [0, 1, 341, 1365, 1366, 4096, 5000]
    for start, stop in pairwise(stops):
        write("s.h5", cut(ROWS, start, stop), append=True, compression=codec)
        assert exact(plain.read("s.h5")) == exact(cut(ROWS, 0, stop))
    assert plain.provenance("s.h5")[1] == [[start, n, 0] for n, start in enumerate(stops[:-1])]
    assert os.listdir() == ["s.h5"]


@pytest.mark.parametrize("dtype", ["u1", "i2", "f4", "f8", "c16"])
def test_blosc_shuffles_by_the_size_of_a_value(dtype):
    with Writer("s.h5", compression="blosc") as writer:
        writer.extend(np.ones(100, dtype))
    with h5py.File("s.h5") as file:
        assert file["data"].id.read_direct_chunk((0,))[1][3] == np.dtype(dtype).itemsize


@pytest.mark.parametrize("other", ["os", "netCDF4"])
def test_append_to_blosc_text_loads_the_plugin_itself(other):
    if not importlib.util.find_spec(other):
        pytest.skip(f"{other} is not installed")
    script = f"import {other}, h5pack\n"
    script += "with h5pack.Writer('s.h5', append=True, compression='blosc') as w: w.append('a')"
    for _ in range(2):
        subprocess.run([sys.executable, "-c", script], check=True)
    assert plain.read("s.h5") == {"data": ["a", "a"]}


def test_append_refuses_what_would_corrupt():
    write("s.h5", ROWS)
    with pytest.raises(StoreError, match="--overwrite"):
        Writer("s.h5")
    with pytest.raises(UsageError, match="leave --compression out"):
        Writer("s.h5", append=True, compression="gzip")
    with h5py.File("s.h5", "r+") as file:
        file["x"].resize(10, axis=0)
    with pytest.raises(StoreError, match="'x' has 10 rows, but the store has 5,000"):
        Writer("s.h5", append=True)
    assert os.listdir() == ["s.h5"]


@pytest.mark.parametrize(("filler", "words"), [(b"\0", "zeroed"), (b"\1", "damaged")])
def test_append_does_not_give_a_damaged_last_chunk_a_new_checksum(filler, words):
    with Writer("s.h5") as writer:
        writer.extend(np.ones((10, 2)))
    with h5py.File("s.h5") as file:
        chunk = file["data"].id.get_chunk_info(0)
    with open("s.h5", "r+b") as file:
        file.seek(chunk.byte_offset)
        file.write(filler * chunk.size)
    with pytest.raises(StoreError, match=words):
        Writer("s.h5", append=True)


@pytest.mark.parametrize("foreign", [{}, {"userblock_size": 1024}, {"libver": "latest"}, {"libver": "v110"}])
def test_groups_in_someone_elses_file(foreign):
    with h5py.File("f.h5", "w", **foreign) as file:
        file.attrs["by"] = "them"
        file.create_dataset("theirs/v", data=np.arange(50_000), compression="gzip")
    header = b"a user block" if "userblock_size" in foreign else b""
    with open("f.h5", "r+b") as file:
        file.write(header)
    write("f.h5", cut(ROWS, 0, 9), group="sets/train")
    write("f.h5", cut(ROWS, 0, 100), group="theirs/test", compression="gzip")
    write("f.h5", cut(ROWS, 0, 2000), group="sets/train", overwrite=True)
    write("f.h5", cut(ROWS, 2000, 5000), group="/sets/train/", append=True)
    assert exact(plain.read("f.h5", "sets/train")) == exact(ROWS)
    assert exact(plain.read("f.h5", "theirs/test")) == exact(cut(ROWS, 0, 100))
    with h5py.File("f.h5") as file, open("f.h5", "rb") as raw:
        assert (file.attrs["by"], file["theirs/v"][:].tolist()) == ("them", list(range(50_000)))
        assert raw.read(len(header)) == header
    assert os.listdir() == ["f.h5"]


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"group": "train"}, "exists"),
        ({"group": "train/x", "overwrite": True}, "is a field of the store"),
        ({"group": "v/inside"}, "is a dataset"),
        ({"group": "v", "append": True}, "not an h5pack store"),
        ({"append": True}, "--to-group"),
    ],
)
def test_groups_that_cannot_be_written(options, words):
    write("f.h5", cut(ROWS, 0, 9), group="train")
    with h5py.File("f.h5", "r+") as file:
        file["v"] = [1]
    with pytest.raises(StoreError, match=words):
        Writer("f.h5", **options)


def test_overwriting_a_group_again_and_again_does_not_grow_the_file():
    sizes = []
    for _ in range(5):
        write("f.h5", ROWS, group="train", overwrite=True)
        sizes.append(os.path.getsize("f.h5"))
    assert max(sizes) < 1.5 * sizes[0]


@pytest.mark.posix("it needs links and modes")
def test_overwrite_keeps_links_and_permissions():
    write("s.h5", cut(ROWS, 0, 1))
    os.chmod("s.h5", 0o640)
    os.symlink("s.h5", "link.h5")
    write("link.h5", ROWS, overwrite=True)
    assert (plain.manifest("s.h5")["rows"], os.stat("s.h5").st_mode & 0o777) == (5000, 0o640)


@pytest.mark.skipif(not shutil.which("h5dump"), reason="h5dump is not installed")
@pytest.mark.parametrize("codec", ["none", "gzip", "gzip:6"])
def test_h5dump_reads_a_store(codec):
    write("s.h5", cut(ROWS, 0, 400), compression=codec)
    write("s.h5", cut(ROWS, 400, 500), append=True)
    write("s.h5", cut(ROWS, 0, 5), group="more")
    assert subprocess.run(["h5dump", "s.h5"], capture_output=True, check=True).stderr == b""
    subprocess.run(["h5dump", "-d", "x", "-b", "LE", "-o", "x.bin", "s.h5"], capture_output=True, check=True)
    np.testing.assert_array_equal(np.fromfile("x.bin", "<f4"), ROWS["x"][:500].ravel())


def test_the_blosc_plugin_may_be_loaded_while_a_writer_is_open():
    program = """if True:
        import h5pack
        with h5pack.Writer("s.h5", compression="blosc") as writer:
            writer.extend({"x": [[1.0, 2.0]], "y": [3]})
            import hdf5plugin
    """
    subprocess.run([sys.executable, "-c", program], check=True)
    with h5py.File("s.h5") as file:
        assert file["x"][:].tolist() == [[1, 2]]
