"""Checkpoints, rewinds and locks, below `convert`."""

import errno
import os
import random
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import h5py
import numpy as np
import plain
import pytest
from plain import CODECS, exact

from h5pack import DataError, StoreError, Writer, attach, system
from h5pack.files import disks
from h5pack.ingest.destination import Destination
from h5pack.scheduler import Scheduler
from h5pack.schema import Coded, Field, Ragged, Text
from h5pack.storage import format as layout
from h5pack.storage.chunking import Tuning
from h5pack.storage.existing import inspect
from h5pack.storage.history import Addition
from h5pack.storage.ledger import Entry, Segments
from h5pack.storage.write import safefile, store_writer, tail
from h5pack.storage.write.store_writer import StoreWriter


def block_of(numbers):
    """Rows that follow from their numbers. Those below 0 are zeros, which have a record of their own."""
    numbers = np.array(numbers, np.int64)
    return {
        "x": np.repeat(numbers.clip(0)[:, None], 500, axis=1),
        "t": Text.of(str(n) * 30 for n in numbers),
        "c": Coded.of(f"c{n // 7}" for n in numbers),
        "r": Ragged.from_lengths(np.repeat(numbers, numbers % 5), numbers % 5),
    }


def expected(numbers):
    return exact({name: v if name == "x" else v.tolist() for name, v in block_of(numbers).items()})


SCHEMA = tuple(Field.of(name, values) for name, values in block_of([1]).items())


@contextmanager
def transaction(group=None, *, codec="none", append=False, overwrite=False, resume=False):
    """A writer that is dropped at the end, as by a crash, unless it has committed."""
    with (
        Destination("s.h5", group, overwrite=overwrite, append=append) as place,
        Scheduler(2, "1M") as workers,
    ):
        output = place.open(in_place=place.appended is not None)
        try:
            if resume and output.resume():
                manifest = layout.read_manifest(output.group, "s.h5")
            else:
                output.start()
                manifest = (
                    place.appended.manifest if place.appended else layout.Manifest(tuning=Tuning(codec))
                )
            writer = StoreWriter(output, manifest, workers)
            if not manifest.schema:
                writer.define(SCHEMA)
            yield writer
        finally:
            workers.drop_chores()
            output.close()


def add(writer, numbers):
    writer.add_sources([Entry(f"{numbers[0]}.csv")])
    writer.write(block_of(numbers), Segments.single(writer.sources - 1))


def make(group=None, **options):
    with transaction(group, **options) as writer:
        add(writer, [1, 2, 3])
        writer.commit()


@pytest.mark.parametrize("codec", CODECS)
@pytest.mark.parametrize("mode", ["new", "append", "replace"])
@pytest.mark.parametrize("direct", [False, True])
def test_any_order_of_writes_checkpoints_rewinds_and_crashes(monkeypatch, mode, codec, direct):
    if direct:
        monkeypatch.setattr(safefile, "CACHED_BYTES", 0)
        monkeypatch.setattr(tail, "WINDOW_BYTES", 16384)
    choose = random.Random(f"{mode}{codec}")
    group = "g" if mode == "replace" else "/"
    if mode != "new":
        make(group, codec=codec)
    saved = [[1, 2, 3]] if mode == "append" else []
    for last in [False] * 5 + [True]:
        options = {"append": mode == "append", "overwrite": mode == "replace"}
        with transaction(group, codec=codec, resume=True, **options) as writer:
            runs = list(saved)
            assert writer.manifest.rows == sum(map(len, runs))
            marks = [(writer.mark(), len(runs))]
            for action in choose.choices(["write", "checkpoint", "rewind"], [3, 1, 1], k=10):
                if action == "write":
                    start = choose.randrange(-300, 1000)
                    runs.append(list(range(start, start + choose.choice([1, 16, 150]))))
                    add(writer, runs[-1])
                    marks.append((writer.mark(), len(runs)))
                elif action == "checkpoint":
                    writer.checkpoint()
                    saved = list(runs)
                else:
                    del marks[choose.randrange(len(marks)) + 1 :]
                    writer.rewind(marks[-1][0])
                    del runs[marks[-1][1] :]
            if last:
                add(writer, [5])
                runs.append([5])
                writer.commit()
        if not last and mode != "new":
            assert exact(plain.read("s.h5", group)) == expected([1, 2, 3])
    assert exact(plain.read("s.h5", group)) == expected([n for run in runs for n in run])
    starts = np.cumsum([0, *map(len, runs)]).tolist()
    segments = [[starts[n], n, 0] for n in range(len(runs))]
    assert plain.provenance("s.h5", group) == ([f"{run[0]}.csv" for run in runs], segments)
    assert os.listdir() == ["s.h5"]


