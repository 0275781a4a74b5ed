"""Sources that are not in the page cache give the same bytes and stores as those that are."""

import errno
import os
import pickle
import random
import threading
import time
import zlib
from contextlib import nullcontext
from pathlib import Path

import numpy as np
import plain
import pytest

import h5pack
from h5pack.files import bundle, cold, disks
from h5pack.files.cold import BLOCK_BYTES
from h5pack.files.source import ChangedError, Source
from h5pack.storage.existing import inspect
from h5pack.storage.read.chunks import Chunks

pytestmark = pytest.mark.usefixtures("direct_io")


def evict(*paths):
    for path in paths:
        with open(path, "rb") as file:
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


@pytest.fixture
def direct_reads(monkeypatch):
    """The bytes that each direct read gave."""
    counts, real = [], cold.ColdReader._fill

    def fill(*arguments):
        counts.append(count := real(*arguments))
        return count

    monkeypatch.setattr(cold.ColdReader, "_fill", fill)
    return counts


@pytest.fixture
def data(monkeypatch):
    """The bytes of the file `f`, which counts as cold and is read in small blocks."""
    monkeypatch.setattr(cold, "is_cached", lambda *_: False)
    monkeypatch.setattr(cold, "MIN_RUN_BYTES", 50_000)
    monkeypatch.setattr(cold, "BLOCK_BYTES", 16384)
    # The buffers outlive the test, so they keep their size.
    monkeypatch.setattr(cold, "aligned_buffer", lambda _: disks.aligned_buffer(BLOCK_BYTES))
    Path("f").write_bytes(data := b"a" + random.Random(0).randbytes(1_000_002))
    return data


@pytest.mark.parametrize("seed", range(8))
def test_any_reads_and_seeks(data, direct_reads, seed):
    choose = random.Random(seed)
    with Source.local("f").open() as stream:
        for _ in range(100):
            if choose.random() < 0.2:
                stream.seek(choose.randrange(len(data) + 9))
            at, size = stream.tell(), choose.choice([1, 5000, 70_000, 300_000])
            if choose.random() < 0.5:
                assert stream.read(size) == data[at : at + size]
            else:
                room = bytearray(size)
                assert room[: stream.readinto(room)] == data[at : at + size]
    assert direct_reads
    assert not cold._held


@pytest.mark.parametrize("how", ["open", errno.EINVAL, errno.EIO])
def test_the_plain_way_takes_over_where_direct_reads_fail(data, monkeypatch, how):
    def fail(*_):
        raise OSError(how, "")

    if how == "open":
        monkeypatch.setattr(cold, "open_direct", lambda _: None)
    else:
        monkeypatch.setattr(cold.ColdReader, "_fill", fail)
    with Source.local("f").open() as stream:
        assert stream.read() == data
        assert stream.crc32() == zlib.crc32(data)


@pytest.mark.usefixtures("data")
def test_a_file_that_changes_after_it_was_read_ahead_is_refused():
    with Source.local("f").open() as stream:
        stream.read(200_000)
        os.truncate("f", 900_000)
        with pytest.raises(ChangedError):
            stream.read(100_000)


@pytest.mark.parametrize(("files", "rows"), [(40, 1), (40, 40), (1, 2500)], ids=["small", "bundled", "large"])
def test_cold_and_warm_pickles_give_the_same_store(direct_reads, monkeypatch, files, rows):
    arrays, asked = np.random.default_rng(0).random((files, rows, 1000)), []
    monkeypatch.setattr(bundle, "_ask_for", lambda paths, real=bundle._ask_for: asked.append(real(paths)))
    os.mkdir("in")
    for number, array in enumerate(arrays):
        Path(f"in/{number}.pkl").write_bytes(pickle.dumps(array))
    h5pack.convert("in", "warm.h5")
    assert not direct_reads and not asked
    evict(*Path("in").iterdir())
    h5pack.convert("in", "cold.h5")
    assert asked if rows == 1 else sum(direct_reads) > arrays.nbytes / 4
    np.testing.assert_array_equal(plain.read("cold.h5")["data"], arrays.reshape(-1, 1000))
    found, wanted = (inspect(f"{name}.h5", "/", with_ledger=True).entries for name in ("cold", "warm"))
    assert found == wanted


@pytest.mark.parametrize("damaged", [False, True])
def test_cold_and_warm_parts_merge_alike(monkeypatch, damaged):
    x, read, real = np.random.default_rng(0).random((2500, 1000)), [], Chunks.read_uncached
    monkeypatch.setattr(Chunks, "read_uncached", lambda *args: read.append(len(args[-1])) or real(*args))
    with h5pack.Writer("part.h5", ragged="r") as writer:
        writer.extend({"x": x, "y": x[:, 0], "r": [row[: 1 + n % 999] for n, row in enumerate(x)]})
    h5pack.merge(["part.h5"], "warm.h5")
    assert not read
    if damaged:
        whole = bytearray(Path("part.h5").read_bytes())
        whole[whole.index(x[2000].tobytes())] ^= 1
        Path("part.h5").write_bytes(whole)
    evict("part.h5")
    with pytest.raises(h5pack.StoreError, match="damaged") if damaged else nullcontext():
        h5pack.merge(["part.h5"], "cold.h5")
        assert plain.exact(plain.read("cold.h5")) == plain.exact(plain.read("warm.h5"))
    assert read


def test_lanes_start_calls_in_order_and_no_more_at_once_than_their_width():
    lanes, started, go = disks.Lanes(2), [], threading.Event()
    results = [lanes.submit(lambda n=n: (started.append(n), go.wait(), 1 // n)[2]) for n in range(6)]
    while len(started) < 2:
        time.sleep(0.001)
    assert (sorted(started), lanes._threads) == ([0, 1], 2)
    go.set()
    assert isinstance(results[0].exception(), ZeroDivisionError)
    assert [each.result() for each in results[1:]] == [1, 0, 0, 0, 0]
