"""HDF5 files as sources. The library that wrote a file is the oracle for what it holds."""

import gc
import gzip
import os
import pickle
import re
import warnings
from pathlib import Path

import h5py
import numpy as np
import pandas as pd
import plain
import pytest
from objects import columns, dump, pack, refusal, same, tables
from shell import open_descriptors, words

import h5pack
from h5pack.files.source import Source
from h5pack.formats.options import ReadOptions
from h5pack.formats.registry import read_jobs
from h5pack.system import shell_word

# PyTables warns whenever pandas has it pickle an attribute.
pytestmark = pytest.mark.filterwarnings("ignore:serializing objects with pickle")

GRID = np.random.default_rng(0).normal(size=(300, 7))


def write(datasets, path="in.h5", **attributes):
    """``attributes`` gives a dict of them for some of the datasets and groups."""
    with h5py.File(path, "w") as file:
        for name, values in datasets.items():
            file[name] = values
        for name, own in attributes.items():
            file[name].attrs.update(own)
    return path


def warned(path, **flags):
    """The rows of a conversion that must warn, and all that it says."""
    with pytest.warns(h5pack.H5packWarning) as caught:
        rows = pack(path, **flags)
    return rows, "\n".join(str(each.message) for each in caught)


def unchanged(fields, path):
    return fields


# Groups


def test_a_badly_chunked_file_is_repacked():
    rows = np.random.default_rng(0).integers(0, 99, (130, 20_000)).astype(float)
    with h5py.File("bad.h5", "w") as file:
        file.create_dataset("x", data=rows, chunks=(59, 982), compression="gzip", compression_opts=1)
        file["y"] = np.arange(130)
    assert [table.rows for table in tables("bad.h5")] == [59, 59, 12]
    same(pack("bad.h5"), x=rows, y=np.arange(130))
    with h5py.File("out.h5") as file:
        assert file["x"].chunks == (1, 20_000)


def test_groups_are_sources_of_their_own():
    write({f"{name}/data": np.full((2, n), n) for name, n in (("cat/10", 3), ("cat/2", 2), ("dog/1", 1))})
    rows = pack("in.h5", from_group="*/*", axis=1, path_field={"kind": r"(cat|dog)"})
    same(rows, data=np.repeat([2, 3, 1], [2, 3, 1])[:, None].repeat(2, 1), kind=["cat"] * 5 + ["dog"])
    assert len(plain.provenance("out.h5")[1]) == 3
    same(pack("in.h5", from_group="**", axis=1), data=rows["data"])
    ragged = pack("in.h5", from_group="*/*", axis=1, ragged=True)
    same(ragged, data=[np.full((length, 2), length) for length in (2, 3, 1)])


def test_sub_groups_give_fields_and_must_line_up():
    kept = {"actions": GRID, "obs/state": GRID + 1, "obs/arm/angle": GRID[:, 0]}
    write({**kept, "meta/limits": np.arange(3), "rate": 50})
    with h5py.File("in.h5", "a") as file:
        file["obs/loop"] = file["obs"]
    assert "--drop meta.limits" in refusal("in.h5")
    rows = pack("in.h5", drop="meta.limits")
    same(rows, rate=np.full(300, 50), **{name.replace("/", "."): values for name, values in kept.items()})
    same(pack("in.h5", drop=["meta.*", "rate", "obs.arm.*"]), actions=GRID, **{"obs.state": GRID + 1})


def test_a_sub_group_that_only_some_groups_have_is_refused():
    write({"ep1/a": GRID, "ep1/obs/b": GRID, "ep1/obs/c": GRID, "ep2/a": GRID, "ep2/obs/b": GRID})
    assert "lacks 'obs.c'" in refusal("in.h5", from_group="ep*")
    assert list(pack("in.h5", from_group="ep*", drop="obs.c")) == ["a", "obs.b"]


def test_groups_that_are_alike_are_never_taken_for_fields():
    write({f"data/demo_{n}/x": GRID + n for n in range(3)})
    for flags in ({}, {"from_group": "data"}):
        glob = words(refusal("in.h5", **flags).rpartition("--from-group")[2])[0]
        same(pack("in.h5", from_group=glob), x=np.concatenate([GRID + n for n in range(3)]))


