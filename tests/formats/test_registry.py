"""What all formats share: telling them apart, accounting for a source, ``--na``, and files as bytes."""

import gzip
import json
import zipfile
from pathlib import Path

import h5py
import numpy as np
import pandas as pd
import pytest
from objects import dump, pack, refusal, same

from h5pack.files.bundle import Bundle
from h5pack.formats.accounting import account
from h5pack.formats.csv.cells import Mark
from h5pack.formats.options import ReadOptions
from h5pack.formats.registry import read_many, sniff
from h5pack.formats.rules import Trait
from h5pack.formats.table import Table


@pytest.mark.parametrize(
    "head",
    [
        b"c0,c1\n1,2\n",
        b"class\ncat\np0\n",
        b"PAR1,PAR2\n1,2\n",
        b"(a),(b)\n",
        b"{a},b\n",
        "a,b\n".encode("utf-16-le"),
        b"1 12:30\n2 13:45\n",
        b"1 2:3 x\n",
        b"1,2020-01-01 100:00\n",
        b"% a comment\n1,2\n",
        b"<html>,n\n<b>,1\n",
        b"CDF,PDF\n1,2\n",
        b"1234," * 800 + b":",
    ],
    ids=range(13),
)
def test_text_that_looks_like_another_format(head):
    assert sniff(head, "") == "csv"


@pytest.mark.parametrize("name", ["a.csv", "a.pkl"])
@pytest.mark.parametrize(
    ("content", "what"),
    [
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:0a\nsize 5\n", "git lfs pull"),
        (b"\n<!DOCTYPE html>\n<html><body>Not found</body></html>", "HTML"),
        (b"<html>\r\n<head><title>403</title>", "HTML"),
        (b'<?xml version="1.0"?>\n<Error><Code>AccessDenied</Code></Error>', "error message"),
        (b"\0\0\0\x18ftypheic" + bytes(100), "--format bytes"),
        (b"RIFF\n\0\0\0AVI ", "--format bytes"),
    ],
    ids=range(6),
)
def test_foreign_files_are_called_what_they_are(name, content, what):
    Path(name).write_bytes(content)
    assert what in refusal(name)


@pytest.mark.parametrize("format", ["csv", "parquet"])
def test_a_git_lfs_pointer_is_refused_even_if_the_format_is_given(format):
    Path("a").write_bytes(b"version https://git-lfs.github.com/spec/v1\noid sha256:0a\nsize 5\n")
    assert "git lfs pull" in refusal("a", format=format)


def test_spreadsheets_and_unknown_bytes_are_refused():
    with zipfile.ZipFile("a.xlsx", "w") as archive:
        archive.writestr("[Content_Types].xml", "<Types/>")
    Path("a.csv").write_bytes(bytes(range(256)))
    assert "Excel" in refusal("a.xlsx")
    assert "binary" in refusal("a.csv")


def test_no_two_traits_share_a_bit():
    named = [bits for owner in (Trait, Mark) for name, bits in vars(owner).items() if name.isupper()]
    single = [bits for bits in named if bits.bit_count() == 1]
    assert len(set(single)) == len(single) > 20


def test_parts_that_no_column_holds_are_named_once_for_each_reason():
    contents = {"a": "", "s": "", "old": "", "lost": "why", "gone": "why", "b.c": ""}
    table = Table(("a", "s.x.y", "new", "b"), 0, originals={"new": "old"}, contents=contents)
    said = [note.text for note in account(table, "in.h5").notes if note.warning]
    assert said == ["in.h5: 'lost', 'gone' are not stored: why", "in.h5: 'b.c' is not stored"]


@pytest.mark.parametrize("name", ["a.csv", "a.jsonl", "a.parquet", "a.pkl", "a.arff"])
def test_na_applies_to_every_table(name):
    frame = pd.DataFrame(
        {"u": [0.5, -999.0], "n": [-999, 2], "bird": ["owl", "Unknown"], "note": ["unknown", "x"]}
    )
    kinds = ("u real", "n integer", "bird string", "note string")
    header = "@relation r\n" + "".join(f"@attribute {kind}\n" for kind in kinds)
    frame.to_csv("a.csv", index=False)
    frame.to_parquet("a.parquet")
    dump(frame.astype({"bird": "category"}), "a.pkl")
    Path("a.jsonl").write_text("\n".join(map(json.dumps, frame.to_dict("records"))))
    Path("a.arff").write_text(f"{header}@data\n{frame.to_csv(index=False, header=False)}")
    rows = pack(name, na=["-999", "unknown"], dtype={"bird": "category"}, field={"n": "n"})
    same(
        rows,
        data=np.array([[0.5], [np.nan]]),
        n=np.array([np.nan, 2]),
        bird=["owl", ""],
        note=["unknown", "x"],
    )


def test_na_applies_to_arrays_by_their_own_type():
    arrays = {
        "single": np.array([[-999.9, 1]] * 2, "f4"),
        "whole": np.array([-1, 999], "i2"),
        "bytes": np.array([255, 25], "u1"),
        "day": np.array(["1900-01-01", "1900-01-02"], "M8[D]"),
    }
    expected = {
        **arrays,
        "single": np.array([[np.nan, 1]] * 2, "f4"),
        "whole": np.array([np.nan, 999]),
        "day": np.array(["NaT", "1900-01-02"], "M8[D]"),
    }
    na = ("-999.9", "-1.0", "1e999", "1900-01-01", "1900-01-02T03:00")
    np.savez("a.npz", **arrays)
    same(pack("a.npz", na=na), **expected)
    with h5py.File("a.h5", "w") as file:
        file["whole"] = arrays["whole"]
    same(pack("a.h5", na=na), whole=expected["whole"])


def test_na_never_rounds_large_integers():
    shards = [
        dump(pd.DataFrame({"id": ids, "n": [1, 2]}), f"{n}.pkl")
        for n, ids in enumerate([[2**60 + 1, 5], [-1, 7]])
    ]
    assert pack(shards, na=["-1"])["id"] == [str(2**60 + 1), "5", "", "7"]


def test_each_file_is_a_row_of_its_raw_bytes():
    files = {"a.png": b"\x89PNG..", "b": b"", "c.gz": gzip.compress(b"1,2\n")}
    Path("in").mkdir()
    for name, content in files.items():
        Path("in", name).write_bytes(content)
    same(pack("in", format="bytes"), data=[np.frombuffer(content, "u1") for content in files.values()])
    table, counts = read_many("bytes", Bundle.of(list(files.values())), ReadOptions(format="bytes"), None)
    assert [row.tobytes() for row in table.column(0).tolist()] == list(files.values())
    assert counts.tolist() == [1, 1, 1]
