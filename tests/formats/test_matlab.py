"""MATLAB's files of versions 4 and 5 as sources. SciPy writes them, and brings some that MATLAB wrote."""

import sys
from pathlib import Path

import numpy as np
import pytest
from objects import pack, refusal, same

import h5pack

io = pytest.importorskip("scipy.io")
sparse = pytest.importorskip("scipy.sparse")

X = np.arange(12.0).reshape(4, 3)
SAVED_BY_MATLAB = Path(io.__file__).parent / "matlab/tests/data"


def save(path="in.mat", **variables):
    flags = {key: variables.pop(key) for key in ("format", "do_compression") if key in variables}
    io.savemat(path, variables, **flags)
    return path


@pytest.mark.parametrize("flags", [{"format": "4"}, {}, {"do_compression": True}])
def test_matrices_vectors_scalars_and_text(flags):
    Path("in").mkdir()
    names = ["owl", "tit", "jay", "emu"]
    save("in/a.mat", X=X, y=np.arange(4.0), z=X * 1j, fs=50.0, title="birds", names=names, none=[], **flags)
    expected = {"y": np.arange(4.0)[:, None], "fs": np.full(4, 50.0), "title": ["birds"] * 4}
    same(pack("in"), X=X, z=X * 1j, names=names, **expected)


def test_structs_cells_logicals_and_sparse_matrices():
    words, signals = (
        np.array(["a", "", "wren", "é"], object),
        np.array([np.arange(n + 2.0) for n in range(4)], object),
    )
    trials = np.array([(n, f"t{n}") for n in range(4)], [("n", object), ("name", object)])
    inner = {"cube": np.ones((4, 2, 3), "f4"), "deep": {"flags": X > 5}}
    save(
        s=inner,
        words=words,
        signals=signals,
        trials=trials,
        M=sparse.csc_matrix(X),
        zeros=sparse.csc_matrix((4, 2)),
    )
    expected = {
        "s.cube": inner["cube"],
        "s.deep.flags": X > 5,
        "trials.n": np.arange(4),
        "trials.name": ["t0", "t1", "t2", "t3"],
    }
    same(pack("in.mat"), words=list(words), signals=list(signals), M=X, zeros=np.zeros((4, 2)), **expected)
    same(pack("in.mat", from_group="s"), cube=inner["cube"], **{"deep.flags": X > 5})
    same(pack("in.mat", from_group="M", axis=1), data=X.T)


def test_rows_along_the_second_axis_are_offered():
    assert refusal(save(X=X.T, W=X.T[:2], y=np.arange(4.0))).endswith("--axis 1")
    same(pack("in.mat", axis=1), X=X, W=X[:, :2], y=np.arange(4.0)[:, None])


@pytest.mark.parametrize("shape", [(5, 1), (1, 5)])
def test_labels_go_with_images_along_the_last_axis(shape):
    images, labels = np.arange(60.0).reshape(2, 2, 3, 5), np.arange(5.0)
    assert refusal(save(X=images, y=labels.reshape(shape))).endswith("--axis 3")
    same(pack("in.mat", axis=3), X=np.moveaxis(images, 3, 0), y=labels[:, None])


def test_vectors_alone_are_one_row_unless_one_gives_the_rows():
    save(a=np.arange(3.0), b=np.arange(4.0))
    same(pack("in.mat"), a=np.arange(3.0)[None], b=np.arange(4.0)[None])
    same(pack("in.mat", rows_like="a"), a=np.arange(3.0)[:, None], b=np.arange(3.0)[:, None])


def test_cells_of_mixed_kinds_must_be_dropped():
    save(X=X, mixed=np.array(["a", np.ones(2), 3, 4], object))
    assert "--drop mixed" in refusal("in.mat")
    same(pack("in.mat", drop="mixed"), X=X)


@pytest.mark.skipif(not SAVED_BY_MATLAB.exists(), reason="SciPy was installed without its tests")
@pytest.mark.parametrize("version", ["4.2c_SOL2", "6.1_SOL2", "7.4_GLNX86"])
def test_whole_doubles_stay_doubles_though_matlab_saves_them_as_bytes(version):
    matrix = np.zeros((3, 5))
    matrix[0], matrix[:, 0] = np.arange(1, 6), np.arange(1, 4)
    same(pack(SAVED_BY_MATLAB / f"testmatrix_{version}.mat"), testmatrix=matrix)
    same(pack(SAVED_BY_MATLAB / f"testsparse_{version}.mat"), testsparse=matrix)


def test_without_scipy_the_error_says_how_to_install_it(monkeypatch):
    save(X=X)
    monkeypatch.setitem(sys.modules, "scipy.io", None)
    with pytest.raises(h5pack.H5packError, match=r"needs scipy.*\[science\]"):
        h5pack.convert("in.mat", "out.h5")