def test_groups_that_differ_are_not_offered_as_a_glob():
    write({"columns/a": GRID, "detector/b": GRID[:5]})
    assert refusal("in.h5", from_group="other").endswith("--from-group columns")
    write({"data/demo_0/a": GRID, "data/demo_1/a": GRID, "mask/train": ["demo_0"]})
    assert refusal("in.h5").endswith(f"--from-group {shell_word('data/demo_*')}")


def test_an_axis_is_offered_only_if_the_datasets_line_up_along_it():
    assert refusal(write({"x": GRID.T, "y": GRID[:, 0]})).endswith("--axis 1")
    same(pack("in.h5", axis=1), x=GRID, y=GRID[:, 0])
    assert "--axis" not in refusal(write({"x": GRID, "y": GRID[:5, 0]}))
    double = {"MATLAB_class": "double"}
    assert refusal(write({"x": GRID, "y": GRID[:, :2]}, x=double, y=double)).endswith("--axis 0")
    same(pack("in.h5", axis=0), x=GRID, y=GRID[:, :2])


def test_both_remedies_for_unequal_lengths_work():
    steps = {"ep1": 4, "ep2": 6}
    write(
        {
            f"{ep}/{name}": GRID[: n + more]
            for ep, n in steps.items()
            for name, more in (("act", 0), ("obs", 1))
        }
    )
    message = refusal("in.h5", from_group="ep*")
    assert "'act' has 4, 'obs' has 5" in message and "--ragged" in message
    dropped = re.search(r"--drop (\S+)", message)[1]
    same(pack("in.h5", from_group="ep*", drop=dropped), obs=np.concatenate([GRID[:5], GRID[:7]]))
    same(pack("in.h5", from_group="ep*", ragged=True), act=[GRID[:4], GRID[:6]], obs=[GRID[:5], GRID[:7]])


@pytest.mark.parametrize(
    "extra",
    [h5py.SoftLink("/gone"), h5py.SoftLink("/extra"), h5py.ExternalLink("gone.h5", "x"), np.zeros(300, "V3")],
)
def test_what_cannot_be_read_can_be_dropped(extra):
    message = refusal(write({"x": GRID, "extra": extra}))
    assert "--drop extra" in message and "damaged" not in message
    same(pack("in.h5", drop="extra"), x=GRID)
    assert "--drop sub.extra" in refusal(write({"x": GRID, "sub/extra": extra}))


def test_a_store_converts_to_itself():
    rows = plain.make_rows(50)
    with h5pack.Writer("in.h5", **plain.KINDS) as writer:
        writer.extend(rows)
    same(pack("in.h5", compression="gzip"), **rows)
    h5pack.convert([dump(pd.DataFrame(GRID, columns=list("abcdefg")))], "named.h5")
    with h5py.File("named.h5", "a") as file:
        file["added"] = np.arange(300)
    same(pack("named.h5"), data=GRID, added=np.arange(300))
    assert columns() == list("abcdefg")
    h5pack.convert("in.h5", "named.h5", to_group="valid")
    assert "/valid is a source of its own" in refusal("named.h5")
    same(pack("named.h5", from_group="/", drop="added"), data=GRID)


def test_what_is_missing_behind_a_dataset_is_an_error_and_no_crash(cli):
    def write_virtual(path, source, dataset="x"):
        layout = h5py.VirtualLayout((2,), "f8")
        layout[:] = h5py.VirtualSource(source, dataset, (2,))
        with h5py.File(path, "w") as file:
            file.create_virtual_dataset("x", layout)
        return path

    write({"x": [1.0, 2.0]})
    same(pack(write_virtual("a.h5", "in.h5")), x=np.array([1.0, 2]))
    assert "lost" in refusal(write_virtual("a.h5", "in.h5", "lost"))
    write_virtual("a.h5", write_virtual("inner.h5", "gone.h5"))
    assert "gone.h5" in cli("convert", "a.h5", "-o", "never.h5", code=1).stderr

    os.mkdir("run")
    with h5py.File("run/a.h5", "w") as file:
        file.create_dataset("x", (4,), "<f8", external=[("x.raw", 0, 32)])
    np.zeros(4).tofile("x.raw")
    np.ones(4).tofile("run/x.raw")
    same(pack("run/a.h5"), x=np.ones(4))
    np.ones(2).tofile("run/x.raw")
    assert "32 bytes of x.raw" in refusal("run/a.h5")


# Types


