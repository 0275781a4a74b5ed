"""Direct writes, against buffered ones and a plain bytearray."""

import errno
import os
import random
import tempfile
from pathlib import Path

import numpy as np
import plain
import pytest
from crash_sweep import is_direct

import h5pack
from h5pack.files import disks
from h5pack.storage.write import safefile, tail
from h5pack.storage.write.encoding import Stretch

pytestmark = pytest.mark.usefixtures("direct_io")


@pytest.fixture
def direct_bytes(monkeypatch):
    """The size of each direct write. If its ``error`` is set, they fail with that number."""

    class Sizes(list):
        error = None

    sizes, real = Sizes(), os.pwrite

    def pwrite(descriptor, data, address):
        if is_direct(descriptor):
            if sizes.error:
                raise OSError(sizes.error, os.strerror(sizes.error))
            sizes.append(real(descriptor, data, address))
            return len(data)
        return real(descriptor, data, address)

    monkeypatch.setattr(os, "pwrite", pwrite)
    return sizes


@pytest.fixture
def small_windows(monkeypatch):
    monkeypatch.setattr(safefile, "CACHED_BYTES", 0)
    monkeypatch.setattr(tail, "WINDOW_BYTES", 16384)
    monkeypatch.setattr(tail, "_MAX_LATE_BYTES", 30_000)


def write(path, blocks, rows=100, **options):
    numbers = np.random.default_rng(0)
    with h5pack.Writer(path, **options) as writer:
        for _ in range(blocks):
            x = numbers.integers(0, 99, (rows, 1001))
            writer.extend({"x": x, "y": x[:, 0], "t": list(map(str, x[:, 1]))})
    return Path(path).read_bytes()


@pytest.mark.parametrize("size", [1, 5, 16])
def test_any_part_of_a_stretch_is_copied_as_the_file_has_it(size):
    data, checksums = np.arange(3 * size, dtype=np.uint8).reshape(3, -1), np.array([-1, -2, -3]).astype("<u4")
    stored = b"".join(
        row.tobytes() + checksum.tobytes() for row, checksum in zip(data, checksums, strict=True)
    )
    for start in range(len(stored)):
        for stop in range(start + 1, len(stored) + 1):
            Stretch(0, data, checksums).copy_to(out := np.empty(stop - start, np.uint8), start)
            assert out.tobytes() == stored[start:stop]


@pytest.mark.usefixtures("small_windows")
@pytest.mark.parametrize("seed", range(10))
def test_reads_see_every_write_whether_it_is_early_or_late(seed):
    choose, expected = random.Random(seed), bytearray()
    with open("file", "w+b") as file:
        end = tail.Tail(disks.open_direct(file.fileno(), os.O_WRONLY), file.fileno(), 0)
        for _ in range(200):
            start = choose.choice([len(expected) + choose.randrange(9), choose.randrange(len(expected) + 1)])
            data = choose.randbytes(choose.choice([1, 700, 5000, 40_000]))
            expected = expected.ljust(start + len(data), b"\0")
            expected[start : start + len(data)] = data
            if choose.random() < 0.5:
                end.write(memoryview(data), start)
            else:
                end.reserve(start)
                end.fill(Stretch(start, np.frombuffer(data, np.uint8)))
            pending = end.pending(start, len(data))
            seen = bytearray(os.pread(file.fileno(), len(data), start).ljust(len(data), b"\0"))
            for address, piece in pending:
                seen[address - start : address - start + len(piece)] = piece
            assert seen == data
        end.flush()
        end.close()
    assert Path("file").read_bytes() == expected + bytes(-len(expected) % 4096)


@pytest.mark.usefixtures("small_windows")
@pytest.mark.parametrize("options", [{}, {"checksum": False}, {"compression": "gzip"}, {"chunk_rows": 1}])
def test_the_file_is_the_same_with_direct_writes_and_where_they_are_refused(
    monkeypatch, direct_bytes, options
):
    direct = write("direct.h5", 4, workers=3, **options)
    assert sum(direct_bytes) > 0.5 * len(direct)
    direct_bytes.error = errno.EINVAL
    assert write("writes-refused.h5", 4, workers=2, **options) == direct
    monkeypatch.setattr(safefile, "open_direct", lambda *_: None)
    assert write("open-refused.h5", 4, workers=1, **options) == direct


def test_a_large_store_goes_round_the_cache_and_a_small_one_does_not(monkeypatch, direct_bytes):
    write("small.h5", 1, 1000)
    assert not direct_bytes
    descriptors = len(os.listdir("/proc/self/fd"))
    direct = write("large.h5", 9, 1000)
    assert sum(direct_bytes) >= len(direct) - safefile.CACHED_BYTES
    assert len(os.listdir("/proc/self/fd")) == descriptors
    monkeypatch.setattr(safefile, "open_direct", lambda *_: None)
    assert write("buffered.h5", 9, 1000) == direct


@pytest.mark.usefixtures("small_windows")
@pytest.mark.parametrize("blocks", [1, 5])
def test_a_failed_direct_write_is_an_error_that_leaves_the_old_store(direct_bytes, blocks):
    before = write("s.h5", 1)
    direct_bytes.error = errno.EIO
    with pytest.raises(h5pack.StoreError, match="Input/output error"):
        write("s.h5", blocks, append=True)
    assert (Path("s.h5").read_bytes(), os.listdir()) == (before, ["s.h5"])
    assert len(plain.read("s.h5")["x"]) == 100


@pytest.mark.skipif(not os.path.isdir("/dev/shm"), reason="needs a file system in memory")
def test_a_file_in_memory_gets_no_direct_descriptor():
    with tempfile.TemporaryFile(dir="/dev/shm") as file:
        assert disks.open_direct(file.fileno()) is None
