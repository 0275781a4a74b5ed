"""bfloat16 takes two bytes, rounds as PyTorch does, and stays bfloat16 through every command."""

import json
import pickle
from pathlib import Path

import h5py
import numpy as np
import pytest

import h5pack
from h5pack import DataError, UsageError
from h5pack.ingest.compare import compare_sources
from h5pack.reports.verify import verify

torch = pytest.importorskip("torch")

FLOATS = np.random.default_rng(0).normal(size=(60, 5)).astype(np.float32)
TENSOR = torch.from_numpy(FLOATS).bfloat16()
ROUNDED = TENSOR.float().numpy()


def stored(path, name="data"):
    """The values as h5py reads them, once the store has shown that it holds the same ones in two bytes."""
    with h5py.File(path) as file:
        dataset = file[name] if isinstance(file[name], h5py.Dataset) else file[name]["values"]
        assert dataset.id.get_type().get_size() == 2 and file.attrs["h5pack_format"] == 2
        values = dataset[:]
    with h5pack.open(path) as store:
        ours = store[name][:]
        ours = np.concatenate(ours) if isinstance(ours, list) else ours
        assert values.dtype == ours.dtype == store[name].dtype == np.float32
        assert ours.dtype.metadata is store[name].dtype.metadata is None
        assert "bfloat16" in repr(store[name])
    np.testing.assert_array_equal(ours, values)
    assert verify(path, None, 1, int).ok
    return values


@pytest.mark.parametrize("given", [np.asarray, list])
def test_arrays_of_ml_dtypes_stay_bfloat16(given):
    array = ROUNDED.astype(pytest.importorskip("ml_dtypes").bfloat16)
    with h5pack.Writer("out.h5") as writer:
        writer.extend({"data": given(array[:-1])})
        writer.append({"data": array[-1]})
    np.testing.assert_array_equal(stored("out.h5"), ROUNDED)


@pytest.mark.parametrize("compression", ["none", "gzip", "blosc"])
def test_every_value_is_kept(compression):
    import hdf5plugin  # noqa: F401

    every = torch.arange(-(1 << 15), 1 << 15, dtype=torch.int16).view(torch.bfloat16).reshape(-1, 8)
    for part, append in ((every[:5001], False), (every[5001:], True)):
        with h5pack.Writer("a.h5", compression=compression, append=append) as writer:
            writer.extend({"data": part})
    np.testing.assert_array_equal(stored("a.h5"), every.float().numpy())
    [batch] = h5pack.torch.loader(h5pack.open("a.h5"), len(every))
    assert torch.equal(*(each.view(torch.int16)[~every.isnan()] for each in (batch["data"], every)))


def test_rounding_is_that_of_torch():
    words = np.random.default_rng(0).integers(1 << 32, size=40_000, dtype=np.uint32)
    words[::2] = words[::2] & 0xFFFF0000 | 0x8000  # ties
    floats = np.append(words.view(np.float32), np.float32([np.inf, -np.inf, np.nan]))
    expected = torch.from_numpy(floats).bfloat16().float().numpy()
    finite = np.isinf(expected) == np.isinf(floats)
    np.save("a.npy", floats[finite, None])
    h5pack.convert("a.npy", "a.h5", dtype="bfloat16")
    np.testing.assert_array_equal(stored("a.h5")[:, 0], expected[finite])


@pytest.mark.parametrize(
    ("value", "message"),
    [
        (3.4e38, "does not fit bfloat16"),
        (1e39, "does not fit bfloat16"),
        (257, "bfloat16 would change the int"),
    ],
)
def test_what_would_not_merely_round_is_refused(value, message):
    np.save("a.npy", np.array([[1, value]]))
    with pytest.raises(DataError, match=message):
        h5pack.convert("a.npy", "a.h5", dtype="bfloat16")


@pytest.mark.parametrize("save", [torch.save, lambda obj, path: Path(path).write_bytes(pickle.dumps(obj))])
def test_tensors_in_files_need_no_flag(save):
    for name, obj in {
        "whole": TENSOR,
        "dict": {"data": TENSOR, "y": torch.arange(60)},
        "rows": [row.clone() for row in TENSOR],
        "records": [{"data": row.clone(), "word": "a"} for row in TENSOR],
    }.items():
        for number in range(3):
            save(obj, f"{name}{number}.pt")
        h5pack.convert(f"{name}*.pt", f"{name}.h5", concat=True)
        assert np.array_equal(stored(f"{name}.h5").reshape(-1, 5), np.tile(ROUNDED, (3, 1)))


def test_writer_keeps_tensors_and_rounds_only_when_asked():
    with h5pack.Writer("a.h5", dtype={"asked": torch.bfloat16}, ragged=["steps"]) as writer:
        for n in range(60):
            given = TENSOR[n] if n % 3 == 0 else ROUNDED[n]
            writer.append({"data": given, "asked": FLOATS[n], "steps": given[: n % 5 + 1]})
        with pytest.raises(DataError, match="does not fit bfloat16"):
            writer.append({"data": FLOATS[0], "asked": FLOATS[0], "steps": ROUNDED[0]})
    assert np.array_equal(stored("a.h5"), ROUNDED) and np.array_equal(stored("a.h5", "asked"), ROUNDED)
    assert np.array_equal(stored("a.h5", "steps"), ROUNDED[np.arange(5) <= np.arange(60)[:, None] % 5])
    store = h5pack.open("a.h5")
    for view, options in (
        (store, {"pad": 0}),
        (store.pack("steps", 4), {}),
        (h5pack.mix([store, store]), {}),
    ):
        assert next(iter(h5pack.torch.loader(view, 4, **options)))["steps"][0].dtype == torch.bfloat16
    assert h5pack.torch.Dataset(store, dtype=torch.float32)[0]["data"].dtype == torch.float32


