"""Appends, merges and verification know their sources, however they are reached."""

import os
import pickle
import shutil
import time
import zlib
from contextlib import nullcontext
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from shell import make_store, values, write

import h5pack
from h5pack.ingest.compare import compare_sources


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


@pytest.mark.parametrize("suffix", ["csv", "parquet"])
@pytest.mark.parametrize("how", ["in place", "another folder in its place"])
def test_sync_sees_an_edit_that_keeps_size_and_time(suffix, how):
    def save(folder, value):
        os.makedirs(folder, exist_ok=True)
        getattr(pd.DataFrame({"a": [value], "b": [2]}), f"to_{suffix}")(f"{folder}/a.{suffix}", index=False)
        os.utime(f"{folder}/a.{suffix}", (1e9, 1e9))

    save("in", 1)
    save("other", 7)
    h5pack.convert("in", "out.h5", sync=True)
    if how == "in place":
        save("in", 7)
    else:
        shutil.rmtree("in")
        os.rename("other", "in")
    h5pack.convert("in", "out.h5", sync=True)
    assert rows("out.h5") == [[7, 2]]


def test_append_refuses_an_edit_that_keeps_size_and_time():
    for value in (1, 7):
        write("a.csv", f"a,b\n{value},2\n")
        os.utime("a.csv", (1e9, 1e9))
        with pytest.raises(h5pack.DataError, match="has changed") if value == 7 else nullcontext():
            h5pack.convert("a.csv", "out.h5", append=True)


@pytest.mark.parametrize("adds", [False, True])
def test_sync_records_that_a_folder_has_moved(adds):
    write("old/a.csv", "a,b\n1,2\n")
    h5pack.convert("old", "out.h5", sync=True)
    os.rename("old", "new")
    if adds:
        write("new/b.csv", "a,b\n3,4\n")
    inode = os.stat("out.h5").st_ino
    assert h5pack.convert("new", "out.h5", sync=True)["rows_added"] == adds
    assert os.stat("out.h5").st_ino == inode
    assert compare_sources("out.h5", None) == []
    os.utime("new/a.csv", (1e9, 1e9))
    assert h5pack.convert("new", "out.h5", append=True)["rows_added"] == 0


@pytest.mark.parametrize("suffix", ["csv", "parquet"])
@pytest.mark.parametrize("copy", [shutil.copytree, os.rename])
def test_append_knows_a_folder_that_was_copied_or_moved(suffix, copy):
    os.mkdir("old")
    getattr(pd.DataFrame({"a": [1], "b": [2]}), f"to_{suffix}")(f"old/a.{suffix}", index=False)
    h5pack.convert("old", "out.h5")
    copy("old", "new")
    assert h5pack.convert("new", "out.h5", append=True)["rows_added"] == 0


def test_append_knows_a_copy_of_several_files_that_has_new_times():
    for number in range(2):
        write(f"old/{number}.csv", f"a,b\n{number},2\n")
        os.utime(f"old/{number}.csv", (1e9, 1e9))
    h5pack.convert("old", "out.h5")
    shutil.copytree("old", "new", copy_function=shutil.copy)
    assert h5pack.convert("new", "out.h5", append=True)["rows_added"] == 0


@pytest.mark.parametrize("keep", [True, False])
def test_append_knows_a_growing_folder_that_is_copied_again_and_again(keep):
    write("0/0.csv", "a\n0\n")
    for number in range(1, 5):
        shutil.copytree(str(number - 1), str(number), copy_function=shutil.copy)
        if not keep:
            shutil.rmtree(str(number - 1))
        write(f"{number}/{number}.csv", f"a\n{number}\n")
        os.utime(f"{number}/{number}.csv", (1e9, 1e9))
        h5pack.convert(str(number), "out.h5", append=True)
    assert rows("out.h5") == [[0], [1], [2], [3], [4]]


def test_append_takes_a_day_whose_files_equal_those_of_different_days():
    for day, counts in enumerate([(1, 2), (3, 4), (1, 4)]):
        for name, count in zip("ab", counts, strict=True):
            write(f"{day}/{name}.csv", f"a\n{count}\n")
            os.utime(f"{day}/{name}.csv", (day, day))
        h5pack.convert(str(day), "out.h5", append=True)
    assert rows("out.h5") == [[1], [2], [3], [4], [1], [4]]


@pytest.mark.filterwarnings("ignore:field 'y' has new categories")
def test_append_takes_an_equal_file_whose_path_gives_another_value():
    for kind in ("cat", "owl"):
        write(f"{kind}/a.csv", "a,b\n1,2\n")
        os.utime(f"{kind}/a.csv", (1e9, 1e9))
        h5pack.convert(kind, "out.h5", append=True, path_field=r"y=(\w+)/")
    assert rows("out.h5", "y") == [0, 1]


@pytest.mark.parametrize(
    "how", ["named twice", pytest.param("two links", marks=pytest.mark.posix("it needs links"))]
)
@pytest.mark.filterwarnings("ignore:a.csv is named 2 times")
def test_sync_keeps_the_attached_values_of_a_repeated_source(how):
    write("a.csv", "a,b\n1,2\n3,4\n")
    first = again = ["a.csv", "a.csv"]
    if how == "two links":
        os.mkdir("in")
        os.symlink("../a.csv", "in/1.csv")
        os.symlink("../a.csv", "in/2.csv")
        first, again = "in", os.path.abspath("in")
    h5pack.convert(first, "out.h5", sync=True)
    h5pack.attach("out.h5", {"fold": np.arange(4)})
    for compression in ("none", "gzip"):
        h5pack.convert(again, "out.h5", sync=True, compression=compression)
        assert rows("out.h5", "fold") == [0, 1, 2, 3]


def test_a_file_that_two_arguments_give_is_refused():
    write("in/a.csv", "a,b\n1,2\n")
    with pytest.raises(h5pack.UsageError, match=r"give in/a\.csv 2 times"):
        h5pack.convert(["in", "in/a.csv"], "out.h5")


def test_an_attached_file_is_new_as_a_source():
    for day in (1, 2, 3):
        write(f"day{day}.csv", f"v\n{day}\n")
    for day in (1, 2):
        h5pack.convert(f"day{day}.csv", "out.h5", attach={"next": f"day{day + 1}.csv"}, append=True)
    assert (rows("out.h5"), rows("out.h5", "next")) == ([[1], [2]], [2, 3])


def test_sync_after_attaching_a_field_from_the_sources():
    os.mkdir("in")
    np.savez("in/a.npz", x=np.ones((2, 2)), y=[1, 2])
    h5pack.convert("in", "out.h5", sync=True, drop="y")
    h5pack.attach("out.h5", {"y": "in"})
    assert h5pack.convert("in", "out.h5", sync=True, drop="y")["rows_added"] == 0
    assert rows("out.h5", "y") == [1, 2]