def test_the_checkpoint_of_a_group_is_dropped_if_the_rest_of_the_file_has_changed():
    make("g")
    with transaction("g", overwrite=True) as writer:
        add(writer, [7])
        writer.checkpoint()
    os.utime("s.h5.partial", (0, 0))
    with h5py.File("s.h5", "r+") as file:
        file["later"] = [1]
    with transaction("g", overwrite=True, resume=True) as writer:
        assert writer.manifest.rows == 0
        writer.commit()
    with h5py.File("s.h5") as file:
        assert "later" in file


def test_the_checkpoint_of_an_append_is_dropped_if_the_store_was_edited():
    make()
    with transaction(append=True) as writer:
        add(writer, [7])
        writer.checkpoint()
    with h5py.File("s.h5", "r+") as file:
        file["later"] = [1]
    with transaction(append=True, resume=True) as writer:
        add(writer, [4])
        writer.commit()
    assert exact(plain.read("s.h5")) == expected([1, 2, 3, 4])


@pytest.mark.parametrize("checkpoints", [False, True])
def test_fields_are_added_and_replaced_without_reopening_the_others(monkeypatch, checkpoints):
    make()
    opened, real = [], store_writer.FieldWriter
    monkeypatch.setattr(store_writer, "FieldWriter", lambda *args: opened.append(args[1].name) or real(*args))
    new = dict(zip(["c", "new", "t", "x"], block_of([-4, 50, 6]).values(), strict=True))
    with transaction(append=True) as writer:
        for name, values in new.items():
            writer.add_field(Field.of(name, Coded.of(["a false start"])), Addition())
            writer.write_field(name, Coded.of(["a false start"]))
            opened.clear()
            writer.add_field(Field.of(name, values), Addition())
            assert opened == [name]
            for part in (values[:1], values[1:]):
                writer.write_field(name, part)
                if checkpoints:
                    writer.checkpoint()
        writer.commit()
    fields = block_of([1, 2, 3]) | new
    assert exact(plain.read("s.h5")) == exact({k: v if k == "c" else v.tolist() for k, v in fields.items()})
    manifest = inspect("s.h5", "/").manifest
    assert manifest == manifest.with_schema(manifest.schema)


def test_a_full_store_takes_a_replacement_but_no_further_field(monkeypatch):
    make()
    monkeypatch.setattr(store_writer, "MAX_FIELDS", len(SCHEMA))
    attach("s.h5", {"x": [7, 8, 9]}, overwrite=True)
    with pytest.raises(DataError, match="at most 4 fields"):
        attach("s.h5", {"y": [7, 8, 9]})


def test_column_names_of_any_number_and_spelling():
    columns = ("a\0b", "\udc80", *map(str, range(20_000)))
    with (
        Destination(
            "s.h5",
            None,
        ) as place,
        Scheduler(1) as workers,
    ):
        output = place.open(in_place=place.appended is not None)
        output.start()
        writer = StoreWriter(output, layout.Manifest(), workers)
        writer.define((Field("data", "array", np.dtype("u1"), (len(columns),), columns),))
        writer.commit()
    assert inspect("s.h5", "/").manifest.schema[0].columns == columns
    with h5py.File("s.h5") as file:
        assert tuple(file["data"].attrs["columns"][2:]) == columns[2:]


