"""Commits that were stopped: what plain readers see, and how h5pack completes them."""

import os
import shutil
import subprocess
import tarfile
from pathlib import Path

import h5py
import numpy as np
import plain
import pytest

import h5pack
from h5pack import system
from h5pack.storage.journal import Journal, read_superblock

DATA = Path(__file__).parent.parent / "data"


@pytest.fixture(params=["store", "earliest", "latest"])
def stopped(request, monkeypatch):
    """A commit that has written all its pages, in a store or in another program's file with a user block."""
    if request.param != "store":
        h5py.File("s.h5", "w", libver=request.param, userblock_size=512).close()
    with h5pack.Writer("s.h5", group="g") as writer:
        writer.extend(np.arange(3))
    real = system.resize

    def copy_and_truncate(descriptor, size):
        if os.path.exists("s.h5.journal"):
            shutil.copy("s.h5", "stopped.h5")
            shutil.copy("s.h5.journal", "stopped.h5.journal")
        real(descriptor, size)

    with monkeypatch.context() as patch, h5pack.Writer("s.h5", group="g", append=True) as writer:
        patch.setattr(system, "resize", copy_and_truncate)
        writer.extend(np.arange(3, 9))
    return "stopped.h5"


@pytest.mark.parametrize("mode", ["r", "r+", "a"])
def test_h5py_refuses_the_file_until_h5pack_has_opened_it(stopped, mode):
    with pytest.raises(OSError, match="superblock version"):
        h5py.File(stopped, mode)
    h5pack.open(stopped, group="g").close()
    assert Path(stopped).read_bytes() == Path("s.h5").read_bytes()
    assert not os.path.exists(f"{stopped}.journal")


@pytest.mark.skipif(not shutil.which("h5dump"), reason="needs h5dump")
def test_h5dump_refuses_the_file(stopped):
    done = subprocess.run(["h5dump", stopped], capture_output=True, text=True)
    assert done.returncode and "unable to open" in done.stderr


def test_a_file_without_its_journal_is_refused_and_left_alone(stopped):
    os.rename(f"{stopped}.journal", "elsewhere")
    before = Path(stopped).read_bytes()
    for action in (h5pack.open, lambda *args, **options: h5pack.Writer(*args, **options, append=True)):
        with pytest.raises(h5pack.StoreError, match=r"put that beside it as stopped\.h5\.journal"):
            action(stopped, group="g")
    assert Path(stopped).read_bytes() == before


def test_a_superblock_that_was_written_in_part_is_completed(stopped):
    old = Journal.from_bytes(Path(f"{stopped}.journal").read_bytes()).superblock
    with open(stopped, "r+b") as file:
        start, new = read_superblock(file.fileno())
        last_change = max(n for n in range(9, len(old)) if old[n] != new[n])
        system.write_at(file.fileno(), old[last_change:], start + last_change)
    h5pack.open(stopped, group="g").close()
    assert Path(stopped).read_bytes() == Path("s.h5").read_bytes()


def test_a_commit_of_release_1_1_is_completed():
    """Its `Writer` had rows 0 to 2, and was killed after the first page of the commit of rows 3 to 8."""
    with tarfile.open(DATA / "stopped-commit-1.1.tar.gz") as archive:
        for name in ("s.h5", "s.h5.journal"):
            Path(name).write_bytes(archive.extractfile(name).read())
    h5pack.open("s.h5").close()
    assert plain.read("s.h5")["data"].tolist() == list(range(9))
    assert os.listdir() == ["s.h5"]
