"""The file object under HDF5, which gathers and holds back writes, against a plain bytearray."""

import os
import random
from pathlib import Path

import pytest

from h5pack.storage.journal import Journal
from h5pack.storage.write import safefile


@pytest.mark.parametrize("seed", range(20))
def test_reads_see_every_earlier_write_and_old_bytes_stay_on_disk(seed):
    choose = random.Random(seed)
    old = choose.randbytes(choose.choice([0, 4096, 10_001]))
    Path("file").write_bytes(old)
    expected, end = bytearray(old), len(old)
    with open("file", "r+b") as disk:
        file = safefile.SafeFile("file", disk.fileno(), Journal(end, end, b"", {}))
        for _ in range(300):
            start = choose.choice([end, end, end, choose.randrange(len(expected) + 100)])
            size = choose.choice([1, 700, 1999, 5000])
            file.seek(start)
            if choose.random() < 0.1:
                assert file.read(size) == expected[start : start + size].ljust(size, b"\0")
                continue
            end, data = start + size, choose.randbytes(size)
            assert file.write(data) == size
            expected = expected.ljust(end, b"\0")
            expected[start:end] = data
        assert file.seek(0, os.SEEK_END) == len(expected)
        file.seek(0)
        assert file.read(len(expected)) == expected
    assert Path("file").read_bytes() == old + expected[len(old) :]
