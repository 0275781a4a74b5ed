"""`h5pack verify` on stores that are whole, and on stores damaged in known places."""

import json
import os
import random
import shutil
import subprocess
from pathlib import Path

import h5py
import numpy as np
import plain
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from plain import CODECS, KINDS, exact, make_rows

from h5pack import StoreError, Writer, convert
from h5pack.reports.verify import verify

ROWS = make_rows(9000)


def write(rows=ROWS, **options):
    with Writer("s.h5", **{**KINDS, **options}) as writer:
        writer.extend(rows)


def faults(workers=2):
    result = verify("s.h5", None, workers, int)
    assert result.error is None
    return [(fault.field, fault.problem, fault.rows) for fault in result.stores[0].faults]


def spoil(dataset, number, how):
    """Damage a chunk on disk, and return the stretch of the first axis that it holds."""
    with h5py.File("s.h5") as file:
        chunk, rows = file[dataset].id.get_chunk_info(number), file[dataset].chunks[0]
        stretch = chunk.chunk_offset[0], min(chunk.chunk_offset[0] + rows, len(file[dataset]))
    data = bytearray(Path("s.h5").read_bytes())
    if how == "zeroed":
        data[chunk.byte_offset : chunk.byte_offset + chunk.size] = bytes(chunk.size)
    else:
        data[chunk.byte_offset + chunk.size // 2] ^= 4
    Path("s.h5").write_bytes(data)
    return stretch


@pytest.mark.parametrize("how", ["damaged", "zeroed"])
@pytest.mark.parametrize("codec", CODECS)
def test_bad_chunks_are_named_by_field_and_rows(codec, how):
    write(compression=codec)
    assert faults() == []
    runs = [spoil("x", number, how) for number in (1, 2, 5)]
    start, stop = spoil("path/values", 1, how)
    ends = np.cumsum([len(row) for row in ROWS["path"]])
    touched = np.flatnonzero((ends > start) & (ends - [len(row) for row in ROWS["path"]] < stop))
    assert faults() == faults(workers=1)
    assert faults() == [
        ("x", f"{how} chunks", [(runs[0][0], runs[1][1]), runs[2]]),
        ("path", f"{how} chunks", [(touched[0], touched[-1] + 1)]),
    ]


@pytest.mark.parametrize(
    "dataset",
    ["note/offsets", "label"]
    + [f"_h5pack/{r}" for r in ("manifest", "segments", "sources/facts", "sources/paths/values")]
    + ["_h5pack/categories/label/values", "_h5pack/skipped/offsets"],
)
def test_every_record_is_checked(dataset):
    write(plain.cut(ROWS, 0, 50))
    with Writer("s.h5", append=True) as writer:
        writer.extend(plain.cut(ROWS, 0, 5), source="named")
    spoil(dataset, 0, "damaged")
    assert [name for name, *_ in faults()] == [dataset.removesuffix("/values").removesuffix("/offsets")]


def test_real_zeros_are_not_damage_even_after_appends():
    for value, rows in [(0, 10), (0, 20_000), (1, 10), (0, 20_000)]:
        with Writer("s.h5", append=True) as writer:
            writer.extend(np.full(rows, value))
        assert faults() == []
    assert spoil("data", 2, "zeroed") == (16384, 24576)
    assert faults() == [("data", "zeroed chunks", [(16384, 24576)])]


@pytest.mark.parametrize(
    ("edit", "fault"),
    [
        (lambda f: f["x"].resize(10, axis=0), ("x", "has 10 rows, not 9,000", [])),
        (lambda f: f.pop("when"), ("when", "the dataset when is missing", [])),
        (lambda f: f["label"].__setitem__(slice(7, 9), 3), ("label", "codes without a name", [(7, 9)])),
        (lambda f: f["note/offsets"].__setitem__(5, 10**6), ("note", "offsets out of order", [(5, 6)])),
        (
            lambda f: f["_h5pack/segments"].__setitem__((0, 0), 1),
            ("_h5pack/segments", "the segments do not cover the rows", []),
        ),
        (lambda f: f["_h5pack/segments"].__setitem__((0, 1), 1), ("_h5pack/segments", "unknown sources", [])),
    ],
)
def test_edits_that_leave_valid_checksums(edit, fault):
    write()
    with h5py.File("s.h5", "r+") as file:
        edit(file)
    assert faults() == [fault]


def test_lists_of_categories():
    tags = pa.array([["a", "b"], [], ["c", "a"], ["b"]], pa.list_(pa.dictionary(pa.int32(), pa.string())))
    pq.write_table(pa.table({"tags": tags, "x": [1, 2, 3, 4]}), "tags.parquet")
    convert("tags.parquet", "s.h5")
    assert faults() == []
    with h5py.File("s.h5", "r+") as file:
        file["tags/values"][2] = 3
    assert faults() == [("tags", "codes without a name", [(2, 3)])]


def test_a_chunk_that_was_never_written():
    write({"data": np.ones(9000)}, dtype={}, ragged=())
    with h5py.File("s.h5", "r+") as file:
        file["data"].resize(8192, axis=0)
        file["data"].resize(9000, axis=0)
    assert faults() == [("data", "missing chunks", [(8192, 9000)])]


def test_a_flipped_bit_anywhere_is_found_or_changes_nothing():
    rows = plain.cut(ROWS, 0, 1000)
    write(rows, compression="gzip")
    whole, choose = Path("s.h5").read_bytes(), random.Random(0)
    trees = [at for at in range(len(whole)) if whole.startswith(b"TREE", at)]
    places = [choose.randrange(len(whole)) for _ in range(60)]
    for place in places + [choose.choice(trees) + choose.randrange(100) for _ in range(60)]:
        data = bytearray(whole)
        data[place] ^= 1 << choose.randrange(8)
        Path(f"{place}.h5").write_bytes(data)
        if verify(f"{place}.h5", None, 1, int).ok:
            assert exact(plain.read(f"{place}.h5")) == exact(rows), place


def test_without_checksums_the_limit_is_stated_and_gzip_still_tells(cli):
    write(compression="gzip", checksum=False)
    assert "--no-checksum" in cli("verify", "s.h5").stdout
    run = spoil("x", 3, "damaged")
    assert faults() == [("x", "damaged chunks", [run])]


def test_the_command(cli):
    write(group="train")
    write(group="test")
    assert cli("verify", "s.h5").stdout.count("ok, 9,000 rows") == 2
    start, stop = spoil("train/x", 1, "damaged")
    done = cli("verify", "s.h5", code=1)
    assert f"group /train: DAMAGED\n  field 'x': damaged chunks in rows {start}:{stop}" in done.stdout
    assert "s.h5 is damaged (field 'x'" in done.stderr
    assert json.loads(cli("verify", "s.h5", "--group", "test", "--json").stdout)["ok"] is True
    report = json.loads(cli("verify", "s.h5", "--group", "tr*", "--json", code=1).stdout)
    assert report["stores"][0]["faults"] == [
        {"field": "x", "problem": "damaged chunks", "rows": [[start, stop]]}
    ]
    assert "add --sources" in cli("verify", "s.h5", "--trust-pickle", code=2).stderr


def test_files_that_cannot_be_looked_into():
    write()
    Path("cut.h5").write_bytes(Path("s.h5").read_bytes()[:-1])
    Path("text.h5").write_text("a,b\n")
    h5py.File("other.h5", "w").close()
    for path, words in [
        ("cut.h5", "is cut short"),
        ("text.h5", "not an HDF5 file"),
        ("other.h5", "holds no h5pack store"),
        ("absent.h5", "No such file" if os.name == "posix" else "File not found"),
    ]:
        assert words in verify(path, None, 1, int).error
    assert "its stores are '/'" in verify("s.h5", "nope", 1, int).error


@pytest.mark.skipif(not shutil.which("h5repack"), reason="h5repack is not installed")
@pytest.mark.parametrize("options", [["-l", "CONTI"], ["-f", "GZIP=1"]])
def test_a_repacked_store_is_whole(options):
    write()
    Path("s.h5").rename("old.h5")
    subprocess.run(["h5repack", *options, "old.h5", "s.h5"], check=True)
    assert faults() == []


def test_sources_are_compared_value_by_value(cli):
    Path("prep.py").write_text("def twice(fields, path):\n    return {'data': 2 * fields['data']}\n")
    Path("a.csv").write_text("x,y\n1,2\n3,4\n")
    cli("convert", "a.csv", "-o", "s.h5", "--transform", "prep.py:twice")
    again = ["verify", "s.h5", "--sources", "--transform", "prep.py:twice"]
    assert "equal to its sources" in cli(*again).stdout
    assert "--transform" in cli(*again[:3], code=2).stderr
    with h5py.File("s.h5", "r+") as file:
        file["data"][1, 0] = 7
    done = cli(*again, code=1)
    assert "DIFFERS from its sources" in done.stdout
    assert "data" in done.stdout


def test_a_store_whose_check_breaks_off_is_not_called_ok(monkeypatch):
    def break_off(self, advance):
        raise StoreError("s.h5 is damaged")

    write()
    monkeypatch.setattr("h5pack.storage.read.audit.Audit.run", break_off)
    result = verify("s.h5", None, 1, int)
    assert (result.ok, result.error, result.lines()) == (False, "s.h5 is damaged", [])
    assert result.to_json()["stores"] == []


def test_a_store_of_a_later_release_is_not_called_damaged():
    write()
    with h5py.File("s.h5", "a") as file:
        file.attrs["h5pack_format"] = 99
    result = verify("s.h5", None, 1, int)
    assert result.error.endswith("upgrade h5pack") and result.lines() == []
