"""The chunk kernels against their plain twins, for each instruction set that this CPU has."""

import errno
from functools import partial

import imagecodecs
import numpy as np
import pytest

import h5pack
from h5pack import native
from h5pack.native import chunks, compression, disk
from h5pack.storage.codecs import Codec
from h5pack.storage.read import decoding, memory

pytestmark = pytest.mark.skipif(native.BUILT is None, reason="the kernels were not built")
hidden_on_windows = pytest.mark.posix("the compression libraries hide their C functions on Windows")


@pytest.fixture(autouse=True)
def kernels_on(monkeypatch):
    monkeypatch.delenv("H5PACK_PARSER", raising=False)


def plainly(function, *arguments):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("H5PACK_PARSER", "python")
        return function(*arguments)


def noise(size, seed=0):
    return np.random.default_rng(seed).integers(0, 256, size, np.uint8)


@pytest.mark.parametrize("shape", [(7,), (3, 5), (2, 3, 4, 9)])
def test_boxes_are_copied(shape):
    source, room = noise(12**4).reshape(-1, *[12] * (len(shape) - 1))[:12], (10,) * len(shape)
    source = np.ascontiguousarray(source)
    strides = np.array(np.empty(room, np.uint8).strides)
    table, expected = np.array([[1, 1, *source.strides, *shape]]), np.zeros(room, np.uint8)
    box = (*map(slice, shape[:-1]), slice(1, 1 + shape[-1]))
    expected[box] = source[box]
    for copy in (chunks.copy_boxes, lambda *arguments: plainly(chunks.copy_boxes, *arguments)):
        out = np.zeros(expected.size, np.uint8)
        copy(source.reshape(-1), table, out, strides)
        assert np.array_equal(out.reshape(room), expected)
        with pytest.raises((IndexError, TypeError, ValueError)):
            copy(source.reshape(-1), table, out[:5], strides)


def placed(data, offset):
    """A copy that starts ``offset`` bytes into its memory and ends with it, where a sanitizer watches."""
    room = np.empty(offset + len(data), np.uint8)
    room[offset:] = data
    return room[offset:]


def encode(codec, rows, itemsize):
    """Chunks as they are stored with their checksums, end to end, and the offsets of their edges."""
    if codec.compresses:
        return codec.encode_chunks(rows, itemsize, True)
    stored = np.hstack([rows, plainly(chunks.fletcher32_rows, rows)[:, None].view(np.uint8)])
    return stored.reshape(-1), np.arange(len(rows) + 1) * stored.shape[1]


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


@pytest.mark.parametrize(("size", "page_bytes"), [(9, 2), (65_536, 4096), (60_000, 12_000), (9999, 4095)])
def test_checksums_of_pages_agree_and_add_up_to_that_of_their_row(instruction_set, size, page_bytes):
    rows = noise((5, size))
    rows[1], rows[2], rows[3, :-1], rows[4, 2:] = 0, 255, 0, 0
    checksums, pages = chunks.fletcher32_pages(rows, page_bytes)
    assert checksums.tolist() == plainly(chunks.fletcher32_rows, rows).tolist()
    assert pages.tolist() == plainly(chunks.fletcher32_pages, rows, page_bytes)[1].tolist()


@pytest.mark.parametrize("itemsize", [1, 2, 3, 4, 8, 16, 300])
def test_shuffle_and_unshuffle_agree_at_every_length(instruction_set, itemsize):
    for count in [*range(1, 200), 4099]:
        items = placed(noise(count * itemsize, count), count % 64)
        planes, twin, back = (placed(np.zeros_like(items), 7 * count % 64) for _ in range(3))
        chunks.shuffle(items.data, itemsize, planes.data)
        plainly(chunks.shuffle, items.data, itemsize, twin.data)
        assert planes.tobytes() == twin.tobytes()
        chunks.unshuffle(planes.data, itemsize, back.data)
        assert back.tobytes() == items.tobytes()


