"""Streams give the same bytes however a file is packed, and never pass off damage as the end."""

import bz2
import gzip
import io
import lzma
import os
import pickle
import random
import threading
import tracemalloc
import zlib
from dataclasses import replace
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from h5pack.errors import DataError
from h5pack.files.source import ChangedError, Source
from h5pack.ingest.search import find_readable

PACKERS = {
    "plain": bytes,
    "gzip": lambda data: gzip.compress(data, 1),
    "bz2": lambda data: bz2.compress(data, 1),
    "xz": lambda data: lzma.compress(data, preset=0),
    "zstd": lambda data: pa.compress(data, "zstd", asbytes=True),
    "zlib": lambda data: zlib.compress(data, 3),
}
CODECS = [name for name in PACKERS if name != "plain"]
TEXT = b"".join(b"%d,%d\n" % (i, i * i * 7919 % 100003) for i in range(30_000))
PACKED = {name: pack(TEXT) for name, pack in PACKERS.items()}


def saved(data, name="file"):
    Path(name).write_bytes(data)
    os.utime(name, (1e9, 1e9))
    return Source.local(name)


@pytest.mark.parametrize("codec", PACKERS)
def test_content_decides_the_codec(codec):
    source = saved(PACKED[codec], "misnamed.csv.bz2")
    assert source.read_bytes() == PACKED[codec]
    with source.open() as stream:
        assert (stream.compressed, stream.seekable()) == (codec != "plain", codec == "plain")
        assert stream.peek(10) == TEXT[:10]
        assert stream.crc32() == -1 or stream.raw_position == source.size
        assert stream.read() == TEXT
        assert stream.raw_position == source.size
    assert stream.crc32() == zlib.crc32(PACKED[codec])
    with source.open(decompress=False) as stream:
        assert (stream.read(), stream.crc32()) == (PACKED[codec], zlib.crc32(PACKED[codec]))


@pytest.mark.parametrize("codec", PACKERS)
@given(st.lists(st.tuples(st.sampled_from(["read", "readinto", "readline", "peek"]), st.integers(0, 17))))
def test_any_mix_of_reads_matches_a_plain_file(codec, steps):
    plain = io.BytesIO(TEXT)
    with Source("x", len(PACKED[codec]), 0, PACKED[codec]).open() as stream:
        for method, power in steps:
            size = 2**power - 1
            if method == "peek":
                assert stream.peek(size) == TEXT[plain.tell() :][:size]
            elif method == "readinto":
                buffer = bytearray(size)
                assert buffer[: stream.readinto(buffer)] == plain.read(size)
            else:
                assert getattr(stream, method)(size) == getattr(plain, method)(size)
            assert stream.tell() == plain.tell()
            assert stream.prefix_crc32() == zlib.crc32(PACKED[codec][: stream.raw_position])


def test_seeking():
    with saved(TEXT).open() as stream:
        for offset in (5, 200_000, 199_990, 3, len(TEXT) - 2):
            assert stream.seek(offset) == offset
            assert stream.read(9) == TEXT[offset : offset + 9]
        assert stream.seek(-4, io.SEEK_END) == len(TEXT) - 4
        assert stream.read() == TEXT[-4:]
        assert stream.crc32() == stream.prefix_crc32() == -1
        stream.seek(0)
        assert list(stream) == TEXT.splitlines(keepends=True)
        assert stream.crc32() == zlib.crc32(TEXT)
    with saved(PACKED["gzip"]).open() as stream, pytest.raises(io.UnsupportedOperation):
        stream.seek(5)


def test_any_mix_of_seeks_and_reads_matches_a_plain_file():
    rng, plain = random.Random(0), io.BytesIO(TEXT)
    with saved(TEXT).open() as stream:
        for _ in range(5000):
            size, step = rng.randrange(2 ** rng.randrange(18)), rng.randrange(4)
            if step == 0:
                target = max(0, plain.tell() + rng.choice([-4, -1, 1]) * size)
                assert stream.seek(target) == plain.seek(target)
            elif step == 1:
                assert stream.peek(size) == TEXT[plain.tell() :][:size]
            elif step == 2:
                assert stream.read(size) == plain.read(size)
            else:
                buffer = bytearray(size)
                assert buffer[: stream.readinto(buffer)] == plain.read(size)


def test_readinto_fills_an_array():
    values = np.arange(60_000.0).reshape(-1, 3)
    result = np.empty_like(values)
    with saved(gzip.compress(values.tobytes(), 1)).open() as stream:
        assert stream.readinto(result) == values.nbytes
    np.testing.assert_array_equal(result, values)


@pytest.mark.parametrize("codec", CODECS)
def test_every_member_of_joined_files_is_read(codec):
    pack = PACKERS[codec]
    padding = b"" if codec == "zstd" else bytes(200_000)
    with saved(pack(b"first\n") + pack(b"") + PACKED[codec] + pack(b"last\n") + padding).open() as stream:
        assert stream.read() == b"first\n" + TEXT + b"last\n"
        assert stream.crc32() == zlib.crc32(Path("file").read_bytes())


