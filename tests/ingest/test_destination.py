"""A conversion never harms the user's other files and datasets."""

import os
from pathlib import Path

import h5py
import numpy as np
import pytest
from shell import make_store, write

import h5pack


@pytest.mark.parametrize(
    "victim, arguments",
    [
        ("shards/b.csv", ["shards"]),
        ("labels.csv", ["shards", "--labels", "labels.csv"]),
        ("y.csv", ["shards", "--attach", "y=y.csv"]),
    ],
    ids=["source in a folder", "labels", "attached"],
)
def test_overwrite_refuses_to_replace_an_input(cli, victim, arguments):
    write("shards/a.csv", "p,q\n1,2\n")
    write("shards/b.csv", "p,q\n3,4\n")
    write("labels.csv", "name,label\na,0\nb,1\n")
    write("y.csv", "y\n0\n1\n")
    before = Path(victim).read_bytes()
    done = cli("convert", *arguments, "-o", victim, "--overwrite", code=None)
    assert Path(victim).read_bytes()[:100] == before
    assert done.returncode in (1, 2)


def test_overwrite_refuses_to_replace_a_csv_file(cli):
    write("a.csv", "x,y\n1,2\n")
    write("b.csv", "x,y\n3,4\n")
    done = cli("convert", "--overwrite", "-o", "a.csv", "b.csv", code=None)
    assert Path("a.csv").read_bytes()[:100] == b"x,y\n1,2\n"
    assert done.returncode in (1, 2)


def test_a_link_named_like_a_side_file_is_not_written_through(cli):
    write("a.csv", "x,y\n1,2\n")
    write("notes.txt", "my own notes\n")
    os.symlink("notes.txt", "out.h5.partial")
    cli("convert", "a.csv", "-o", "out.h5", code=None)
    assert Path("notes.txt").read_bytes()[:100] == b"my own notes\n"


@pytest.mark.parametrize("output", ["missing/out.h5", "folder"])
def test_dry_run_refuses_an_output_that_the_real_run_refuses(cli, output):
    write("a.csv", "x,y\n1,2\n")
    os.mkdir("folder")
    dry = cli("convert", "a.csv", "-o", output, "--dry-run", code=None)
    real = cli("convert", "a.csv", "-o", output, code=None)
    assert dry.returncode == real.returncode, real.stderr


def test_dry_run_beside_a_store_says_what_a_real_run_needs(cli):
    write("a.csv", "x,y\n1,2\n")
    make_store("taken.h5")
    before = Path("taken.h5").read_bytes()
    assert "--overwrite" in cli("convert", "a.csv", "-o", "taken.h5", "--dry-run").stdout
    assert Path("taken.h5").read_bytes() == before


def rows(path, field="data", **options):
    with h5pack.open(path, **options) as store:
        return store[field][:].tolist()


@pytest.fixture
def foreign():
    """A file of another program, and a source to write into it."""
    with h5py.File("other.h5", "w") as file:
        file["group/ds1"] = np.arange(3)
        file["group/ds2"] = np.arange(4)
        file.attrs["title"] = "survey"
        file["group"].attrs["site"] = "north"
        file["group/ds2"].attrs["unit"] = "m"
    write("a.csv", "x,y\n1,2\n")


def test_the_refusal_of_a_group_that_is_no_store_says_what_overwrite_would_delete(cli, foreign):
    done = cli("convert", "a.csv", "-o", "other.h5", "--to-group", "group", code=None)
    assert done.returncode in (1, 2)
    assert "ds1" in done.stderr and "ds2" in done.stderr, done.stderr


def test_overwrite_replaces_a_dataset_and_keeps_its_siblings(cli, foreign):
    cli("convert", "a.csv", "-o", "other.h5", "--to-group", "group/ds1", "--overwrite")
    assert rows("other.h5", group="group/ds1") == [[1, 2]]
    with h5py.File("other.h5") as file:
        assert file["group/ds2"][:].tolist() == [0, 1, 2, 3]
        assert file["group/ds2"].attrs["unit"] == "m"
        assert file["group"].attrs["site"] == "north"
        assert file.attrs["title"] == "survey"