def test_rows_are_taken_as_numpy_takes_them():
    rng = np.random.default_rng(1)
    arrays = [noise((50, width)) for width in (0, 1, 8, 63, 257, 5000)]
    arrays += [np.arange(50).astype(dtype) for dtype in ("M8[s]", "S3", object)] + [noise((50, 4, 6))[:, ::2]]
    for array in arrays:
        for indices in rng.integers(0, 50, 200), rng.integers(-50, 50, 9, np.int32), np.zeros(0, int):
            assert np.array_equal(chunks.take_rows(array, indices), array[indices])
        with pytest.raises(IndexError):
            chunks.take_rows(array, np.array([*range(30), 50]))


def test_chunks_are_written_with_their_checksums(tmp_path):
    rows = noise((1500, 37))
    with open(tmp_path / "out", "w+b", buffering=0) as file:
        for given, expected in (None, rows), (chunks.fletcher32_rows(rows), encode(Codec(), rows, 1)[0]):
            chunks.write_chunks(file.fileno(), 5, rows, given)
            assert (tmp_path / "out").read_bytes() == bytes(5) + expected.tobytes()


@pytest.mark.posix("Windows cannot limit the size of a process's files")
def test_chunks_are_written_until_the_file_is_full(tmp_path):
    import resource

    rows = noise((1500, 37))
    checksums = chunks.fletcher32_rows(rows)
    stored = encode(Codec(), rows, 1)[0].tobytes()
    with open(tmp_path / "out", "w+b", buffering=0) as file:
        limits = resource.getrlimit(resource.RLIMIT_FSIZE)
        resource.setrlimit(resource.RLIMIT_FSIZE, (30_011, limits[1]))
        try:
            with pytest.raises(OSError) as raised:
                chunks.write_chunks(file.fileno(), 0, rows, checksums)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        assert raised.value.errno == errno.EFBIG
        assert file.read() == stored[:30_011]