@pytest.mark.parametrize("codec", CODECS)
def test_a_damaged_later_member_is_never_taken_for_the_end(codec):
    first, second = PACKERS[codec](b"first\n"), PACKERS[codec](b"second\n")
    for place in range(3):
        damaged = second[:place] + bytes([second[place] ^ 0x40]) + second[place + 1 :]
        for gap in (b"", bytes(4), bytes(36), bytes(100_000)):
            with pytest.raises(DataError), Source("x", -1, -1, first + gap + damaged + gap).open() as stream:
                stream.read()


@pytest.mark.parametrize("codec", CODECS)
def test_a_cut_anywhere_is_an_error(codec):
    packed = PACKERS[codec](TEXT[:300])
    ends = [packed[:end] for end in range(12, len(packed))]
    for data in [*ends, PACKED[codec][:-1], packed + packed[:1], packed + packed[:20], packed + b"1,2\n" * 9]:
        with pytest.raises(DataError, match=f"^x: the {codec} data is"), Source("x", -1, 0, data).open() as s:
            s.read()


@pytest.mark.parametrize("codec", ["gzip", "bz2", "xz", "zlib"])
def test_a_flipped_bit_never_gives_other_bytes(codec):
    packed, rng = PACKERS[codec](TEXT[:5000]), random.Random(0)
    for _ in range(100):
        data = bytearray(packed)
        data[rng.randrange(600, len(data))] ^= 1 << rng.randrange(8)
        try:
            with Source("x", len(data), 0, bytes(data)).open() as stream:
                assert stream.read() == TEXT[:5000]
        except DataError as error:
            assert error.path == "x"


@pytest.mark.parametrize("text", [b"", b"x", b"x^2,y\n1,2\n", b"x^2\n" + b"4\n" * 500, b"BZh1,b\n1,2\n"])
def test_text_that_starts_like_a_codec_is_text(text):
    with saved(text).open() as stream:
        assert stream.read() == text
        assert stream.crc32() == zlib.crc32(text)


@pytest.mark.parametrize("codec", ["plain", "gzip"])
@pytest.mark.parametrize("change", ["longer", "shorter", "rewritten"])
@pytest.mark.parametrize("read", [lambda stream: stream.read(), lambda s: s.readinto(bytearray(1 << 20))])
def test_a_file_that_changes_while_it_is_read(codec, change, read):
    data = PACKERS[codec](random.Random(0).randbytes(1 << 20))
    source = saved(data)
    with source.open() as stream:
        stream.read(10)
        Path("file").write_bytes({"longer": data * 2, "shorter": data[:999], "rewritten": data}[change])
        with pytest.raises(ChangedError, match=r"^file: the file changed"):
            read(stream)


@pytest.mark.parametrize("data", [b"", b"1,2\n", TEXT], ids=len)
def test_a_file_that_changed_since_it_was_listed(data):
    source = saved(data)
    source.check_unchanged()
    Path("file").write_bytes(data[::-1])
    for read in (source.read_bytes, source.open, source.check_unchanged):
        with pytest.raises(ChangedError, match=r"^file: the file changed"):
            read()


def test_a_time_of_zero_is_checked_like_any_other():
    saved(b"1,2\n")
    os.utime("file", ns=(0, 0))
    source = Source.local("file")
    assert source.read_bytes() == b"1,2\n"
    Path("file").write_bytes(b"3,4\n")
    with pytest.raises(ChangedError):
        source.read_bytes()


def test_a_large_read_after_a_peek_is_not_copied():
    with saved(TEXT * 20).open() as stream:
        stream.peek(4096)
        tracemalloc.start()
        data = stream.read()
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert (data, stream.crc32()) == (TEXT * 20, zlib.crc32(TEXT * 20))
    assert peak < 1.1 * len(data)


def test_a_file_that_vanished_since_it_was_listed():
    source = saved(b"1,2\n")
    os.remove("file")
    for read in (source.read_bytes, source.open):
        with pytest.raises(DataError, match="file: the file has vanished"):
            read()
    assert pickle.loads(pickle.dumps(replace(source, data=b"3\n"))).read_bytes() == b"3\n"


@pytest.mark.parametrize("codec", ["plain", "gzip", "zstd"])
@pytest.mark.posix("it needs a FIFO")
def test_a_pipe_replays_what_was_only_peeked_at(codec):
    os.mkfifo("fifo")
    feeder = threading.Thread(target=Path("fifo").write_bytes, args=[PACKED[codec]], daemon=True)
    feeder.start()
    listing = find_readable(["fifo"])
    assert (listing.has_pipe, listing.all_local, listing[0].is_pipe, listing[0].size) == (
        True,
        False,
        True,
        -1,
    )
    for size in (100, 150_000, 7):
        with listing[0].open(peek_only=True) as stream:
            assert stream.read(size) == TEXT[:size]
    with listing[0].open() as stream:
        assert not stream.seekable()
        assert stream.read() == TEXT
        assert stream.crc32() == zlib.crc32(PACKED[codec])
    for source in (listing[0], pickle.loads(pickle.dumps(listing))[0]):
        with pytest.raises(DataError, match="only once"):
            source.open()
