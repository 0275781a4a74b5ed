"""Windows cannot replace a file that is open. The writer is then refused, and nothing is lost."""

import os
from pathlib import Path

import h5py
import numpy as np
import plain
import pytest

import h5pack
from h5pack import StoreError
from h5pack.ingest import commit

pytestmark = pytest.mark.windows("other systems replace a file under its readers")

IN_USE = "open in another program or in this one, and Windows cannot replace an open file"
READERS = {"h5pack": h5pack.open, "h5py": h5py.File, "other": lambda path: open(path, "rb")}  # noqa: SIM115


@pytest.fixture(autouse=True)
def _store():
    os.mkdir("in")
    for number in range(3):
        np.save(f"in/{number}.npy", np.full((1, 2), number))
    h5pack.convert("in", "s.h5")
    os.unlink("in/1.npy")


def numbers():
    return plain.read("s.h5")["data"][:, 0].tolist()


@pytest.mark.parametrize("reader", READERS)
@pytest.mark.parametrize("flags", [{"overwrite": True}, {"overwrite": True, "shuffle": True}, {"sync": True}])
def test_a_run_is_refused_before_it_reads_rows(monkeypatch, reader, flags):
    with READERS[reader]("s.h5"), monkeypatch.context() as patch, pytest.raises(StoreError, match=IN_USE):
        patch.delattr(commit.Commit, "take")
        h5pack.convert("in", "s.h5", **flags)
    assert (numbers(), sorted(os.listdir())) == ([0, 1, 2], ["in", "s.h5"])
    h5pack.convert("in", "s.h5", **flags)
    assert sorted(numbers()) == [0, 2]


def test_work_is_kept_if_a_reader_comes_during_the_run(monkeypatch):
    monkeypatch.setattr(commit, "CHECKPOINT_SECONDS", 0)
    finish, readers = commit.Commit.finish, []

    def finish_late(self, **options):
        readers.append(h5pack.open("s.h5"))
        return finish(self, **options)

    with monkeypatch.context() as patch, pytest.raises(StoreError, match=IN_USE) as refusal:
        patch.setattr(commit.Commit, "finish", finish_late)
        h5pack.convert("in", "s.h5", overwrite=True)
    assert "--resume" in refusal.value.__notes__[0]
    assert readers[0]["data"][:, 0].tolist() == [0, 1, 2]
    readers[0].close()
    monkeypatch.delattr(commit.Commit, "take")
    h5pack.convert("in", "s.h5", overwrite=True, resume=True)
    assert (numbers(), sorted(os.listdir())) == ([0, 2], ["in", "s.h5"])


@pytest.mark.parametrize("reader", ["h5pack", "h5py"])
def test_a_reader_stops_an_append(reader):
    with READERS[reader]("s.h5"), pytest.raises(StoreError, match="open in another program"):
        h5pack.Writer("s.h5", append=True)


def test_an_export_that_a_spreadsheet_has_open_stays():
    Path("s.parquet").write_text("theirs")
    with open("s.parquet"), pytest.raises(StoreError, match=IN_USE):
        h5pack.export(h5pack.open("s.h5"), "s.parquet", overwrite=True)
    assert Path("s.parquet").read_text() == "theirs"
