"""Other programs' HDF5 files. NumPy is the oracle, and the direct path must agree with the h5py path."""

import os
import pickle
from pathlib import Path

import h5py
import hdf5plugin
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import h5pack
from h5pack.reading.blocks import read_block, scan, schema_of
from h5pack.storage.read import datasets, handle, memory

FILTERS = {
    "none": {},
    "fletcher": {"fletcher32": True},
    "shuffle": {"shuffle": True},
    "gzip": {"compression": "gzip"},
    "all": {"compression": "gzip", "shuffle": True, "fletcher32": True},
    "blosc": dict(hdf5plugin.Blosc("lz4")),
    "blosc-zstd": {**hdf5plugin.Blosc("zstd", shuffle=2), "fletcher32": True},
}


def numbers(shape, dtype="f4", seed=0):
    return np.random.default_rng(seed).integers(0, 100, shape).astype(dtype)


def is_direct(store, name="data"):
    return all(each.fields[name].datasets[0].placement for each in store._view.files.members)


def assert_reads_like(field, expected):
    random, rows = np.random.default_rng(1), len(expected)
    assert field.shape == expected.shape
    picks = random.integers(-rows, rows, 40)
    for index in (picks, slice(None), slice(rows // 3, rows - 1), rows // 2, picks[:3], picks, []):
        found = field[index]
        np.testing.assert_array_equal(found, expected[index])
        if isinstance(found, np.ndarray):
            assert found.dtype == expected.dtype.newbyteorder("=")
            assert found.flags.writeable and found.flags.c_contiguous and found.flags.aligned


@settings(max_examples=120)
@given(st.data())
def test_any_layout_reads_like_numpy(data):
    shape = data.draw(st.lists(st.integers(1, 12), min_size=1, max_size=4))
    axis = data.draw(st.integers(0, len(shape) - 1))
    dtype = data.draw(st.sampled_from(["u1", "<i2", ">i4", ">f8", "f2", "c8", "?"]))
    filters = FILTERS[data.draw(st.sampled_from(list(FILTERS)))]
    chunked = filters or data.draw(st.booleans())
    tile = [data.draw(st.integers(1, side + 2)) for side in shape]
    libver = data.draw(st.sampled_from(["earliest", "v108", "latest"]))
    parts = []
    Path("a.h5").unlink(missing_ok=True)
    with h5py.File("a.h5", "w", libver=libver, userblock_size=data.draw(st.sampled_from([0, 1024]))) as file:
        for number, rows in enumerate(data.draw(st.lists(st.integers(1, 30), min_size=1, max_size=3))):
            shape[axis], tile[axis] = rows, data.draw(st.integers(1, 9))
            part = numbers(shape, dtype, number)
            layout = {"chunks": tuple(tile), "maxshape": (None,) * len(shape)} if chunked else {}
            file.create_dataset(f"d{number}", data=part, **layout, **filters)
            parts.append(np.moveaxis(part, axis, 0))
    expected = np.concatenate(parts)
    path = data.draw(st.sampled_from(["usual", "nothing kept", "no map", "h5py"]))
    with pytest.MonkeyPatch.context() as patch:
        if path != "usual":
            patch.setattr(memory, "_KEPT_BYTES", 0)
        if path == "no map":
            patch.setattr(handle.OpenFile, "mapped", lambda self: None)
        if path == "h5py":
            patch.setattr(datasets, "find_placement", lambda *_: None)
        with h5pack.open("a.h5", group="d*", axis=axis) as store:
            assert is_direct(store) == (path != "h5py")
            assert_reads_like(store["data"], expected)
            length = data.draw(st.integers(1, len(expected)))
            windows = np.stack([expected[n : n + length] for n in range(0, len(expected) - length + 1, 2)])
            assert_reads_like(store.windows(length, stride=2, across_sources=True)["data"], windows)


@pytest.mark.parametrize("name", FILTERS)
@pytest.mark.parametrize(("width", "chunk_rows"), [(32, 128), (3000, 1), (40_000, 1), (3000, 30)])
def test_large_reads_that_threads_share(name, width, chunk_rows, monkeypatch):
    monkeypatch.setattr(memory, "_KEPT_BYTES", 0)
    expected = numbers((400_000 // width, width))
    with h5py.File("a.h5", "w") as file:
        file.create_dataset("data", data=expected, chunks=(chunk_rows, width), **FILTERS[name])
    store = h5pack.open("a.h5")
    rows = np.random.default_rng(0).integers(len(expected), size=100)
    assert np.array_equal(store["data"][rows], expected[rows])
    assert np.array_equal(store["data"][1:], expected[1:])
    assert np.array_equal(store["data"][:], expected)


@pytest.mark.parametrize("name", ["none", "fletcher", "gzip", "blosc"])
@pytest.mark.parametrize("libver", ["earliest", "latest"])
def test_unwritten_chunks_give_the_fill_value(name, libver):
    with h5py.File("a.h5", "w", libver=libver) as file:
        options = {"chunks": (7, 2), **FILTERS[name]}
        file.create_dataset("some", (900, 3), ">i4", fillvalue=-5, **options)[300:600, :2] = 8
        file.create_dataset("empty", (900, 3), "f4", **options)
        file.create_dataset("contiguous", (900,), "f8", fillvalue=2.5)
        expected = {name: file[name][:] for name in file}
    store = h5pack.open("a.h5")
    assert is_direct(store, "some") and is_direct(store, "empty")
    for name, values in expected.items():
        assert_reads_like(store[name], values)


def test_a_deep_tree_written_out_of_order_and_then_shrunk():
    expected = numbers((150, 60), "u1")
    with h5py.File("a.h5", "w") as file:
        dataset = file.create_dataset("data", expected.shape, "u1", chunks=(1, 1), maxshape=(None, None))
        for row in np.random.default_rng(0).permutation(150):
            dataset[row] = expected[row]
        dataset.resize((140, 41))
    store = h5pack.open("a.h5")
    assert is_direct(store)
    assert_reads_like(store["data"], expected[:140, :41])


def test_filter_masks_are_honoured(monkeypatch):
    monkeypatch.setattr(memory, "_KEPT_BYTES", 0)
    expected = np.random.default_rng(0).integers(0, 256, (64, 2000), dtype="u1")
    expected[::2] = 3
    with h5py.File("a.h5", "w") as file:
        blosc = file.create_dataset("blosc", data=expected, chunks=(1, 2000), **FILTERS["blosc"])
        assert blosc.id.read_direct_chunk((1, 0))[0] == 1
        gzip = file.create_dataset("gzip", expected.shape, "u1", chunks=(1, 2000), **FILTERS["all"])
        gzip[1:] = expected[1:]
        gzip.id.write_direct_chunk((0, 0), expected[0].tobytes(), filter_mask=7)
    store = h5pack.open("a.h5")
    assert_reads_like(store["blosc"], expected)
    assert_reads_like(store["gzip"], expected)


def test_what_only_h5py_can_read():
    expected = numbers((50, 4), "i4")
    with h5py.File("other.h5", "w") as file:
        file["padding"], file["data"] = np.ones(999), expected
    with h5py.File("a.h5", "w", libver="latest") as file:
        file.create_dataset("lzf", data=expected, compression="lzf")
        file.create_dataset("zstd", data=expected, **hdf5plugin.Zstd())
        file.create_dataset("scaled", data=expected, scaleoffset=0)
        file.create_dataset("late_axis", data=expected, chunks=(7, 2), maxshape=(50, None))
        file.create_dataset("outside", data=expected, external=[("raw.bin", 0, expected.nbytes)])
        file["linked"] = h5py.ExternalLink("other.h5", "data")
        layout = h5py.VirtualLayout(expected.shape, expected.dtype)
        layout[:] = h5py.VirtualSource("other.h5", "data", expected.shape)
        file.create_virtual_dataset("virtual", layout)
        compact = h5py.h5p.create(h5py.h5p.DATASET_CREATE)
        compact.set_layout(h5py.h5d.COMPACT)
        file.create_dataset("compact", data=expected, dcpl=compact)
        narrow = h5py.h5t.STD_I32LE.copy()
        narrow.set_precision(12)
        narrow.set_offset(4)
        h5py.Dataset(h5py.h5d.create(file.id, b"narrow", narrow, h5py.h5s.create_simple((50, 4))))[:] = (
            expected
        )
        file.create_dataset("arrays", (50,), np.dtype(("i4", (4,))))[:] = expected
    with h5pack.open("a.h5") as store:
        assert len(store.fields) == 10
        for name in store.fields:
            assert not is_direct(store, name), name
            assert_reads_like(store[name], expected)
    os.remove("other.h5")
    with pytest.raises(h5pack.StoreError, match=r"needs other\.h5, which is missing"):
        h5pack.open("a.h5", fields="virtual")


def test_a_filter_that_is_not_installed_is_named():
    with h5py.File("a.h5", "w") as file:
        dataset = file.create_dataset(
            "x", (4,), "u1", chunks=(4,), compression=40_000, allow_unknown_filter=True
        )
        dataset.id.write_direct_chunk((0,), b"1234")
    with pytest.raises(h5pack.StoreError, match="needs HDF5 filter 40000"):
        h5pack.open("a.h5")[0]


def test_strings_sequences_and_records():
    words = ["ä", "", "long word", "z"]
    records = np.array([(n, n / 2, b"ab") for n in range(4)], [("n", "i2"), ("half", ">f8"), ("s", "S2")])
    with h5py.File("a.h5", "w") as file:
        for name in ("g1", "g2"):
            group = file.create_group(name)
            group["fixed"] = np.array([word.encode() for word in words])
            group["varying"] = np.array(words, h5py.string_dtype())
            group["pairs"] = np.array([[word, name] for word in words], h5py.string_dtype())
            group["records"], group["scalar"] = records, 7
            sequences = group.create_dataset("sequences", (4,), h5py.vlen_dtype("i4"))
            for row in range(4):
                sequences[row] = np.arange(row)
    store = h5pack.open("a.h5", group="g*")
    assert store.fields == ["fixed", "pairs", "records", "sequences", "varying"]
    batch = store[[6, 0, 5]]
    assert batch["fixed"].tolist() == batch["varying"].tolist() == ["long word", "ä", ""]
    assert batch["pairs"].tolist() == [["long word", "g2"], ["ä", "g1"], ["", "g2"]]
    assert [row.tolist() for row in batch["sequences"]] == [[0, 1], [], [0]]
    assert batch["records"].tolist() == records[[2, 0, 1]].tolist()
    block = read_block(store, slice(3, 5))
    assert list(block) == [each.name for each in schema_of(store)]
    assert block["pairs_1"].tolist() == ["g1", "g2"]
    assert block["records_half"].tolist() == [1.5, 0]
    assert block["records_s"].tolist() == ["ab", "ab"]


@pytest.fixture
def groups():
    sizes = {"grp10": 4, "grp2": 9, "grp3": 0, "grp1": 5}
    with h5py.File("groups.h5", "w") as file:
        for name, rows in sizes.items():
            number = int(name[3:])
            file[f"{name}/x"] = np.full((rows, 2), number, "f4")
            file[f"{name}/y"] = np.arange(rows, dtype="i4" if number == 10 else "u1")
        file["notes/z"] = np.arange(3)
    return "groups.h5"


def test_uneven_groups_are_one_store_in_natural_order(groups):
    store = h5pack.open(groups, group="grp*")
    assert (len(store), store.fields, store["y"].dtype) == (18, ["x", "y"], np.int32)
    batch = store[[17, 0, 5, 4]]
    assert batch["x"][:, 0].tolist() == [10, 1, 2, 1]
    assert batch["y"].tolist() == [3, 0, 0, 4]
    sources, rows = store.locate([17, 0, 5])
    assert (sources.tolist(), rows.tolist()) == (["grp10", "grp1", "grp2"], [3, 0, 0])
    assert h5pack.open(groups, group="/*/y").fields == ["data"]
    assert len(h5pack.open(groups, group="**", fields="y")) == 18
    assert h5pack.open([groups, groups], group="grp2").locate(9) == ("groups.h5:/grp2", 0)


def test_signal_windows_in_nested_groups():
    signals = {"a/p/1": numbers((3, 25)), "a/q/2": numbers((3, 9)), "b/p/1": numbers((3, 31), seed=2)}
    with h5py.File("a.h5", "w") as file:
        for name, signal in signals.items():
            file[f"{name}/data"], file[f"{name}/marks"] = signal, np.arange(2)
        file["a/loop"] = file["a"]
    windows = h5pack.open("a.h5", group="?/?/*", fields=["data"], axis=1).windows(10, stride=10)
    assert windows["data"].shape == (5, 10, 3)
    for window, source, row in zip(windows["data"][:], *windows.locate(slice(None)), strict=True):
        assert np.array_equal(window, signals[source][:, row : row + 10].T)
    assert len(h5pack.open("a.h5", group="**", fields="data", axis=-1)) == 65


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, r"no datasets at its root; there are some in 'grp1', 'grp2'.*group="),
        ({"group": "grq*"}, r"no datasets in 'grq\*'.*group='grp\*'"),
        ({"group": "*"}, r"/grp1 has no field 'z', only 'x', 'y'.*fields="),
        ({"group": "grp*", "fields": ["x", "w"]}, "has no field 'w'"),
        ({"group": "grp1", "fields": ["w"]}, "has no field 'w', only 'x', 'y'"),
        ({"group": "grp1", "axis": 1}, r"do not line up along axis 1: x \(5, 2\), y \(5,\).*fields="),
        ({"group": "grp1", "axis": 2}, "axis=2 is out of range"),
        ({"group": "grp1/*"}, r"/grp1/y: field 'data' has rows of uint8 here, but float32 \(2,\) before"),
        ({"fields": []}, "one or more fields"),
    ],
)
def test_errors_say_what_is_there(groups, options, message):
    with pytest.raises(h5pack.H5packError, match=message):
        h5pack.open(groups, **options)
    h5py.File(groups, "a").close()  # nothing is left open


def test_paths_that_are_not_stores():
    Path("a.csv").write_text("a,b\n")
    Path("b.h5.partial").touch()
    cases = {
        "a.csv": "not an HDF5 file",
        "c.h5": "No such file|not found",
        "b.h5": "--resume",
        "*.h5": "no file matches",
    }
    for path, message in {**cases, ".": "is a folder"}.items():
        with pytest.raises(h5pack.H5packError, match=message):
            h5pack.open(path)


@pytest.mark.posix("Windows has no soft limit")
def test_more_files_than_the_soft_limit_allows():
    for number in range(150):
        with h5py.File(f"{number}.h5", "w") as file:
            file["x"] = [number]
    import resource

    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (len(os.listdir("/dev/fd")) + 60, limits[1]))
    try:
        with h5pack.open("*.h5") as store:
            assert store["x"][::-1].tolist() == list(range(150))[::-1]
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)


