"""safetensors files give what their own library reads."""

import gzip
import tracemalloc
from pathlib import Path

import numpy as np
import pytest

import h5pack
from h5pack import DataError

torch = pytest.importorskip("torch")
library = pytest.importorskip("safetensors.torch")

TYPES = "bool uint8 int8 int16 uint16 int32 uint32 int64 uint64 bfloat16 float16 float32 float64 complex64"


@pytest.mark.parametrize("rows", [7, 30_000])
def test_every_type_is_read_as_the_library_reads_it(rows):
    values = torch.rand(rows, 2, 3, generator=torch.Generator().manual_seed(0)) * 100
    tensors = {name: values.to(getattr(torch, name), copy=True) for name in TYPES.split()}
    library.save_file(tensors | {"step": torch.tensor(3)}, "a.safetensors", {"format": "pt"})
    h5pack.convert("a.safetensors", "a.h5", rows_like="bool")
    [batch] = h5pack.torch.loader(h5pack.open("a.h5"), rows)
    expected = library.load_file("a.safetensors") | {"step": torch.full((rows,), 3)}
    assert list(batch) == sorted(expected)
    for name, tensor in expected.items():
        assert batch[name].dtype == tensor.dtype and torch.equal(batch[name], tensor)


def test_shards_are_found_in_a_folder_and_known_by_their_bytes():
    """Some lengths of the header make the file start like a pickle, or like zlib."""
    Path("shards").mkdir()
    for number, length in enumerate([0x178, 0x280, 0x5E78, 0x9C78, 0xDA78]):
        tensors = {"x": torch.full((2, 3), number)}
        shortest = len(library.save(tensors, {"note": ""})) - 56
        data = library.save(tensors, {"note": "." * (length - shortest)})
        assert int.from_bytes(data[:8], "little") == length
        Path(f"shards/{number}.safetensors").write_bytes(data)
    Path("shards/5.safetensors.gz").write_bytes(gzip.compress(data))
    Path("unnamed").write_bytes(data)
    h5pack.convert(["shards", "unnamed"], "a.h5", concat=True)
    assert h5pack.open("a.h5")["x"][::2, 0].tolist() == [0, 1, 2, 3, 4, 4, 4]


def test_large_tensors_are_streamed():
    tensor = torch.arange(6000 * 4096).remainder(251).bfloat16().reshape(6000, -1)
    library.save_file({"x": tensor, "y": -tensor}, "a.safetensors")
    tracemalloc.start()
    h5pack.convert("a.safetensors", "a.h5", workers=1, compression="none")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < tensor.nbytes
    assert np.array_equal(h5pack.open("a.h5")["y"][::97], -tensor[::97].float().numpy())


def test_a_type_that_cannot_be_read_can_be_dropped():
    library.save_file({"x": torch.ones(3, 2), "q": torch.ones(3).to(torch.float8_e5m2)}, "a.safetensors")
    with pytest.raises(DataError, match=r"F8_E5M2 .* --drop"):
        h5pack.convert("a.safetensors", "a.h5")
    h5pack.convert("a.safetensors", "a.h5", drop="q")
    assert h5pack.open("a.h5").fields == ["x"]


@pytest.mark.parametrize(
    "damage",
    [
        lambda data: data[:-1],
        lambda data: data[:20],
        lambda data: data + b"\0",
        lambda data: b"\xff" * 4 + data[4:],
        lambda data: data.replace(b"[3,2]", b"[2,2]"),
        lambda data: data.replace(b"[24,48]", b"[20,44]"),
    ],
)
def test_what_the_library_refuses_is_refused(damage):
    Path("a.safetensors").write_bytes(damage(library.save({"x": torch.ones(3, 2), "y": torch.ones(3, 2)})))
    with pytest.raises(Exception, match="deserializing"):
        library.load_file("a.safetensors")
    with pytest.raises(DataError, match=r"a\.safetensors.* damaged safetensors file"):
        h5pack.convert("a.safetensors", "a.h5")