def test_compound_members_of_every_kind():
    inner = [("mass", ">f8"), ("bird", "S4")]
    kinds = [("u", "f4"), ("in", inner), ("pair", h5py.string_dtype(), 2), ("list", h5py.vlen_dtype(">i4"))]
    records = np.array([(0.5, (9, b"owl"), ["a", "é"], np.array([1, 2], ">i4"))] * 2, kinds)
    records["list"][1] = np.array([3], ">i4")
    expected = {
        "u": np.full(2, 0.5, "f4"),
        "in.mass": np.full(2, 9.0),
        "in.bird": ["owl"] * 2,
        "pair_0": ["a"] * 2,
        "pair_1": ["é"] * 2,
        "list": [np.array([1, 2], "i4"), np.array([3], "i4")],
    }
    same(pack(write({"events": records})), **expected)
    beside = pack(write({"e": records, "y": [0, 1]}))
    same(beside, y=np.arange(2), **{f"e_{name}": values for name, values in expected.items()})


def test_an_enum_gives_its_numbers_or_its_names():
    write({"bird": np.array([5, 2, 5, 9], h5py.enum_dtype({"owl": 2, "wren": 5}, "i1"))})
    rows, said = warned("in.h5")
    assert rows["bird"].tolist() == [5, 2, 5, 9] and "--dtype bird=category" in said
    same(pack("in.h5", dtype={"bird": "category"}), bird=["wren", "owl", "wren", "9"])


def test_long_sequences_are_read_in_blocks_of_the_usual_size():
    with h5py.File("in.h5", "w") as file:
        dataset = file.create_dataset("x", (24,), h5py.vlen_dtype("u1"))
        for row in range(24):
            dataset[row] = np.full((1 << 19) + row, row, "u1")
    assert max(table.column(0).nbytes for table in tables("in.h5")) <= 4 << 20


# Packed values


def test_files_that_are_packed_differently_open_as_one():
    for offset in (280, 300):
        packing = {"scale_factor": 0.5, "add_offset": float(offset), "_FillValue": np.int16(-99)}
        write({"t": np.array([2 * (290 - offset), -99], "i2")}, f"{offset}.h5", t=packing)
    with h5pack.open("*.h5") as store:
        same(pickle.loads(pickle.dumps(store))[[2, 1, 0]], t=np.array([290, np.nan, 290]))


def test_large_integers_beside_a_fill_value_are_never_rounded():
    large, fill = 2**60 + 1, {"_FillValue": -9}
    same(pack(write({"id": [large, 1]}, id=fill)), id=np.array([large, 1]))
    with h5pack.open("in.h5") as store, pytest.raises(h5pack.StoreError, match=str(large)):
        store[:]
    assert str(large) in refusal(write({"id": [large, -9]}, id=fill))


def test_units_must_agree_and_the_scales_of_other_axes_are_constants():
    for number, units in enumerate(["m", "km"]):
        write({"x": GRID[:7], "band": np.arange(7)}, f"{number}.h5", x={"units": units})
        with h5py.File(f"{number}.h5", "a") as file:
            file["x"].dims[1].attach_scale(file["band"])
    assert f"--drop {shell_word('x@units')}" in refusal(["0.h5", "1.h5"])
    same(pack("1.h5"), x=GRID[:7])
    with h5pack.open("out.h5") as store:
        assert store["x"].attrs == {"units": "km"} and store.constants["band"].tolist() == list(range(7))


# MATLAB and sparse matrices


def test_matlab_arrays_have_their_matlab_shape_and_class():
    cube, flags = np.arange(24.0).reshape(4, 3, 2), np.eye(4, 2, dtype=bool)
    waves = np.array([[(n, -n) for n in range(4)]], [("real", "f8"), ("imag", "f8")])
    names = np.array([list(map(ord, word)) for word in ("éa", "bb", "cc", "dd")], "u2")
    datasets = {
        "cube": cube.T,
        "flags": flags.T.astype("u1"),
        "s/waves": waves,
        "names": names.T,
        "fs": [[50.0]],
        "y": np.arange(4.0)[:, None],
    }
    classes = {"cube": "double", "flags": "logical", "s/waves": "double", "names": "char"}
    classes |= {"fs": "double", "y": "double"}
    write(datasets, **{name: {"MATLAB_class": np.bytes_(kind)} for name, kind in classes.items()})
    rows = pack("in.h5")
    assert rows.pop("fs").tolist() == [50] * 4 and rows.pop("y").tolist() == [[0], [1], [2], [3]]
    waves = (np.arange(4) - 1j * np.arange(4))[:, None]
    same(rows, cube=cube, flags=flags, names=["éa", "bb", "cc", "dd"], **{"s.waves": waves})
    same(pack("in.h5", from_group="cube", axis=0), data=cube.T)
    with h5pack.open("in.h5", fields=list(rows)) as store:
        for name, values in rows.items():
            assert store[name].shape == np.shape(values) and np.array_equal(store[name][::-1], values[::-1])
    assert np.array_equal(h5pack.open("in.h5", fields="cube", axis=0)["cube"][:], cube.T)
    same(pack("in.h5", from_group="cube", transform=unchanged), data=cube)


