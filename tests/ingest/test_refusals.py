"""Flags that would give wrong or missing rows in silence are refused, or made to work."""

import os
from types import SimpleNamespace

import numpy as np
import pytest
from shell import values, write

import h5pack


@pytest.mark.parametrize(
    "source, flag", [("a.csv", {"from_group": "g"}), ("a.csv", {"keyed": True}), ("a.npy", {"header": False})]
)
def test_a_flag_that_applies_to_no_source_is_refused(source, flag):
    write("a.csv", "a,b\n1,2\n")
    np.save("a.npy", np.ones((2, 2)))
    with pytest.raises(h5pack.UsageError, match=f"--{next(iter(flag)).replace('_', '-')} applies only to"):
        h5pack.convert(source, "out.h5", **flag)


@pytest.mark.parametrize("bad", [1, 2])
@pytest.mark.parametrize("suffix", ["csv", "npy"])
@pytest.mark.filterwarnings("ignore:skipped")
def test_bad_first_files_do_not_condemn_the_good_ones(bad, suffix):
    os.mkdir("in")
    for number in range(7):
        if suffix == "npy":
            np.save(f"in/{number}.npy", np.full((1, 2 if number < bad else 3), number))
        else:
            write(f"in/{number}.csv", "error,code\nquota,429\n" if number < bad else f"a,b,c\n{number},2,3\n")
    assert h5pack.convert("in", "out.h5", on_error="skip-file")["skipped_files"] == bad
    assert values("out.h5")[:, 0].tolist() == list(range(bad, 7))


@pytest.mark.parametrize("gap, flags", [("unknown", {"na": "unknown"}), ("__HIVE_DEFAULT_PARTITION__", {})])
def test_a_partition_key_may_be_missing(gap, flags):
    for year in ("2023", gap):
        write(f"in/year={year}/kind={'owl' if year == gap else gap}/a.csv", "a,b\n1,2\n")
    h5pack.convert("in", "out.h5", **flags)
    np.testing.assert_array_equal(values("out.h5", "year"), [2023, np.nan])
    assert values("out.h5", "kind").tolist() == [-1, 0]


def test_append_does_not_leave_out_a_new_partition_key():
    write("in/a.csv", "a,b\n1,2\n")
    h5pack.convert("in", "out.h5")
    write("in/year=2024/b.csv", "a,b\n3,4\n")
    with pytest.raises(h5pack.UsageError, match="add year to --drop"):
        h5pack.convert("in", "out.h5", append=True)
    assert h5pack.convert("in", "out.h5", append=True, drop="year")["rows"] == 2


def test_append_does_not_pass_over_the_rest_of_a_cut_file():
    write("in/a.csv", "a,b\n1,2\n3,4\n")
    h5pack.convert("in", "out.h5", max_rows=1)
    write("in/b.csv", "a,b\n5,6\n")
    with pytest.raises(h5pack.DataError, match=r"a\.csv: --max-rows stopped"):
        h5pack.convert("in", "out.h5", append=True)
    assert h5pack.convert("in", "out.h5", append=True, exclude="a.csv")["rows"] == 2
    assert h5pack.convert("in", "out.h5", sync=True)["rows"] == 3


def test_the_note_of_a_restart_names_a_new_column():
    write("in/a.csv", "a,b\n1,2\n")
    h5pack.convert("in", "out.h5", sync=True, pad_columns=True)
    write("in/b.csv", "a,b,c\n3,4,5\n")
    summary = h5pack.convert("in", "out.h5", sync=True, pad_columns=True)
    assert summary["sync"]["afresh"] == "the columns or their types have changed"
    assert summary["notes"][0] == "a later source brought 'c', so the sources were read again"


def test_like_needs_the_transform_of_its_store():
    write("a.csv", "a,b\n1,2\n")
    h5pack.convert("a.csv", "out.h5", transform=lambda fields, path: fields, workers=1)
    with pytest.raises(h5pack.UsageError, match="give it again"):
        h5pack.convert("a.csv", "valid.h5", like="out.h5")


def test_an_append_does_not_say_that_a_number_column_is_kept_as_text():
    write("a.csv", "a,b\n1,2\n")
    h5pack.convert("a.csv", "out.h5")
    write("b.csv", "a,b\n3,4\nfive,6\n")
    with pytest.raises(h5pack.DataError, match="'five' is not a number"):
        h5pack.convert("b.csv", "out.h5", append=True)


def test_a_shuffle_needs_room_only_for_the_rows_that_it_takes(monkeypatch):
    np.save("a.npy", np.zeros((200_000, 16)))
    monkeypatch.setattr("shutil.disk_usage", lambda _: SimpleNamespace(free=20 << 20))
    assert h5pack.convert("a.npy", "few.h5", shuffle=True, max_rows=40_000)["rows"] == 40_000
    with pytest.raises(h5pack.StoreError, match="is needed"):
        h5pack.convert("a.npy", "all.h5", shuffle=True)


@pytest.mark.parametrize(
    "flags",
    [
        {"transform": 3},
        {"names": 3},
        {"field": [["y"]]},
        {"categories": [["y"]]},
        {"share_codes": 3},
        {"pad_columns": b"no"},
        {"sources": 3},
    ],
    ids=str,
)
def test_a_keyword_of_the_wrong_type_is_named(flags):
    write("a.csv", "x,y\n1,2\n")
    with pytest.raises(h5pack.UsageError, match=next(iter(flags))[:5].replace("_", "[-_]")):
        h5pack.convert(**{"sources": "a.csv", "output": "out.h5", **flags})
