"""Stores of each release still open, verify, take more rows, and equal what the same line makes now."""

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

DATA = Path(__file__).parent / "data/released"
LINES = {
    line.split()[3]: line.split()
    for line in (DATA / "commands.txt").read_text().splitlines()
    if line[0] != "#"
}
GROWING = [name for name, line in LINES.items() if not {"--shuffle", "--part"} & {*line}]


@pytest.fixture(autouse=True, params=["1.0", "1.1"])
def release(request):
    shutil.copytree(DATA, ".", dirs_exist_ok=True)
    for path in Path(request.param).iterdir():
        path.rename(path.name)
    return request.param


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
    for path in Path().glob("[a-z]*/*1*"):
        shutil.copy(path, path.with_name(re.sub("1", "2", path.name)))
    before = len(contents(name, group_of(name))[1][0])
    run(LINES[name], flag)
    run(LINES[name], "-o", "new.h5")
    assert contents(name, group_of(name)) == contents("new.h5", group_of(name))
    assert len(contents(name, group_of(name))[1][0]) == before * 3 // 2
    assert compare_sources(name, group_of(name)) == []


@pytest.mark.parametrize("name", GROWING)
def test_a_sync_reads_sources_again_once_if_their_reader_has_changed(name, release):
    def sync():
        with contextlib.redirect_stdout(io.StringIO()) as printed:
            run(LINES[name], "--sync", "--json")
        return json.loads(printed.getvalue())

    for path in Path().glob("[a-z]*/*0*"):
        path.unlink()
    same_reader = release == "1.1" and "arrays" in LINES[name] and "--labels" not in LINES[name]
    assert (sync()["rows_added"] == 0) == same_reader
    assert sync()["rows_added"] == 0
    run(LINES[name], "-o", "new.h5")
    assert contents(name, group_of(name)) == contents("new.h5", group_of(name))


def test_a_sync_that_reads_again_keeps_an_added_field():
    shutil.copy(DATA / "1.1/added.h5", "gzip.h5")
    summary = h5pack.convert("tables", "gzip.h5", sync=True, compression="gzip", dtype="float32")
    assert "read them differently" in summary["sync"]["afresh"]
    assert plain.read("gzip.h5")["fold"].tolist() == list(range(12))


def test_old_parts_merge_into_the_whole():
    h5pack.merge(["part1.h5", "part0.h5"], "merged.h5")
    h5pack.convert("tables", "whole.h5")
    assert contents("merged.h5", "/") == contents("whole.h5", "/")