@pytest.mark.parametrize("kind", ["csr", "csc", "unnamed", "matlab"])
def test_sparse_matrices_give_dense_rows(kind):
    matrix = pytest.importorskip("scipy.sparse").random(
        300, 2000, 0.01, "csr" if kind == "csr" else "csc", rng=0
    )
    parts = {"data": matrix.data, "indices": matrix.indices, "indptr": matrix.indptr}
    attributes = {"encoding-type": f"{kind}_matrix", "shape": matrix.shape}
    if kind == "unnamed":
        parts["shape"], attributes = matrix.shape, {}
    elif kind == "matlab":
        parts = {"data": matrix.data, "ir": matrix.indices.astype("u8"), "jc": matrix.indptr.astype("u8")}
        attributes = {"MATLAB_sparse": np.uint64(300), "MATLAB_class": "double"}
    write({f"X/{name}": values for name, values in parts.items()}, X=attributes)
    assert len(list(tables("in.h5"))) > 1
    same(pack("in.h5", axis=0 if kind == "matlab" else 1), X=matrix.toarray().T)
    same(pack("in.h5"), X=matrix.toarray())
    with h5py.File("in.h5", "a") as file:
        file["y"] = np.arange(300)
    same(pack("in.h5"), X=matrix.toarray(), y=np.arange(300))
    with h5py.File("in.h5", "a") as file:
        file["X/ir" if kind == "matlab" else "X/indices"][3] = 5000
    assert "damaged" in refusal("in.h5")


def test_a_sparse_matlab_matrix_of_zeros_is_its_pointers_alone():
    write({"M/jc": np.zeros(5, "u8")}, M={"MATLAB_class": "double", "MATLAB_sparse": np.uint64(3)})
    same(pack("in.h5"), M=np.zeros((3, 4)))


def test_anndata_gives_a_row_for_each_observation():
    datasets = {
        "X": np.eye(3, dtype="f4"),
        "obs/_index": ["c1", "c2", "c3"],
        "obs/kind/codes": np.array([1, -1, 0], "i1"),
        "obs/kind/categories": ["B", "T"],
        "obs/n/values": [4, 0, 6],
        "obs/n/mask": [False, True, False],
        "var/gene": ["g1", "g2", "g3"],
        "var/length": [7, 8, 9],
    }
    kinds = {"/": "anndata", "obs/kind": "categorical", "obs/n": "nullable-integer"}
    write(datasets, var={"_index": "gene"}, **{name: {"encoding-type": kind} for name, kind in kinds.items()})
    rows = pack("in.h5")
    notes = {"obs._index": ["c1", "c2", "c3"], "obs.kind": ["T", "", "B"], "obs.n": np.array([4, np.nan, 6])}
    same(rows, X=datasets["X"], **notes)
    assert columns("X") == ["g1", "g2", "g3"]
    assert h5pack.open("out.h5").constants["var.length"].tolist() == [7, 8, 9]


# pandas

