"""Real pickles and JSON files from other projects give their known answers, or a clear refusal."""

import json
import pickle
import warnings

import numpy as np
import pytest
from objects import columns, pack, refusal, same


def load(path):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # about module names that NumPy and SciPy have since changed
        return pickle.loads(path.read_bytes(), encoding="latin1")


@pytest.mark.parametrize("version", ["1.2.4", "1.5.3"])
def test_old_data_frames(public, version):
    folder = public / "tiledb-pandas-pickles"
    same(
        pack(folder / f"simple_df-pd{version}.pickle"),
        data=np.array([[1, 1.1], [2, 2.2]]),
        strng=["one", "two"],
    )
    assert columns() == ["nt", "flt"]
    same(
        pack(folder / f"ndarray_backed_df-pd{version}.pickle"),
        data=np.array([[10.5, 15.7, 19.0, 10.5, 16.7], [3.94, 3.44, 3.75, 3.21, 3.91], [9, -5, 4, 8, 7]]).T,
        timestamp=np.array([27984459, 27996857, 27988084, 27983388, 27993584], "M8[m]").astype("M8[ns]"),
    )


def test_python_2_arrays(public):
    labels, row = public / "gcn-cora/ind.cora.ally", public / "numpy/astype_copy.pkl"
    same(pack(labels), data=load(labels))
    same(pack(row), data=load(row)[None])


def test_a_python_2_sparse_matrix(public):
    pytest.importorskip("scipy")
    same(pack(public / "gcn-cora/ind.cora.x"), data=load(public / "gcn-cora/ind.cora.x").toarray())


def test_a_graph_gives_a_row_for_each_node(public):
    graph = load(public / "gcn-cora/ind.cora.graph")
    same(
        pack(public / "gcn-cora/ind.cora.graph"),
        key=np.array(list(graph)),
        data=list(map(np.array, graph.values())),
    )


def test_objects_that_are_no_rows(public):
    for path in (
        *(public / "joblib").iterdir(),
        public / "numpy/py2-objarr.npy",
        public / "numpy/py3-objarr.npz",
    ):
        assert "make no field" in refusal(path)


def test_json_arrays(public):
    for path in (public / "csv-spectrum/json").iterdir():
        records = json.loads(path.read_bytes())
        same(pack(path), **{key: [record[key] for record in records] for key in records[0]})
