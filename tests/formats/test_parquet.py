"""What other programs put into Parquet files. Plain columns are tested with the other typed tables."""

import json
import os
import subprocess
import sys
from itertools import permutations
from pathlib import Path

import h5py
import numpy as np
import pandas as pd
import plain
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from objects import columns, pack, refusal, same, tables

import h5pack
from h5pack.formats.arrow import period_starts


def write(table, **options):
    pq.write_table(pa.table(table), "in.parquet", **options)
    return "in.parquet"


def test_int96_times_keep_their_year_or_their_nanoseconds():
    spark = {"use_deprecated_int96_timestamps": True, "store_schema": False}
    far = np.array(["1500-03-04T05:06:07.000008", "NaT", "9999-12-31"], "M8[us]")
    fine = np.array(["1969-12-31T23:59:59.999999999", "NaT", "2262-01-01"], "M8[ns]")
    same(
        pack(write({"far": far, "in": pa.StructArray.from_arrays([far], ["t"])}, **spark)),
        far=far,
        **{"in.t": far},
    )
    same(pack(write({"fine": fine}, **spark)), fine=fine)
    assert "--drop" in refusal(write({"far": far, "fine": fine}, **spark))
    same(pack("in.parquet", drop="far"), fine=fine)


@pytest.mark.parametrize(
    "frequency", ["Y", "Y-MAR", "Q", "Q-NOV", "M", "2M", "W", "W-WED", "D", "h", "min", "s", "ns"]
)
def test_periods_start_when_pandas_says(frequency):
    periods = pd.PeriodIndex(["1931-02-03 04:05:06", None, "1970-01-01", "2024-12-31"], freq=frequency)
    array = pa.array(periods.array)
    assert np.array_equal(
        period_starts(array, array.type.freq), periods.start_time.to_numpy(), equal_nan=True
    )


def test_periods_are_read_alike_whether_or_not_pandas_is_loaded():
    months = pd.period_range("2021-11", periods=3, freq="M")
    pd.DataFrame({"month": months}, index=months.asfreq("D").rename("day")).to_parquet("in.parquet")
    starts = np.array(["2021-11-01", "2021-12-01", "2022-01-01"], "M8[D]")
    rows = pack("in.parquet")
    same(rows, month=starts, day=np.array(["2021-11-30", "2021-12-31", "2022-01-31"], "M8[D]"))
    subprocess.run([sys.executable, "-m", "h5pack", "convert", "in.parquet", "-o", "bare.h5"], check=True)
    same(plain.read("bare.h5"), **rows)


@pytest.mark.parametrize("order", list(permutations(range(3))))
def test_tensors_are_read_in_their_logical_order(order):
    physical = np.arange(48.0).reshape(2, 2, 3, 4)
    kind = pa.fixed_shape_tensor(pa.float64(), [2, 3, 4], permutation=order)
    tensors = pa.ExtensionArray.from_storage(kind, pa.FixedSizeListArray.from_arrays(physical.ravel(), 24))
    same(pack(write({"x": tensors})), x=np.stack([each.transpose(order) for each in physical]))


def test_a_range_index_that_no_longer_fits_gives_no_labels():
    table = pa.Table.from_pandas(
        pd.DataFrame({"u": np.arange(6.0)}, index=pd.RangeIndex(0, 60, 10, name="id"))
    )
    same(pack(write(table, row_group_size=4)), data=np.arange(6.0)[:, None], id=np.arange(0, 60, 10))
    with pytest.warns(h5pack.H5packWarning, match="index 'id' describes other rows"):
        same(pack(write(table.filter([False, True] * 3))), data=np.array([[1.0], [3], [5]]))


def test_an_unknown_extension_type_is_named():
    field = pa.field("shape", pa.binary(), metadata={"ARROW:extension:name": "geoarrow.wkb"})
    with pytest.warns(h5pack.H5packWarning, match="'shape@geoarrow.wkb'"):
        same(pack(write(pa.table([[b"\1\2"]], schema=pa.schema([field])))), shape=np.array([[1, 2]], "u1"))