FRAME = pd.DataFrame(
    {
        "u": [0.5, np.nan, 2.5],
        "s": ["é", None, "nanny"],
        "n": [7, 8, 9],
        "b": [True, False, True],
        "v": np.array([1, 2, 3], "f8"),
        "t": pd.to_datetime(["2020-01-01", None, "2021-06-01"]).tz_localize("Europe/Paris"),
        "d": pd.to_timedelta([1, 2, None], unit="s"),
    }
)
FRAMES = {
    "kinds": FRAME,
    "dates": FRAME.set_axis(pd.date_range("2020", periods=3, name="when")),
    "periods": FRAME.set_axis(pd.period_range("2020-02", periods=3, freq="Q-NOV")),
    "words": FRAME.set_axis(["x", "y", "z"]),
    "levels": FRAME.set_index(["n", FRAME.s.fillna("none").rename("k")]),
    "numbered": pd.DataFrame(GRID[:5]),
    "square": pd.DataFrame(GRID[:7]),
    "pairs": pd.DataFrame(GRID[:5, :2], columns=pd.MultiIndex.from_tuples([("a", "x"), ("b", "y")])),
    "series": FRAME.u,
    "nameless": FRAME.n.rename(None),
    "long": pd.DataFrame({"u": np.arange(300_000.0)}, index=np.arange(300_000) % 280_000),
}


@pytest.mark.parametrize("layout", ["fixed", "table"])
@pytest.mark.parametrize("name", FRAMES)
def test_pandas_files_give_what_their_pickles_give(name, layout):
    pytest.importorskip("tables")
    frame, more = FRAMES[name], {}
    if layout == "table" and name == "kinds":
        frame = frame.assign(c=pd.Categorical(["owl", None, "wren"], ["wren", "tit", "owl"]))
        more = {"data_columns": ["n", "s"], "complib": "blosc", "complevel": 1}
    frame.to_hdf("in.h5", key="df", format=layout, **more, **({"index": False} if name == "long" else {}))
    expected, names = pack(dump(frame)), columns()
    same(pack("in.h5"), **expected)
    assert columns() == names
    for group in ("df", "**") if name == "kinds" else ():
        same(pack("in.h5", from_group=group), **expected)


def test_several_frames_must_be_named():
    pytest.importorskip("tables")
    for key in ("part1", "part2"):
        FRAME[["u", "v"]].to_hdf("in.h5", key=key)
    FRAME[["u", "v"]].iloc[:0].to_hdf("in.h5", key="part3")
    assert f"--from-group {shell_word('part*')}" in refusal("in.h5")
    same(pack("in.h5", from_group="part*"), data=np.tile(FRAME[["u", "v"]], (2, 1)))


class Payload:
    def __reduce__(self):
        return os.mkdir, ("ran",)


@pytest.mark.parametrize("place", ["column", "attribute"])
def test_pickles_inside_pandas_files_go_through_the_allow_list(place):
    pytest.importorskip("tables")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        pd.DataFrame({"x": [Payload() if place == "column" else "a"]}).to_hdf("in.h5", key="df")
    if place == "attribute":
        with h5py.File("in.h5", "a") as file:
            file["df/axis1"].attrs["name"] = np.bytes_(pickle.dumps(Payload(), 0))
    assert "mkdir" in refusal("in.h5")
    assert not os.path.exists("ran")


# Letting go of the file


@pytest.fixture
def no_collector():
    gc.disable()
    yield
    gc.enable()


@pytest.mark.parametrize("path", ["in.h5", "in.h5.gz"])
def test_jobs_run_after_their_reader_is_closed_and_leave_the_file_free(path, no_collector):
    rows = np.arange(3 << 19, dtype=float).reshape(-1, 512)
    with h5py.File("in.h5", "w") as file:
        file["x"] = rows
        file.create_dataset("y", data=np.arange(len(rows)), compression="lzf")
    Path("in.h5.gz").write_bytes(gzip.compress(Path("in.h5").read_bytes(), 0))
    source, descriptors = Source.local(path), open_descriptors()
    with source.open() as stream:
        jobs = read_jobs(source, stream, "hdf5", ReadOptions(), None)
        first, second, _never = next(jobs), next(jobs), next(jobs)
        made = [first.run()]
        jobs.close()
    assert open_descriptors() == descriptors
    made.append(second.run())
    assert open_descriptors() == descriptors
    assert np.array_equal(np.concatenate([table.column(0) for table in made]), rows[: 2 * made[0].rows])
    h5py.File("in.h5", "r+").close()


def test_a_refused_file_is_free_while_its_error_is_held(no_collector):
    with pytest.raises(h5pack.DataError) as caught:
        h5pack.convert(write({"x": GRID, "opaque": np.zeros(300, "V3")}), "out.h5")
    h5py.File("in.h5", "r+").close()
    assert "opaque" in str(caught.value)