def sample_chunks(size):
    """Chunks that compress well, badly, in part and not at all."""
    smooth = np.random.default_rng(size).normal(size=size // 8 + 1).cumsum().round(2).view(np.uint8)[:size]
    return np.stack([smooth, noise(size), np.zeros(size, np.uint8), noise(size) & 7, np.sort(noise(size))])


@pytest.mark.parametrize("spec", ["gzip:1", "gzip:2", "gzip:3", "blosc", "blosc:zstd:1"])
def test_stored_bytes_are_the_same_without_the_kernels(spec):
    codec = Codec.parse(spec)
    if not compression.find_functions(f"encode_{codec._library}"):
        pytest.skip("this build of the library hides its functions")
    for size, itemsize in (1, 1), (24, 8), (900, 300), (10_002, 3), (16_384, 4), (70_000, 2), (400_000, 8):
        rows, checksum = sample_chunks(size), itemsize != 2
        expected, edges = plainly(codec.encode_chunks, rows, itemsize, checksum)
        with pytest.MonkeyPatch.context() as patch:
            patch.delattr(Codec, "_compress")  # so that the twin cannot stand in
            stored, offsets = codec.encode_chunks(rows, itemsize, checksum)
        assert offsets.tolist() == edges.tolist()
        assert stored.tobytes() == expected.tobytes()


@pytest.mark.parametrize("threads", [1, 3])
def test_runs_of_bytes_are_gathered_alike(instruction_set, threads):
    rng, source = np.random.default_rng(2), noise(200_000).data
    for size, count in [*((size, 20) for size in range(1, 70)), (128, 20_000), (65_536, 3), (70_001, 40)]:
        starts = np.append(rng.integers(0, len(source) - size, count), [0, len(source) - size])
        for sizes in size, rng.integers(1, size + 1, len(starts)):
            expected = plainly(chunks.gather, source, starts, sizes)
            assert np.array_equal(chunks.gather(source, starts, sizes, threads), expected)
    for start in -1, len(source) - 7, 1 << 62:
        for sizes in 8, np.array([8, 8]):
            with pytest.raises(IndexError):
                chunks.gather(source, np.array([0, start]), sizes, threads)


@pytest.mark.parametrize("threads", [1, 3])
@pytest.mark.parametrize("row_bytes", [1, 8, 131, 12_000])
def test_rows_are_taken_only_from_chunks_that_pass(row_bytes, threads):
    rows = noise((300, row_bytes))
    rows[10:15] = 0
    stored, offsets = encode(Codec(), rows.reshape(60, -1), 1)
    source = np.concatenate([noise(3), stored])
    addresses, places = offsets[:-1] + 3, np.zeros(60, np.int64)
    source[addresses[1]] ^= 1
    addresses[3:6] = 0, -1, len(source) - 5 * row_bytes - 3  # not looked up, never written, and cut short
    table = chunks.PlainChunks(source.data, places, addresses)

    def take(picks, table=table):
        out = np.empty((len(picks), row_bytes), np.uint8)
        done = chunks.take_chunk_rows(table, 5, np.array(picks), out, threads)
        assert not done or np.array_equal(out, rows[picks])
        wide, targets = np.zeros((2 * len(picks), row_bytes), np.uint8), np.arange(len(picks))[::-1] * 2
        assert chunks.take_chunk_rows(table, 5, np.array(picks), wide, threads, targets) == done
        assert not done or (np.array_equal(wide[targets], out) and not wide[1::2].any())
        return done

    sound = np.random.default_rng(3).permutation(np.arange(30, 300))
    assert not take(sound, table._replace(unchecked=addresses[:0]))
    assert not plainly(take, sound)
    assert take(sound) and plainly(take, sound)
    assert not any(take([299, row]) for row in (5, 10, 15, 20, 25, 300, -1))
    assert places.tolist() == [0] * 6 + addresses[6:].tolist()


@pytest.mark.parametrize("threads", [1, 3])
def test_whole_chunks_are_checked_as_they_are_copied_at_every_length(instruction_set, threads):
    for size in [*range(1, 200), 360 * 64 + 1, 400_001]:
        rows, picks = noise((6, size), size) | 1, np.array([4, 1, 4, 2, 3])
        stored, offsets = encode(Codec(), rows, 1)
        source = placed(np.concatenate([noise(1), stored]), size % 64)
        source[-5] ^= 2
        table = chunks.PlainChunks(source.data, np.zeros(6, np.int64), offsets[:-1] + 1)
        for wanted in picks, picks - 1:  # the second time, all but one have been checked
            out = placed(np.zeros(len(wanted) * size, np.uint8), 7 * size % 64).reshape(-1, size)
            assert chunks.take_chunk_rows(table, 1, wanted, out, threads)
            assert np.array_equal(out, rows[wanted])
        for bad in 5, 6, -1:
            assert not chunks.take_chunk_rows(table, 1, np.array([0, 1, bad, 2, 3]), out, threads)
        assert table.places.tolist() == [*table.unchecked[:5], 0]


def plan_copies(offsets, chunk_size, numbers, starts, sizes):
    copies = np.zeros(len(numbers), compression.COPY)
    copies["chunk"], copies["chunk_size"], copies["offset"], copies["size"] = (
        numbers,
        chunk_size,
        starts,
        sizes,
    )
    copies["start"], copies["stored_size"] = offsets[numbers], np.diff(offsets)[numbers]
    copies["target"] = copies["size"].cumsum() - sizes
    return copies


def copy_out(stored, copies, codec, itemsize, checksum, threads=1):
    gzip = codec.name == "gzip"
    pipeline = compression.Pipeline(gzip, gzip, codec.name == "blosc", checksum, itemsize)
    out = np.zeros(copies["size"].sum(), np.uint8)
    return out, compression.copy_fragments(placed(stored, 1).data, copies, pipeline, out, threads)


COMPRESSED = ["gzip", "blosc", "blosc:lz4hc:3", "blosc:zstd:1"]


@pytest.mark.parametrize(
    "spec", ["none", *(pytest.param(each, marks=hidden_on_windows) for each in COMPRESSED)]
)
def test_fragments_of_chunks_are_the_bytes_that_were_encoded(instruction_set, spec):
    codec, rng = Codec.parse(spec), np.random.default_rng(4)
    for itemsize, count in (
        (1, 77),
        (2, 128),
        (3, 999),
        (4, 4096),
        (8, 1500),
        (20, 300),
        (300, 9),
        (4, 70_001),
    ):
        size = itemsize * count
        raw = sample_chunks(size)[[0, 1, 3, 4]]
        stored, offsets = encode(codec, raw, itemsize)
        for fragments in 0, 1, 2, 4, 30:
            numbers, starts, sizes = np.arange(4), np.zeros(4, int), size
            if fragments:
                numbers, starts = rng.integers(0, 4, fragments), rng.integers(0, size, fragments)
                sizes = rng.integers(1, np.minimum(size - starts, 5000) + 1)
            copies = plan_copies(offsets, size, numbers, starts, sizes)
            out, done = copy_out(stored, copies, codec, itemsize, True, threads=3)
            assert done.all()
            wanted = copies[["chunk", "offset", "size"]].tolist()
            assert out.tobytes() == b"".join(raw[n, at : at + length].tobytes() for n, at, length in wanted)


@pytest.mark.parametrize("spec", ["none", "gzip", "blosc"])
def test_damaged_chunks_are_left_undone_or_decoded_as_the_library_does(spec):
    codec, rng, size = Codec.parse(spec), np.random.default_rng(5), 2048
    filters = tuple(number for number, _ in codec.filters(4, size))
    for raw in sample_chunks(size):
        summed, offsets = encode(codec, raw[None], 4)
        for _ in range(300):
            damaged, at = summed.copy(), rng.integers(min(len(summed), rng.choice([40, size])))
            damaged[at] ^= 1 << rng.integers(8)
            assert not copy_out(damaged, plan_copies(offsets, size, [0], 0, size), codec, 4, True)[1].any()
            bare = damaged[: -4 if rng.random() < 0.9 else at]
            copies = plan_copies(np.array([0, len(bare)]), size, [0], 0, size)
            out, done = copy_out(bare, copies, codec, 4, False)
            assert not done.any() or out.data == decoding.decoded(bare.data, filters, 4, size)


@pytest.mark.parametrize("spec", ["gzip", "blosc", "blosc:zstd:1"])
@hidden_on_windows
def test_garbled_chunks_never_crash_a_decoder(spec):
    codec, rng, outcomes = Codec.parse(spec), np.random.default_rng(7), set()
    for itemsize, size in (1, 700), (4, 16_384), (8, 300_000), (20, 6000):
        for raw in sample_chunks(size):
            stored, offsets = codec.encode_chunks(raw[None], itemsize, False)
            for _ in range(60):
                garbled = stored.copy()
                places = rng.integers(min(len(stored), rng.choice([16, 60, size])), size=rng.integers(9))
                garbled[places] = rng.choice([0, 15, 240, 255, rng.integers(256)], len(places))
                start = rng.integers(size)
                copies = plan_copies(offsets, size, [0], start, rng.integers(1, size - start + 1))
                # The output and the source end with their memory, so a sanitizer sees any step beyond them.
                outcomes.add(bool(copy_out(garbled, copies, codec, itemsize, False)[1][0]))
    assert outcomes == {True, False}


@pytest.mark.posix("the kernel that reads files is not built for Windows")
def test_copies_from_a_file_that_do_not_fit_are_left_undone(tmp_path):
    rows = noise((2, 64))
    stored, offsets = encode(Codec(), rows, 1)
    stored.tofile(tmp_path / "chunks")
    pipeline, out = compression.Pipeline(False, False, False, True, 1), np.empty(16, np.uint8)
    sums = disk.PageSums(16, chunks.fletcher32_pages(rows, 16)[1][:, 0].copy(), np.arange(3))
    with open(tmp_path / "chunks", "rb") as file:
        source = disk.Disk(file.fileno(), 1, True)
        sound = plan_copies(offsets, 64, [0, 1], 8, 8)
        sound["address"] = sound["start"]
        for pages, outcome in (disk.PageSums(), disk.CHUNK_PASSED), (sums, disk.COPIED):
            read = partial(disk.read_fragments, source, pages=pages, pipeline=pipeline, out=out, verify=True)
            assert read(sound).tolist() == [outcome] * 2 and out.tobytes() == rows[:, 8:16].tobytes()
            for name in "address", "stored_size", "mask", "chunk_size", "offset", "size", "target":
                for wrong in -1, 1000, 1 << 62:
                    copies = sound.copy()
                    copies[name][1] = wrong
                    assert read(copies)[1] == disk.UNDONE


def test_copies_that_do_not_fit_are_left_undone():
    stored, offsets = encode(Codec(), noise((2, 64)), 1)
    for name in "start", "stored_size", "mask", "chunk_size", "offset", "size", "target":
        for wrong in -1, 1000, 1 << 62:
            copies = plan_copies(offsets, 64, [0, 1], 8, 8)
            copies[name][1] = wrong
            pipeline, out = compression.Pipeline(False, False, False, True, 1), np.empty(16, np.uint8)
            assert compression.copy_fragments(stored.data, copies, pipeline, out, 1).tolist() == [True, False]


@pytest.mark.parametrize("spec", ["none", "gzip", "blosc"])
def test_a_store_reads_the_same_without_the_kernels(tmp_path, monkeypatch, spec):
    monkeypatch.setattr(memory, "_KEPT_BYTES", 100_000)
    rows = {"x": noise((3000, 200)) & 7, "y": np.arange(3000), "t": [str(n) * (n % 4) for n in range(3000)]}
    with h5pack.Writer(tmp_path / "a.h5", compression=spec) as writer:
        writer.extend(rows)

    def read():
        with h5pack.open(tmp_path / "a.h5") as store:
            picks = np.random.default_rng(6).integers(3000, size=(3, 50))
            for index in *picks, slice(5, 2900), slice(80, 90), picks[0]:
                for name, values in store[index].items():
                    assert np.array_equal(values, np.array(rows[name])[index])

    read()
    plainly(read)


def test_kernels_refuse_buffers_that_do_not_fit():
    kernels, data = native.BUILT, noise(24)
    one = np.zeros(1, "i8")
    for function, *arguments in [
        (kernels.fletcher32_rows, data, np.empty(5, "u4")),
        (kernels.shuffle, data, 5, np.empty(24, "u1")),
        (kernels.shuffle, data, 4, np.empty(20, "u1")),
        (kernels.shuffle, data, 0, np.empty(24, "u1")),
        (kernels.gather_equal, data, np.zeros(5, "i8"), np.empty(24, "u1"), 1),
        (kernels.gather_unequal, data, np.zeros(2, "i8"), np.ones(3, "i8"), np.empty(3, "u1")),
        (kernels.take_chunk_rows, data, np.zeros(1, "i8"), np.zeros(2, "i8"), 1, np.zeros(1, "i8"), data, 1),
        (kernels.take_chunk_rows, data, one, one, 1, one, data, 1, one + 2, 2),
        (kernels.use_instruction_set, 3),
    ]:
        with pytest.raises(ValueError):
            function(*arguments)


def test_runs_are_gathered_into_chosen_rows():
    source, out = np.arange(100, dtype=np.uint8), np.zeros((4, 3), np.uint16)
    starts, sizes = np.array([90, 0, 20]), np.array([4, 9, 5])
    chunks.gather_into(source.data, starts, sizes, out, np.array([3, 0, 1]))
    assert out[[3, 0, 1]].tobytes() == chunks.gather(source.data, starts, sizes).tobytes()
    assert not out[2].any()
    for targets in ([3, 0], [3, 0, 1, 2], [3, 0, 4]):
        with pytest.raises((IndexError, ValueError)):
            chunks.gather_into(source.data, starts, sizes, out, np.array(targets))