def test_scan_cuts_on_chunk_edges():
    with h5py.File("a.h5", "w") as file:
        file.create_dataset("x", data=numbers((1000, 100)), chunks=(59, 7), compression="gzip")
    store = h5pack.open("a.h5")
    assert [rows.stop for rows in scan(store, 400 * 150)] == [*range(118, 1000, 118), 1000]
    assert [rows.stop for rows in scan(store, 400 * 20)][:2] == [59, 118]
    assert max(rows.stop - rows.start for rows in scan(store, 400 * 5)) <= 20


@pytest.fixture
def episodes():
    with h5py.File("demo.h5", "w") as file:
        for number in (1, 2):
            group = file.create_group(f"ep{number}")
            group.attrs.update(
                {"task": "lift", "gains": [1.5, 2.5], "link": group.ref, "none": h5py.Empty("f4")}
            )
            for offset, name in enumerate(["actions", "obs/state", "obs/arm/angle", "a*", "Z"]):
                group[name] = np.full(number, offset)
    return "demo.h5"


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        (["obs.*", "actions"], {"obs.arm.angle": 2, "obs.state": 1, "actions": 0}),
        (["obs.state", "obs/arm/angle"], {"obs.state": 1, "obs/arm/angle": 2}),
        (["a*"], {"a*": 3}),
        (["ac*", "actions", "?"], {"actions": 0, "Z": 4}),
    ],
)
def test_fields_take_globs_and_reach_into_sub_groups(episodes, fields, expected):
    with h5pack.open(episodes, group="ep*", fields=fields) as store:
        assert [(name, store[name][:].tolist()) for name in store.fields] == [
            (name, [value] * 3) for name, value in expected.items()
        ]


