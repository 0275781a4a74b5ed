"""The kernels for many files, against their plain twins and the standard library."""

import os
import random
import stat
import zlib
from pathlib import Path

import numpy as np
import pytest

from h5pack.native import BUILT
from h5pack.native.files import CHANGED, UNREADABLE, read_files, stat_files

needs_extension = pytest.mark.skipif(not hasattr(BUILT, "read_files"), reason="these kernels are not built")


@pytest.fixture(autouse=True, params=[pytest.param("native", marks=needs_extension), "python"])
def _both_twins(request, monkeypatch):
    monkeypatch.setenv("H5PACK_PARSER", request.param)


def listed(paths):
    statuses = stat_files("", paths)
    return paths, np.cumsum([0, *statuses["size"]]), statuses["mtime_ns"]


def test_bytes_and_checksums_at_every_length_and_alignment():
    rng = random.Random(0)
    files = {f"{size}é": rng.randbytes(size) for size in [*range(400), 4096, 70_001]}
    for name, data in files.items():
        Path(name).write_bytes(data)
    data, crc32s = read_files(*listed(list(files)))
    assert data.tobytes() == b"".join(files.values())
    assert crc32s.tolist() == list(map(zlib.crc32, files.values()))
    assert [len(each) for each in read_files(*listed([]))] == [0, 0]


def test_each_fault_is_told_apart():
    names = ["good", "gone", "folder", "longer", "shorter", "touched"]
    for name in names:
        Path(name).write_bytes(b"12345")
        os.utime(name, (1e9, 1e9))
    arguments = listed(names)
    os.remove("gone")
    os.remove("folder")
    os.mkdir("folder")
    for name, size in (("longer", 6), ("shorter", 4)):
        os.truncate(name, size)
        os.utime(name, (1e9, 1e9))
    os.utime("touched")
    assert read_files(*arguments)[1].tolist() == [zlib.crc32(b"12345"), *[UNREADABLE] * 2, *[CHANGED] * 3]


def test_a_file_that_replaces_one_of_the_same_size_and_time_has_another_stamp():
    for name in "a", "b":
        Path(name).write_text(name)
        os.utime(name, (1e9, 1e9))
    (old,) = stat_files("", ["a"]).tolist()
    os.replace("b", "a")
    new, gone = stat_files("", ["a", "b"]).tolist()
    assert old[:3] == new[:3] == (stat.S_IFREG, 1, 10**18)
    assert old[3] != new[3] and not any(gone)


@pytest.mark.posix("it makes a named pipe and links")
@pytest.mark.parametrize("folder", ["", "d/"])
def test_statuses_match_stat(folder):
    os.makedirs(folder + "folder")
    Path(folder + "file").write_bytes(b"123")
    os.utime(folder + "file", ns=(0, -1_500_000_001))
    os.mkfifo(folder + "fifo")
    os.symlink("file", folder + "link")
    os.symlink("nothing", folder + "broken")
    names = ["file", "folder", "fifo", "link"]
    found = map(os.stat, (folder + name for name in names))
    expected = [
        (
            stat.S_IFMT(s.st_mode),
            s.st_size,
            s.st_mtime_ns,
            (s.st_ctime_ns ^ s.st_ino << 24) % 2**63,
            s.st_dev,
            s.st_ino,
        )
        for s in found
    ]
    assert stat_files(folder, [*names, "broken", "x" * 5000]).tolist() == [*expected, (0,) * 6, (0,) * 6]
    assert stat_files(folder, [*names, "broken"] * 400).tolist() == [*expected, (0,) * 6] * 400  # by threads
    with pytest.raises(ValueError, match=r"NUL|null"):
        stat_files(folder, ["a\0b"])


@needs_extension
@pytest.mark.parametrize("offsets", [[0, 5], [-1, 2], [3, 2], [0]])
def test_offsets_outside_the_data_are_refused(offsets):
    with pytest.raises(ValueError, match="offset"):
        BUILT.read_files(b"a\0", np.array(offsets), np.zeros(1, int), bytearray(4), np.zeros(1, int), 1)
