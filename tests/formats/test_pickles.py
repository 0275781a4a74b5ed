"""Pickles of many makers load, and those that name anything else are refused before it is touched."""

import contextlib
import datetime
import gzip
import io
import pickle
import subprocess
import sys
import tracemalloc
import zoneinfo
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from objects import dump, pack, refusal, same, tables

from h5pack.errors import DataError
from h5pack.formats.pickles import allowed

GRID = np.arange(12, dtype=np.float32).reshape(4, 3)
MARK = b"(Vran\nVw\ntR."  # arguments with which `open` makes the file "ran"


@pytest.mark.parametrize("protocol", range(6))
def test_every_protocol_is_recognised_without_an_extension(protocol):
    same(pack(dump(GRID, "array", protocol)), data=GRID)
    same(pack(dump(GRID.tolist(), "list", protocol)), data=GRID.astype(float))
    same(pack(dump((GRID, np.int8(3)), "tuple", protocol)), x=GRID[None], y=np.array([3], np.int8))
    same(pack(dump({"x": GRID, "s": np.str_("")}, "dict", protocol)), x=GRID[None], s=[""])


def python_2_string(data):
    return b"T" + len(data).to_bytes(4, "little") + data


def test_python_2_arrays_and_strings():
    text = python_2_string
    dtype = (
        b"cnumpy\ndtype\n"
        + text(b"f4")
        + b"K\x00K\x01\x87R(K\x03"
        + text(b"<")
        + b"NNNJ\xff\xff\xff\xffJ\xff\xff\xff\xffK\x00tb"
    )
    array = b"cnumpy.core.multiarray\n_reconstruct\ncnumpy\nndarray\nK\x00\x85" + text(b"b") + b"\x87R"
    array += b"(K\x01K\x04K\x03\x86" + dtype + b"\x89" + text(GRID.tobytes()) + b"tb"
    Path("old").write_bytes(b"\x80\x02}(" + text(b"x") + array + text(b"name") + text("é".encode()) + b"u.")
    for trust in (False, True):
        same(pack("old", trust_pickle=trust), x=GRID[None], name=["é"])


@pytest.mark.parametrize("core", [b"numpy.core", b"numpy._core"])
@pytest.mark.parametrize("trust", [False, True])
def test_numpy_1_and_2(core, trust):
    data = pickle.dumps(GRID, 2).replace(b"numpy._core", b"numpy.core").replace(b"numpy.core", core)
    Path("a.pkl").write_bytes(data)
    same(pack("a.pkl", trust_pickle=trust), data=GRID)


def test_names_that_pandas_1_used():
    frame = pd.DataFrame(GRID, index=pd.Index([5, 3, 9, 1]))
    data = pickle.dumps(frame, 2)
    for new in (b"cpandas\nIndex\n", b"cpandas.core.indexes.base\nIndex\n"):
        data = data.replace(new, b"cpandas.core.indexes.numeric\nInt64Index\n")
    Path("a.pkl").write_bytes(data.replace(b"cpandas\nDataFrame", b"cpandas.core.frame\nDataFrame"))
    assert b"Int64Index" in data
    same(pack("a.pkl"), data=GRID, index=np.array([5, 3, 9, 1]))


def test_time_zones_become_utc():
    noon = datetime.datetime(2020, 6, 1, 12, tzinfo=zoneinfo.ZoneInfo("Europe/Paris"))
    expected = np.array(["2020-06-01T10"], "M8[us]")
    same(pack(dump({"t": noon})), t=expected)
    state = b"C\x0a" + noon.__reduce__()[1][0]
    pytz = b"cpytz\n_p\n(VEurope/Paris\nI7200\nI3600\nVCEST\ntR"
    Path("pytz.pkl").write_bytes(b"\x80\x03}Vt\ncdatetime\ndatetime\n" + state + pytz + b"\x86Rs.")
    same(pack("pytz.pkl"), t=expected)


def test_every_name_on_the_list_exists():
    pytest.importorskip("pandas", "3")  # older ones lack names that newer pickles use
    for module, name in allowed._IMPORTED:
        if (module, name) != ("numpy._core._internal", "_convert_to_stringdtype_kwargs"):
            allowed.find_allowed(module, name)


@pytest.mark.parametrize("compress", [0, 3, ("gzip", 1), ("xz", 1), ("bz2", 1)])
def test_joblib(compress):
    joblib = pytest.importorskip("joblib")
    batch = {"x": np.asfortranarray(GRID), "name": np.array(list("abcd"), object), "y": np.arange(4)}
    joblib.dump(batch, "a.joblib", compress=compress)
    same(pack("a.joblib"), x=GRID, name=list("abcd"), y=np.arange(4))
    joblib.dump(pd.DataFrame(GRID), "b.joblib", compress=compress)
    same(pack("b.joblib"), data=GRID)