@pytest.mark.parametrize("kind", ["dictionary", "late", "list", "prefixes", "fixed"])
def test_blocks_are_cut_by_their_decoded_size(kind):
    rows, options = 6000, {"store_schema": False}
    codes = np.arange(rows) > 5 if kind == "late" else np.zeros(rows)
    words = pa.DictionaryArray.from_arrays(
        codes.astype("i4"), ["", "b" * 20_000] if kind == "late" else ["a" * 20_000]
    )
    if kind == "list":
        words = pa.ListArray.from_arrays(np.arange(rows + 1), words)
    elif kind == "prefixes":
        words = words.dictionary_decode()
        options |= {"use_dictionary": False, "column_encoding": "DELTA_BYTE_ARRAY"}
    elif kind == "fixed":
        words = words.dictionary_decode().cast(pa.binary(20_000))
    write({"text": words}, **options)
    counts = [table.rows for table in tables("in.parquet", declared=lambda names: {0: None})]
    assert sum(counts) == rows and max(counts) * 20_000 <= 36 << 20


def test_small_row_groups_share_a_block_unless_their_categories_differ():
    write({"u": np.arange(500.0)}, row_group_size=5)
    assert [table.rows for table in tables("in.parquet")] == [500]
    names = [[f"{group}.{n}" for n in range(100)] for group in range(3)]
    parts = [pa.DictionaryArray.from_arrays(np.arange(100, dtype="i1"), each) for each in names]
    same(pack(write({"c": pa.chunked_array(parts)}, row_group_size=100)), c=np.ravel(names).tolist())


def with_classes(labels, names=("owl", "cat", "owl"), **others):
    classes = {"_type": "ClassLabel", "names": names}
    features = {"label": classes} | {name: {"_type": "Sequence", "feature": classes} for name in others}
    metadata = {"huggingface": json.dumps({"info": {"features": features}})}
    return write(pa.table({"label": labels, **others}, metadata=metadata))


def test_hugging_face_classes_keep_their_names_and_numbers():
    same(pack(with_classes([2, 1, -1, None])), label=["owl_2", "cat", "", ""])
    with h5py.File("out.h5") as file, h5pack.open("out.h5") as store:
        assert file["label"][:].tolist() == [2, 1, -1, -1]
        assert list(store["label"].categories) == ["owl", "cat", "owl_2"]
    assert "--dtype label=int64" in refusal(with_classes([0, 3]))
    same(pack("in.parquet", dtype={"label": "int64"}), label=np.array([0, 3]))
    with pytest.warns(h5pack.H5packWarning, match="'tags.feature.names' is not stored"):
        same(pack(with_classes([1], tags=[[0, 1]])), label=["cat"], tags=np.array([[0, 1]]))


def test_classes_join_a_store_that_has_them_as_numbers():
    pack(write({"label": [0]}))
    with_classes([1, 2])
    h5pack.convert(Path("in.parquet").rename("more.parquet"), "out.h5", append=True)
    same(plain.read("out.h5"), data=np.array([[0], [1], [2]]))


@pytest.mark.parametrize(
    "flags", [{}, {"shuffle": True}, {"na": ["?"]}, {"transform": lambda fields, path: fields}]
)
@pytest.mark.parametrize("format", ["parquet", "pickle"])
def test_an_ordered_category_keeps_its_order(format, flags):
    names = ["none", "low", "mid", "high"]
    frame = pd.DataFrame({"grade": pd.Categorical(["high", None, "low", "mid"], names, ordered=True)})
    frame.to_parquet("in", row_group_size=1) if format == "parquet" else frame.to_pickle("in")
    assert sorted(pack("in", **flags)["grade"]) == ["", "high", "low", "mid"]
    with h5pack.open("out.h5") as store:
        assert list(store["grade"].categories) == names