def test_what_the_default_fields_leave_out_is_named(episodes):
    with h5py.File(episodes, "a") as file:
        file["ep1/gone"] = h5py.SoftLink("/nowhere")
    with pytest.warns(h5pack.H5packWarning) as caught, h5pack.open(episodes, group="ep*") as store:
        assert store.fields == ["Z", "a*", "actions"]
    assert [('"obs.*"' in str(each.message), "'gone'" in str(each.message)) for each in caught] == [
        (True, False),
        (False, True),
    ]
    with pytest.raises(h5pack.StoreError, match=r"no field 'x\*', only .*'obs.state'"):
        h5pack.open(episodes, group="ep*", fields=["actions", "x*"])


def test_a_glob_chooses_fields_of_a_store():
    with h5pack.Writer("a.h5") as writer:
        writer.extend({"x1": [1], "y": [2], "x2": [3]})
    assert h5pack.open("a.h5", fields="x*").fields == ["x1", "x2"]


def test_attributes_are_plain_values(episodes):
    with h5pack.open(episodes, group="ep1", fields="actions") as store:
        attrs = pickle.loads(pickle.dumps(store.attrs))
    assert attrs.pop("gains").tolist() == [1.5, 2.5]
    assert attrs == {"task": "lift", "link": None, "none": None}