def test_joblib_whose_first_array_comes_late(cli):
    joblib = pytest.importorskip("joblib")
    names, grid = [f"name {n}" for n in range(2000)], np.arange(4000).reshape(2000, 2)
    joblib.dump({"name": names, "x": grid}, "a.pkl")
    Path("b.pkl.gz").write_bytes(gzip.compress(Path("a.pkl").read_bytes()))
    same(pack("a.pkl"), name=names, x=grid)
    same(pack("b.pkl.gz"), name=names, x=grid)
    cli("convert", "-", "-o", "piped.h5", stdin=Path("a.pkl").read_bytes())
    same(pack("piped.h5"), name=names, x=grid)


@pytest.mark.parametrize("how", ["zip", "legacy", "pickle"])
@pytest.mark.parametrize("trust", [False, True])
def test_torch(how, trust):
    torch = pytest.importorskip("torch")
    base = torch.arange(24).reshape(4, 6)
    batch = {
        "view": base[:, 1::2],
        "turned": torch.nn.Parameter(torch.tensor(GRID.T.copy()).T),
        "brain": torch.tensor(GRID, dtype=torch.bfloat16),
        "flag": base[:, 0] > 6,
        "half": torch.tensor(0.5, dtype=torch.float16),
        "plain": GRID,
    }
    if how == "pickle":
        dump(batch, "a.pt")
    else:
        torch.save(batch, "a.pt", _use_new_zipfile_serialization=how == "zip")
    Path("a.pt").rename("bare")
    expected = {"view": base.numpy()[:, 1::2], "flag": np.arange(4) > 1, "half": np.full(4, 0.5, np.float16)}
    same(pack("bare", trust_pickle=trust), turned=GRID, brain=GRID, plain=GRID, **expected)


def test_torch_unsigned_types():
    torch = pytest.importorskip("torch")
    torch.save(torch.from_numpy(GRID.astype(np.uint16))[1:], "a.pt")
    same(pack("a.pt"), data=GRID.astype(np.uint16)[1:])


@pytest.mark.parametrize("format", ["csr", "csc", "coo", "lil", "dok", "dia", "bsr"])
@pytest.mark.parametrize("trust", [False, True])
def test_sparse(format, trust):
    sparse = pytest.importorskip("scipy.sparse")
    for kind in (sparse.csr_matrix, sparse.csr_array):
        matrix = kind(GRID % 2).asformat(format)
        same(pack(dump((matrix, np.arange(4))), trust_pickle=trust), x=GRID % 2, y=np.arange(4))
    if format in ("csr", "csc", "coo"):
        sparse.save_npz("a.npz", matrix)
        same(pack("a.npz"), data=GRID % 2)


def peak_bytes(path):
    """The rows of a file, and the most memory that reading it took."""
    rows = 0
    tracemalloc.start()
    try:
        for table in tables(path):
            rows += table.rows
            del table  # a view, which keeps its whole object alive
        return rows, tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def test_a_sparse_matrix_is_made_dense_in_pieces():
    sparse = pytest.importorskip("scipy.sparse")
    repeated = sparse.coo_matrix(([1.0, 2.0, 5.0], ([3999, 3999, 0], [7, 7, 1])), shape=(4000, 4000))
    rows, peak = peak_bytes(dump(repeated))
    assert rows == 4000 and peak < 16 << 20
    *_, last = tables("in.pkl")
    assert last.column(0)[-1, 7] == last.column(0).sum() == 3


def test_a_sparse_index_out_of_range_is_refused():
    matrix = pytest.importorskip("scipy.sparse").csr_matrix(GRID)
    matrix.indices[0] = -1
    assert "damaged" in refusal(dump(matrix))


@pytest.mark.parametrize("protocol", [4, 5])
def test_one_pickle_is_in_memory_at_a_time(protocol):
    array = np.zeros((3000, 1000))
    Path("three.pkl").write_bytes(pickle.dumps(array, protocol) * 3)
    rows, peak = peak_bytes("three.pkl")
    assert rows == 9000 and peak < 1.4 * array.nbytes


def test_a_list_of_arrays_is_not_held_twice():
    rows, peak = peak_bytes(dump([np.zeros(10_000) for _ in range(300)]))
    assert rows == 300 and peak < 1.4 * 300 * 80_000


