"""Appends, merges and verification know their sources, however they are reached."""

import os
import pickle
import time
import zlib
from pathlib import Path

import numpy as np
import pytest
from shell import make_store, values, write

import h5pack


def rows(path, field="data", **options):
    with h5pack.open(path, **options) as store:
        return store[field][:].tolist()


@pytest.mark.parametrize("layout", [[], ["--ragged"]], ids=["stacked", "ragged"])
def test_append_adds_the_whole_of_a_mended_sample(cli, layout):
    for name, text in {"a_1": "1,2", "a_2": "3,4", "b_1": "5,6", "b_2": "7,8\n9,10,11"}.items():
        write(f"shards/{name}.csv", f"x,y\n{text}\n")
    flags = ["--sample-key", r"(\w)_\d", "--on-error", "skip-file", *layout]
    cli("convert", "shards", "-o", "out.h5", *flags)
    assert rows("out.h5", "key") == ["a"]

    write("shards/b_2.csv", "x,y\n7,8\n")
    cli("convert", "shards", "-o", "out.h5", "--append", *flags)
    with h5pack.open("out.h5") as store:
        assert [np.ravel(row["data"]).tolist() for row in store] == [[1, 2, 3, 4], [5, 6, 7, 8]]


@pytest.mark.parametrize("first, second", [("shards", "link"), ("link", "shards")])
def test_append_knows_a_file_that_is_reached_through_a_link(cli, first, second):
    write("shards/a.csv", "x,y\n1,2\n")
    os.symlink("shards", "link")
    cli("convert", first, "-o", "out.h5")
    cli("convert", second, "-o", "out.h5", "--append")
    assert rows("out.h5") == [[1, 2]]


def test_append_knows_a_file_by_its_absolute_path_under_a_linked_working_folder(cli, tmp_path):
    write("real/shards/a.csv", "x,y\n1,2\n")
    os.symlink("real", "home")
    cli("convert", "shards", "-o", "out.h5", cwd="home")
    cli("convert", tmp_path / "home/shards", "-o", "out.h5", "--append", cwd="home")
    assert rows("home/out.h5") == [[1, 2]]


@pytest.mark.parametrize("same_time", [False, True], ids=["other time", "same size and time"])
def test_append_takes_another_file_with_the_same_relative_name(cli, same_time):
    write("monday/log.csv", "x,y\n1,2\n")
    write("tuesday/log.csv", "x,y\n3,4\n")
    os.utime("monday/log.csv", (1e9, 1e9))
    if same_time:
        os.utime("tuesday/log.csv", (1e9, 1e9))
    for folder in ("monday", "tuesday"):
        cli("convert", "log.csv", "-o", "../out.h5", "--append", cwd=folder)
    assert rows("out.h5") == [[1, 2], [3, 4]]


def test_merge_refuses_a_part_made_before_a_source_changed(cli):
    for name in "ab":
        write(f"shards/{name}.csv", "x,y\n1,1\n")
        os.utime(f"shards/{name}.csv", (1e9, 1e9))
    cli("convert", "shards", "-o", "0.h5", "--part", "0/2")
    for name in "ab":
        write(f"shards/{name}.csv", "x,y\n2,2\n")
    cli("convert", "shards", "-o", "1.h5", "--part", "1/2")

    done = cli("merge", "0.h5", "1.h5", "-o", "out.h5", code=None)
    assert done.returncode == 1, f"merged into {rows('out.h5')}"
    assert not os.path.exists("out.h5")


def test_append_refuses_to_attach_a_new_field_to_old_rows(cli):
    np.save("x.npy", np.ones((3, 2)))
    np.save("y.npy", np.arange(3))
    cli("convert", "x.npy", "-o", "out.h5")
    done = cli("convert", "x.npy", "-o", "out.h5", "--append", "--attach", "y=y.npy", code=None)
    assert done.returncode in (1, 2)
    assert "attach" in done.stderr


def test_append_that_finds_nothing_new_touches_the_store(cli):
    write("shards/a.csv", "x,y\n1,2\n")
    cli("convert", "shards", "-o", "out.h5", "--append")
    now = time.time()
    os.utime("out.h5", (now - 100, now - 100))
    os.utime("shards/a.csv", (now - 50, now - 50))

    cli("convert", "shards", "-o", "out.h5", "--append")
    assert rows("out.h5") == [[1, 2]]
    assert os.path.getmtime("out.h5") >= os.path.getmtime("shards/a.csv")


def test_verify_sources_accepts_a_store_made_with_include(cli):
    write("data/train/a.csv", "x,y\n1,2\n")
    write("data/test/a.csv", "x,y\n3,4\n")
    cli("convert", "data", "-o", "out.h5", "--include", "train")
    assert values("out.h5").tolist() == [[1, 2]]
    cli("verify", "out.h5", "--sources")


def test_labels_match_the_stem_of_a_zlib_file(cli):
    os.mkdir("shards")
    for name in "ab":
        Path(f"shards/{name}.pkl.z").write_bytes(zlib.compress(pickle.dumps(np.ones(4))))
    write("labels.csv", "name,label\na,7\nb,8\n")
    cli("convert", "shards", "-o", "out.h5", "--labels", "labels.csv")
    assert values("out.h5", "label").tolist() == [7, 8]


def test_open_and_merge_put_the_same_glob_in_the_same_order():
    os.mkdir("parts")
    make_store("parts/a.h5", 1.0, rows=1)
    make_store("parts/B.h5", 2.0, rows=1)
    h5pack.merge("parts/*.h5", "out.h5")
    assert values("parts/*.h5").tolist() == values("out.h5").tolist()
