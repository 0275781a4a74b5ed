"""The chunk kernels against their plain twins, for each instruction set that this CPU has."""

import errno
import os
import resource

import imagecodecs
import numpy as np
import pytest

from h5pack import native
from h5pack.native import chunks, compression
from h5pack.storage.codecs import Codec

pytestmark = pytest.mark.skipif(native.BUILT is None, reason="the kernels were not built")


@pytest.fixture(autouse=True)
def kernels_on(monkeypatch):
    monkeypatch.delenv("H5PACK_PARSER", raising=False)


@pytest.fixture(params=range(3), ids=["baseline", "avx2", "avx512"])
def instruction_set(request):
    count = native.BUILT.count_instruction_sets()
    if request.param >= count:
        pytest.skip("this CPU lacks the instruction set")
    native.BUILT.use_instruction_set(request.param)
    yield
    native.BUILT.use_instruction_set(count - 1)


def plainly(function, *arguments):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("H5PACK_PARSER", "python")
        return function(*arguments)


def noise(size, seed=0):
    return np.random.default_rng(seed).integers(0, 256, size, np.uint8)


def placed(data, offset):
    """A copy that starts ``offset`` bytes into its memory and ends with it, where a sanitizer watches."""
    room = np.empty(offset + len(data), np.uint8)
    room[offset:] = data
    return room[offset:]


def test_checksums_agree_at_every_length_and_alignment(instruction_set):
    data = noise(300)
    for length in range(1, len(data)):
        expected = imagecodecs.h5checksum_fletcher32(data[:length])
        assert {chunks.fletcher32(placed(data[:length], offset).data) for offset in range(64)} == {expected}
    assert chunks.fletcher32(b"") == plainly(chunks.fletcher32, b"") == 0


def test_checksums_agree_where_sums_overflow_or_wrap_to_zero(instruction_set):
    edges = [
        360 * width * blocks + more for width in (16, 32, 64) for blocks in (1, 2) for more in (-1, 0, 65)
    ]
    for length in [2, 64, *edges, 2 * 65535, 3_000_001]:
        one_word = np.zeros(length, np.uint8)
        one_word[:2] = 255
        for data in noise(length), np.full(length, 255, np.uint8), np.zeros(length, np.uint8), one_word:
            assert chunks.fletcher32(data.data) == plainly(chunks.fletcher32, data.data)


@pytest.mark.parametrize("shape", [(0, 8), (1, 1), (5, 333), (3, 65536)])
def test_checksums_of_rows_agree(shape):
    rows = noise(shape)
    assert chunks.fletcher32_rows(rows).tobytes() == plainly(chunks.fletcher32_rows, rows).tobytes()


@pytest.mark.parametrize("itemsize", [1, 2, 3, 4, 8, 16, 300])
def test_shuffle_and_unshuffle_agree_at_every_length(instruction_set, itemsize):
    for count in [*range(1, 200), 4099]:
        items = placed(noise(count * itemsize, count), count % 64)
        planes, twin, back = (placed(np.zeros_like(items), 7 * count % 64) for _ in range(3))
        chunks.shuffle(items.data, itemsize, planes.data)
        plainly(chunks.shuffle, items.data, itemsize, twin.data)
        assert planes.tobytes() == twin.tobytes()
        chunks.unshuffle(planes.data, itemsize, back.data)
        plainly(chunks.unshuffle, planes.data, itemsize, twin.data)
        assert back.tobytes() == twin.tobytes() == items.tobytes()


def test_rows_are_taken_as_numpy_takes_them():
    rng = np.random.default_rng(1)
    arrays = [noise((50, width)) for width in (0, 1, 8, 63, 257, 5000)]
    arrays += [np.arange(50).astype(dtype) for dtype in ("M8[s]", "S3", object)] + [noise((50, 4, 6))[:, ::2]]
    for array in arrays:
        for indices in rng.integers(0, 50, 200), rng.integers(-50, 50, 9, np.int32), np.zeros(0, int):
            assert np.array_equal(chunks.take_rows(array, indices), array[indices])
            out = np.empty_like(array[indices])
            assert chunks.take_rows(array, indices, out) is out
            assert np.array_equal(out, array[indices])
        with pytest.raises(IndexError):
            chunks.take_rows(array, np.array([*range(30), 50]))


@pytest.mark.parametrize("run", [lambda function, *arguments: function(*arguments), plainly])
def test_chunks_are_written_with_their_checksums_until_the_file_is_full(tmp_path, run):
    rows = noise((1500, 37))
    checksums = chunks.fletcher32_rows(rows)
    stored = Codec().encode_chunks(rows, 1, True)[0].tobytes()
    with open(tmp_path / "out", "w+b", buffering=0) as file:
        for given, expected in (None, rows.tobytes()), (checksums, stored):
            run(chunks.write_chunks, file.fileno(), 5, rows, given)
            assert os.pread(file.fileno(), 1 << 20, 0) == bytes(5) + expected
        file.truncate(0)
        limits = resource.getrlimit(resource.RLIMIT_FSIZE)
        resource.setrlimit(resource.RLIMIT_FSIZE, (30_011, limits[1]))
        try:
            with pytest.raises(OSError) as raised:
                run(chunks.write_chunks, file.fileno(), 0, rows, checksums)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        assert raised.value.errno == errno.EFBIG
        assert file.read() == stored[:30_011]


def sample_chunks(size):
    """Chunks that compress well, badly, in part and not at all."""
    smooth = np.random.default_rng(size).normal(size=size // 8 + 1).cumsum().round(2).view(np.uint8)[:size]
    return np.stack([smooth, noise(size), np.zeros(size, np.uint8), noise(size) & 7, np.sort(noise(size))])


@pytest.mark.parametrize("spec", ["gzip:1", "gzip:2", "gzip:3", "gzip:4", "blosc", "blosc:zstd:1"])
def test_stored_bytes_are_the_same_without_the_kernels(spec):
    codec = Codec.parse(spec)
    if not compression.find_functions(f"encode_{codec._library}"):
        pytest.skip("this build of the library hides its functions")
    for size, itemsize in (1, 1), (24, 8), (900, 300), (10_002, 3), (16_384, 4), (70_000, 2), (400_000, 8):
        rows, checksum = sample_chunks(size), itemsize != 2
        expected, edges = plainly(codec.encode_chunks, rows, itemsize, checksum)
        with pytest.MonkeyPatch.context() as patch:
            patch.delattr(Codec, "encode")  # so that the twin cannot stand in
            stored, offsets = codec.encode_chunks(rows, itemsize, checksum)
        assert offsets.tolist() == edges.tolist()
        assert stored.tobytes() == expected.tobytes()


def test_kernels_refuse_buffers_that_do_not_fit():
    kernels, data = native.BUILT, noise(24)
    for function, *arguments in [
        (kernels.fletcher32_rows, data, np.empty(5, "u4")),
        (kernels.shuffle, data, 5, np.empty(24, "u1")),
        (kernels.unshuffle, data, 4, np.empty(20, "u1")),
        (kernels.unshuffle, data, 0, np.empty(24, "u1")),
        (kernels.take_rows, data, np.zeros(5, "i8"), np.empty(24, "u1")),
        (kernels.write_chunks, -1, 0, data, np.zeros(5, "u4")),
        (kernels.use_instruction_set, 3),
    ]:
        with pytest.raises(ValueError):
            function(*arguments)