def test_arrays_load_without_heavy_imports():
    torch, joblib = pytest.importorskip("torch"), pytest.importorskip("joblib")
    torch.save(torch.tensor(GRID), "a.pt")
    joblib.dump(GRID, "b.joblib")
    dump(pytest.importorskip("scipy.sparse").csr_matrix(GRID), "c.pkl")
    np.savez("d.npz", data=GRID)
    script = """import sys, h5pack
h5pack.convert(["a.pt", "b.joblib", "c.pkl", "d.npz", "in.pkl"], "out.h5")
print(sorted({"pandas", "pyarrow", "torch", "joblib", "scipy"} & set(sys.modules)))"""
    dump(GRID)
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "[]\n"


@pytest.mark.parametrize(
    "name",
    [
        "builtins open",
        "builtins eval",
        "__builtin__ __import__",
        "io open",
        "os system",
        "pickle loads",
        "numpy load",
        "numpy.core.multiarray fromfile",
        "pandas read_pickle",
        "pandas DataFrame.to_csv",
        "torch load",
    ],
)
def test_a_name_off_the_list_is_refused(name):
    Path("a.pkl").write_bytes(b"\x80\x04c" + name.replace(" ", "\n").encode() + b"\n" + MARK)
    message = refusal("a.pkl")
    assert name.split()[1] in message and "--trust-pickle" in message
    assert not Path("ran").exists()


@pytest.mark.parametrize(
    "body",
    [
        b"cbuiltins\ngetattr\n(cbuiltins\nlist\nV__class__\ntR.",
        b"cfunctools\npartial\n(cbuiltins\nlist\ntR.",
        b"c_codecs\nencode\n(Vx\nVrot13\ntR.",
        b"cnumpy\nndarray\n((I1\ntVO\nC\x08AAAAAAAAtR.",
    ],
)
def test_stand_ins_serve_only_their_usual_purpose(body):
    Path("a.pkl").write_bytes(b"\x80\x04" + body)
    assert "--trust-pickle" in refusal("a.pkl")


class Opens:
    def __reduce__(self):
        return open, ("ran", "w")


class Storage:
    def __reduce__(self):
        import torch

        return torch.storage._load_from_bytes, (pickle.dumps(Opens()),)


@pytest.mark.parametrize("carrier", ["npy", "npz", "joblib", "torch", "legacy", "storage"])
def test_the_list_holds_inside_every_container(carrier):
    array = np.array([Opens()], object)
    with open("bad", "wb") as file:
        if carrier in ("npy", "npz"):
            (np.save if carrier == "npy" else np.savez)(file, array)
        elif carrier == "joblib":
            pytest.importorskip("joblib").dump(array, file)
        elif carrier == "storage":
            pytest.importorskip("torch")
            pickle.dump(Storage(), file)
        else:
            pytest.importorskip("torch").save(
                Opens(), file, _use_new_zipfile_serialization=carrier == "torch"
            )
    assert "--trust-pickle" in refusal("bad")
    assert not Path("ran").exists()


def test_a_module_is_imported_only_for_a_trusted_file(monkeypatch, tmp_path):
    Path("own_rows.py").write_text("open('imported', 'w').close()\ndef make(): return [[1, 2]]\n")
    monkeypatch.syspath_prepend(tmp_path)
    Path("a.pkl").write_bytes(b"\x80\x02cown_rows\nmake\n)R.")
    assert "'own_rows.make'" in refusal("a.pkl")
    assert not Path("imported").exists()
    same(pack("a.pkl", trust_pickle=True), data=np.array([[1, 2]]))
    del sys.modules["own_rows"]


def test_a_missing_package_is_named():
    Path("a.pkl").write_bytes(b"\x80\x02cno_such_package.inner\nThing\n)R.")
    assert "needs the package 'no_such_package'" in refusal("a.pkl", trust_pickle=True)


def test_an_object_array_cannot_be_made_of_raw_bytes():
    data = pickle.dumps(np.array([1], np.int64), 2).replace(b"i8", b"O8")
    Path("a.pkl").write_bytes(data)
    assert "damaged" in refusal("a.pkl")


def test_damage_anywhere_is_a_data_error():
    buffer = io.BytesIO()
    np.savez(buffer, x=GRID, y=np.arange(4))
    samples = {"a.pkl": pickle.dumps({"x": GRID, "y": ["a", None, "c", "d"]}, 4), "a.npz": buffer.getvalue()}
    random = np.random.default_rng(0)
    for path, data in samples.items():
        for length in range(1, len(data), 7):
            Path(path).write_bytes(data[:length])
            with pytest.raises(DataError):
                list(tables(path))
        for place in random.integers(0, len(data), 150):
            Path(path).write_bytes(data[:place] + bytes([data[place] ^ 1 << place % 8]) + data[place + 1 :])
            with contextlib.suppress(DataError):
                list(tables(path))
