"""Stores that h5pack 1.0 made still open, verify, take more rows, and equal what the same line makes now."""

import contextlib
import io
import json
import re
import shutil
from pathlib import Path

import plain
import pytest

import h5pack
from h5pack.cli import h5pack as command
from h5pack.ingest.compare import compare_sources
from h5pack.reports.verify import verify

DATA = Path(__file__).parent / "data/1.0"
LINES = {
    line.split()[3]: line.split()
    for line in (DATA / "commands.txt").read_text().splitlines()
    if line[0] != "#"
}
GROWING = [name for name, line in LINES.items() if not {"--shuffle", "--part"} & {*line}]


@pytest.fixture(autouse=True)
def _copy_of_the_folder():
    shutil.copytree(DATA, ".", dirs_exist_ok=True)


def run(line, *flags):
    command.main([*line, "--quiet", *flags], standalone_mode=False)


def group_of(name):
    return "a/b" if "--to-group" in LINES[name] else "/"


def contents(path, group):
    with h5pack.open(path, group=None if group == "/" else group) as store:
        places = [list(column) for column in store.locate(slice(None))]
    return plain.exact(plain.read(path, group)), places


@pytest.mark.parametrize("name", LINES)
def test_an_old_store_verifies_and_equals_a_new_one(name):
    assert verify(name, None, 1, int).ok
    assert compare_sources(name, group_of(name)) == []
    run(LINES[name], "-o", "new.h5")
    assert contents(name, group_of(name)) == contents("new.h5", group_of(name))


@pytest.mark.parametrize("flag", ["--append", "--sync"])
@pytest.mark.parametrize("name", GROWING)
def test_an_old_store_takes_the_same_line_again(name, flag):
    for path in Path().glob("*/*1*"):
        shutil.copy(path, path.with_name(re.sub("1", "2", path.name)))
    before = len(contents(name, group_of(name))[1][0])
    run(LINES[name], flag)
    run(LINES[name], "-o", "new.h5")
    assert contents(name, group_of(name)) == contents("new.h5", group_of(name))
    assert len(contents(name, group_of(name))[1][0]) == before * 3 // 2
    assert compare_sources(name, group_of(name)) == []


@pytest.mark.parametrize("name", GROWING)
def test_an_old_store_is_synced_without_reading_its_sources_again(name):
    for path in Path().glob("*/*0*"):
        path.unlink()
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        run(LINES[name], "--sync", "--json")
    assert json.loads(printed.getvalue())["rows_added"] == 0 or name == "skipped.h5"  # for its messages
    run(LINES[name], "-o", "new.h5")
    assert contents(name, group_of(name)) == contents("new.h5", group_of(name))


def test_old_parts_merge_into_the_whole():
    h5pack.merge(["part1.h5", "part0.h5"], "merged.h5")
    h5pack.convert("tables", "whole.h5")
    assert contents("merged.h5", "/") == contents("whole.h5", "/")