@pytest.mark.parametrize("cell", [[b"\xff\xd8", b"\x89"], [b"text", b"a"], [{"bytes": b"\xff", "path": "a"}]])
def test_lists_of_bytes_are_refused_as_such(cell):
    assert "lists of byte strings" in refusal(write({"pages": [cell], "n": [1]}))
    same(pack("in.parquet", drop="pages"), data=np.array([[1]]))


# Folders of Parquet files

PARTS = pa.table({"u": [0.5, 1.5, 2.5], "year": [2023, 2024, 2024], "kind": ["a/b c", "é=%", None]})


def test_partition_folders_give_the_fields_that_pyarrow_gives():
    pq.write_to_dataset(PARTS, "t", ["year", "kind"])
    rows = pack("t")
    assert columns() == ["u"] and rows["year"].dtype == np.int64
    found = sorted(zip(rows["data"][:, 0], rows["year"], rows["kind"], strict=True))
    assert found == [(row["u"], row["year"], row["kind"] or "") for row in PARTS.to_pylist()]
    with h5pack.open("out.h5") as store:
        assert sorted(store["kind"].categories) == ["a/b c", "é=%"]


def test_a_path_field_wins_over_a_partition_key_and_a_key_can_be_dropped():
    pq.write_to_dataset(PARTS, "t", ["year", "kind"])
    rows = pack("t", path_field={"year": r"year=20(\d\d)"}, drop="kind")
    assert list(map(int, rows["year"])) == [23, 24, 24] and "kind" not in rows


def test_a_partition_key_that_is_a_column_too_is_stored_once():
    for year in (2023, 2024):
        os.makedirs(f"t/year={year}")
        pq.write_table(pa.table({"u": [0.5], "year": [year], "s": ["x"]}), f"t/year={year}/0.parquet")
    same(pack("t"), data=np.array([[0.5, 2023], [0.5, 2024]]), s=["x", "x"])


@pytest.mark.parametrize(
    ("word", "value", "other"),
    [
        ("07", 7, 8),
        ("0.1", np.float32(0.1), 0.5),
        ("true", True, False),
        ("owl", "owl", "cat"),
        ("__HIVE_DEFAULT_PARTITION__", None, 1.5),
        ("2024-01-31", np.datetime64("2024-01-31T10:30:00"), np.datetime64("2024-02-01T10:30:00")),
    ],
)
def test_a_column_must_agree_with_the_partition_folder_of_its_name(word, value, other):
    os.makedirs(f"t/k={word}")
    pq.write_table(pa.table({"u": np.float32([1, 2]), "k": [value, value]}), f"t/k={word}/0.parquet")
    assert len(pack("t")["data"]) == 2
    pq.write_table(pa.table({"u": np.float32([1, 2]), "k": [value, other]}), f"t/k={word}/0.parquet")
    assert "--field file_k=k keeps both" in refusal("t")
    assert set(pack("t", field={"file_k": "k"})) == {"data", "file_k", "k"}


def test_na_keeps_lists_of_categories_in_their_rows():
    tags = pa.array([["a", "gone"], [], ["b"]], pa.list_(pa.dictionary(pa.int32(), pa.string())))
    h5pack.convert(write({"tags": tags}), "out.h5", na="gone")
    with h5pack.open("out.h5") as store:
        assert [row.tolist() for row in store["tags"][:]] == [[0, -1], [], [1]]


def test_merge_does_not_take_integers_with_gaps_for_libsvm_labels():
    for name, more in (("a", {}), ("b", {"c2": [5.5, 6.5]})):
        h5pack.convert(write({"c0": [1, None], "c1": [0.5, 1.5], **more}), f"{name}.h5")
    with pytest.raises(h5pack.DataError, match=r"\(3,\) here, but float64 \(2,\)"):
        h5pack.merge(["a.h5", "b.h5"], "out.h5")