def test_parts_of_rows():
    volume = TENSOR.repeat(20, 20).reshape(40, 30, 100)
    with h5pack.Writer("a.h5", ragged=["some"]) as writer:
        writer.extend({"data": torch.stack([volume, volume]), "some": [volume, volume[1:, 2:]]})
    store, expected = h5pack.open("a.h5"), volume.float().numpy()
    assert np.array_equal(store["data"][1, 3:9, 4:8], expected[3:9, 4:8])
    assert np.array_equal(store["some"][1, 3:9, 4:8], expected[4:10, 6:10])
    patch = h5pack.torch.Dataset(store.patches((4, 4, 4), fields=["some"]))[0]["some"]
    assert patch.dtype == torch.bfloat16 and torch.equal(patch, volume[:4, :4, :4])


def test_other_values_widen_it_to_float32():
    torch.save(TENSOR, "0.pt")
    torch.save(torch.from_numpy(FLOATS), "1.pt")
    for flags, expected in (
        ({}, np.concatenate([ROUNDED, FLOATS])),
        ({"dtype": "float32", "exclude": "1.pt"}, ROUNDED),
        ({"transform": lambda row, path: {"data": row["data"] / 3}}, np.concatenate([ROUNDED, FLOATS]) / 3),
    ):
        h5pack.convert("*.pt", "a.h5", overwrite=True, concat=True, **flags)
        with h5py.File("a.h5") as file:
            assert file["data"].id.get_type().get_size() == 4 and file.attrs["h5pack_format"] == 1
            assert np.array_equal(file["data"], expected)


@pytest.mark.parametrize("compression", ["none", "gzip"])
def test_every_way_to_change_or_copy_a_store(compression):
    def convert(*sources, **flags):
        h5pack.convert(*sources, concat=True, compression=compression, **flags)
        return stored(sources[-1])

    for number in range(3):
        np.save(f"{number}.npy", FLOATS[20 * number :][:20])
    assert np.array_equal(convert("0.npy", "a.h5", dtype="bfloat16"), ROUNDED[:20])
    assert np.array_equal(convert("1.npy", "a.h5", append=True), ROUNDED[:40])
    with pytest.raises(UsageError, match=r"asks for float32, but .* is bfloat16"):
        convert("2.npy", "a.h5", append=True, dtype="float32")
    assert np.array_equal(convert("2.npy", "like.h5", like="a.h5"), ROUNDED[40:])
    h5pack.merge(["a.h5", "like.h5"], "merged.h5")
    assert np.array_equal(stored("merged.h5"), ROUNDED)
    assert np.array_equal(convert("merged.h5", "copy.h5"), ROUNDED)
    assert np.array_equal(convert(["0.npy", "2.npy"], "b.h5", dtype="bfloat16", sync=True)[20:], ROUNDED[40:])
    assert np.array_equal(convert("?.npy", "b.h5", dtype="bfloat16", sync=True), ROUNDED)
    assert compare_sources("b.h5", "/") == []
    shuffled = convert("?.npy", "c.h5", dtype="bfloat16", shuffle=True)
    assert np.array_equal(shuffled[np.lexsort(shuffled.T)], ROUNDED[np.lexsort(ROUNDED.T)])
    for name in ("out.parquet", "out.arrow"):
        h5pack.export(h5pack.open("b.h5"), name)
        assert np.array_equal(convert(name, f"{name}.h5"), ROUNDED)


def test_attaching_it_makes_a_store_format_2():
    np.save("a.npy", FLOATS)
    h5pack.convert("a.npy", "a.h5")
    h5pack.attach("a.h5", {"own": TENSOR})
    h5pack.attach("a.h5", {"some": FLOATS[:2]}, dtype="bfloat16", rows=[7, 3])
    assert np.array_equal(stored("a.h5", "own"), ROUNDED)
    some = stored("a.h5", "some")
    assert np.array_equal(some[[7, 3]], ROUNDED[:2]) and np.isnan(some).sum() == 58 * 5


def test_tables_and_reports(cli):
    Path("a.csv").write_text("a,b,c\n0.1,2,0.1\n,300.5,3\n")
    h5pack.convert("a.csv", "a.h5", dtype=["bfloat16", "c=float32"])
    np.testing.assert_array_equal(stored("a.h5"), [[0.10009765625, 2], [np.nan, 300]])
    assert cli("cat", "a.h5").stdout == "a,b,c\n0.100097656,2,0.1\n,300,3.0\n"
    [field, _] = json.loads(cli("info", "a.h5", "--json", "--stats").stdout)["fields"]
    assert (field["dtype"], field["bytes"]) == ("bfloat16", 8)
    h5pack.export(h5pack.open("a.h5"), "a.parquet")
    h5pack.convert("a.parquet", "b.h5")
    np.testing.assert_array_equal(stored("b.h5"), stored("a.h5"))