@pytest.fixture(params=[None, errno.ENOLCK, errno.ENOSYS, 524], ids=["flock", "nfs", "none", "cray"])
def any_file_system(request, monkeypatch):
    def refuse(*_, **__):
        raise OSError(request.param, "no locks here")

    if request.param:
        monkeypatch.setattr(system, "lock", refuse)
    return request.param


@pytest.mark.usefixtures("any_file_system")
@pytest.mark.parametrize("options", [{}, {"append": True}, {"overwrite": True}, {"group": "g"}])
def test_a_second_writer_is_refused_and_disturbs_nothing(options):
    for count in (1, 2):
        with Writer("s.h5", append=True) as writer:
            writer.append(7)
            with pytest.raises(StoreError, match="being written by another process"):
                Writer("s.h5", **options)
        assert plain.read("s.h5")["data"].tolist() == [7] * count
    assert os.listdir() == ["s.h5"]


@pytest.mark.usefixtures("any_file_system")
def test_the_lock_of_a_dead_writer_is_taken_over():
    script = """
import os, h5pack.system
def refuse(*_, **__): raise OSError(37, "")
h5pack.system.lock = refuse
writer = h5pack.Writer("s.h5")
os._exit(0)"""
    subprocess.run([sys.executable, "-c", script], check=True)
    assert "s.h5.lock" in os.listdir()
    make()
    assert os.listdir() == ["s.h5"]


@pytest.mark.posix("the options of a mount")
@pytest.mark.parametrize("holder", ["node7 1", ""], ids=["another machine", "just created"])
@pytest.mark.parametrize("mount", ["rw,local_lock=none", "rw,nolock,vers=3", "rw,localflock"])
def test_a_lock_file_counts_where_locks_do_not_reach(any_file_system, monkeypatch, mount, holder):
    device = os.stat(".").st_dev
    Path("mounts").write_text(f"36 35 {os.major(device)}:{os.minor(device)} / /mnt rw - nfs a:/b {mount}\n")
    monkeypatch.setattr(disks, "_MOUNTS", os.path.abspath("mounts"))
    Path("s.h5.lock").write_text(holder)
    if any_file_system or "none" not in mount:
        with pytest.raises(StoreError, match=f"on {holder[:5]}.*delete .*s.h5.lock"):
            make()
        os.unlink("s.h5.lock")
    make()
    assert sorted(os.listdir()) == ["mounts", "s.h5"]


@pytest.mark.posix("Windows cannot replace an open file")
def test_an_open_reader_stops_an_append_and_outlives_an_overwrite():
    make()
    with h5py.File("s.h5") as file:
        with pytest.raises(StoreError, match="open in another program"):
            Writer("s.h5", append=True)
        with Writer("s.h5", overwrite=True) as writer:
            writer.append(9)
        assert file["x"][:, 0].tolist() == [1, 2, 3]
    assert plain.read("s.h5")["data"].tolist() == [9]


def test_a_reader_is_told_of_an_append_under_way():
    make()
    with Writer("s.h5", append=True), pytest.raises(StoreError, match="being written"):
        inspect("s.h5", "/")


def test_a_read_only_store_is_read_and_not_written(monkeypatch):
    make()
    real_open = system.open_descriptor

    def read_only(path, flags=0, *rest):  # permissions do not bind root
        if flags & (os.O_RDWR | os.O_WRONLY) and str(path).endswith(".h5"):
            raise OSError(errno.EACCES, os.strerror(errno.EACCES))
        return real_open(path, flags, *rest)

    monkeypatch.setattr(system, "open_descriptor", read_only)
    assert inspect("s.h5", "/").manifest.rows == 3
    with pytest.raises(StoreError, match="cannot be written: Permission denied"):
        Writer("s.h5", append=True)
    assert os.listdir() == ["s.h5"]