def write_virtual(path, source, name="x", rows=2, taken=slice(None)):
    layout = h5py.VirtualLayout((2,), "f8")
    layout[:] = h5py.VirtualSource(source, name, (rows,))[taken]
    with h5py.File(path, "w") as file:
        file.create_virtual_dataset("x", layout)
    return path


def test_what_is_missing_behind_a_virtual_dataset_is_never_read_as_zeros():
    os.mkdir("run")
    with h5py.File("run/first.h5", "w") as file:
        file["x"], file["short"] = [1.0, 2.0], [1.0]
    write_virtual("run/good.h5", "first.h5")
    assert h5pack.open(write_virtual("run/outer.h5", "good.h5"))["x"][:].tolist() == [1, 2]
    write_virtual("run/bad.h5", "gone.h5")
    cases = [
        (("bad.h5",), r"gone\.h5, which is missing"),
        (("first.h5", "gone"), "gone in .*first.h5, which is missing"),
        (("first.h5", "short"), "more of short"),
        (("first.h5", "x", 9, slice(1, 3)), "more of x"),
    ]
    for source, message in cases:
        with pytest.raises(h5pack.StoreError, match=message):
            h5pack.open(write_virtual("run/a.h5", *source))


def test_raw_files_are_found_beside_their_hdf5_file_and_must_be_whole():
    os.mkdir("run")
    with h5py.File("run/a.h5", "w") as file:
        file.create_dataset("x", (4,), "<f8", external=[("x.raw", 0, h5py.h5f.UNLIMITED)])
    with pytest.raises(h5pack.StoreError, match=r"x\.raw, which is missing"):
        h5pack.open("run/a.h5")
    for path, value in (("x.raw", 9.0), ("run/x.raw", 1.0)):
        np.full(4, value).tofile(path)
        with h5pack.open("run/a.h5") as store:
            assert store["x"][:].tolist() == [value] * 4
    np.ones(3).tofile("run/x.raw")
    with pytest.raises(h5pack.StoreError, match=r"32 bytes of x\.raw, which has 24"):
        h5pack.open("run/a.h5")


def test_big_endian_sequences_keep_their_values():
    with h5py.File("a.h5", "w") as file:
        file.create_dataset("x", (2,), h5py.vlen_dtype(">f8"))[0] = np.array([1.5, 2], ">f8")
    assert [row.tolist() for row in h5pack.open("a.h5")["x"][:]] == [[1.5, 2], []]


def test_to_pandas_keeps_text_that_is_not_utf8():
    with h5py.File("a.h5", "w") as file:
        file["name"] = np.array([b"caf\xe9", b"tea"])
    with h5pack.open("a.h5") as store:
        assert store.to_pandas()["name"].tolist() == ["caf\udce9", "tea"]
