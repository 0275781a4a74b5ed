"""Flags that choose among rows and names: --sample-files, --max-rows, --categorize and --categories."""

import os
import pickle
from pathlib import Path

import h5py
import numpy as np
import plain
import pytest
from shell import values, write

import h5pack
from h5pack.ingest.compare import compare_sources

PINNED = [10, 24, 28, 30, 32]


@pytest.fixture
def shards():
    for number in range(40):
        write(f"in/{number}.csv", "n,row,kind\n" + "".join(f"{number},{n},k{n}\n" for n in range(3)))


def chosen(path, **flags):
    h5pack.convert("in", path, overwrite=True, **flags)
    return values(path)[::3, 0].astype(int).tolist()


def test_sample_files_is_fixed_by_the_seed_and_keeps_the_order(shards):
    assert chosen("out.h5", sample_files=5) == chosen("out.h5", sample_files=5, seed=0) == PINNED
    other = chosen("out.h5", sample_files=5, seed=1)
    assert other == sorted(set(other)) != PINNED
    assert compare_sources("out.h5", None) == []


def test_parts_and_appends_agree_on_the_sampled_files(shards):
    for index in range(3):
        h5pack.convert("in", f"part{index}.h5", sample_files=9, part=(index, 3))
    h5pack.merge("part*.h5", "merged.h5")
    assert values("merged.h5")[::3, 0].tolist() == chosen("out.h5", sample_files=9)
    assert h5pack.convert("in", "out.h5", sample_files=9, append=True)["rows_added"] == 0


def test_sample_files_keeps_samples_whole(shards):
    h5pack.convert("in", "out.h5", sample_key=r"(\d)\.csv", drop="kind", sample_files=3)
    assert values("out.h5").shape == (3, 4, 3, 2)


def test_a_random_share_of_wide_pickles_goes_into_another_programs_file(cli):
    os.mkdir("in")
    for number in range(30):
        Path(f"in/{number}.pkl").write_bytes(pickle.dumps(np.full(5000, number, np.float32)))
    with h5py.File("all.h5", "w") as file:
        file["group/ds2"] = [1, 2]
    flags = ["--sample-files", 13, "--compression", "gzip", "--to-group", "group/ds1"]
    cli("convert", "in", "-o", "all.h5", *flags)
    with h5py.File("all.h5") as file:
        assert (file["group/ds1/data"].shape, file["group/ds1/data"].compression) == ((13, 5000), "gzip")
        assert file["group/ds2"][:].tolist() == [1, 2]


@pytest.mark.parametrize("workers", [1, 3])
@pytest.mark.parametrize("most", [1, 3, 4, 50, 120, 500])
def test_max_rows_gives_the_first_rows(shards, most, workers):
    h5pack.convert("in", "all.h5")
    h5pack.convert("in", "out.h5", max_rows=most, workers=workers)
    assert plain.exact(plain.read("out.h5")) == plain.exact(plain.cut(plain.read("all.h5"), 0, most))
    assert len(plain.provenance("out.h5")[0]) == min(40, -(-most // 3))
    assert compare_sources("out.h5", None) == []


def test_max_rows_never_meets_what_lies_beyond(cli):
    write("a.csv", "x,y\n" + "1,2\n" * 3_000_000 + "1,2,3\n")
    Path("b.csv.gz").write_bytes(b"\x1f\x8b damaged")
    cli("convert", "a.csv", "b.csv.gz", "-o", "out.h5", "--max-rows", 10)
    assert len(values("out.h5")) == 10


def test_max_rows_cuts_attached_rows_too(shards):
    np.save("y.npy", np.arange(120))
    h5pack.convert("in", "out.h5", max_rows=7, attach="y=y.npy")
    assert values("out.h5", "y").tolist() == list(range(7))
    assert compare_sources("out.h5", None) == []


def test_categorize_yields_to_dtype_and_carries_over_to_appends():
    write("a.csv", "x,city,note\n1,Oslo,hello\n2,Rome,there\n")
    write("b.csv", "x,city,note\n3,Rome,again\n")
    h5pack.convert("a.csv", "out.h5", categorize=True, dtype="note=text")
    h5pack.convert("b.csv", "out.h5", append=True)
    assert values("out.h5", "city").tolist() == [0, 1, 1]
    assert list(values("out.h5", "note")) == ["hello", "there", "again"]


@pytest.mark.parametrize("names", ["size=S,M,L", "size=@sizes.txt", {"size": ["S", "M", "L"]}])
def test_categories_fix_the_codes(names):
    write("sizes.txt", "S\nM\nL\n")
    write("a.csv", "x,size\n1,L\n2,\n3,S\n")
    write("b.csv", "x,size\n4,M\n5,XL\n")
    h5pack.convert("a.csv", "out.h5", categories=names)
    assert values("out.h5", "size").tolist() == [2, -1, 0]
    with pytest.raises(h5pack.DataError, match=r"b\.csv, line 3.*'XL' is none of"):
        h5pack.convert("b.csv", "out.h5", append=True)
    with pytest.warns(h5pack.H5packWarning, match="skipped"):
        h5pack.convert("b.csv", "out.h5", append=True, on_error="skip-row")
    assert values("out.h5", "size").tolist() == [2, -1, 0, 1]
    assert compare_sources("out.h5", None) == []


def test_a_view_is_a_source():
    rows = plain.make_rows(50)
    with h5pack.Writer("all.h5", **plain.KINDS) as writer:
        writer.extend(rows)
    with h5pack.open("all.h5") as store:
        h5pack.convert(store.select(slice(10, 30)), "out.h5")
    assert plain.exact(plain.read("out.h5")) == plain.exact(plain.cut(rows, 10, 30))
