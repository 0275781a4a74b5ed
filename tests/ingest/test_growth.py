"""Appending, resuming and groups. Kills and full disks are in test_crashes.py."""

import os
import shutil
from pathlib import Path

import numpy as np
import plain
import pytest
from numpy.testing import assert_array_equal

import h5pack
from h5pack import DataError, H5packWarning, StoreError, UsageError
from h5pack.ingest.compare import compare_sources


def shard(path, *values):
    Path(path).write_text("x,label\n" + "".join(f"{value}.5,{value}\n" for value in values))


def labels(path="out.h5", group="/"):
    return plain.read(path, group)["y"].tolist()


def beside():
    return sorted(path.name for path in Path().glob("out.h5*"))


def test_append_creates_adds_and_adds_nothing_twice():
    shard("1.csv", 1, 2)
    h5pack.convert("*.csv", "out.h5", append=True, field="y=label", dtype="float32")
    shard("2.csv", 3)
    summary = h5pack.convert("*.csv", "out.h5", append=True)
    assert (summary["rows"], summary["rows_added"], summary["files_passed_over"]) == (3, 1, 1)
    before = Path("out.h5").read_bytes()
    os.utime("1.csv", (0, 0))
    assert h5pack.convert([os.path.abspath("1.csv"), "./2.csv"], "out.h5", append=True)["rows_added"] == 0
    assert (Path("out.h5").read_bytes(), beside()) == (before, ["out.h5"])
    assert (labels(), plain.read("out.h5")["data"].dtype) == ([1, 2, 3], np.float32)
    assert plain.provenance("out.h5") == (["1.csv", "2.csv"], [[0, 0, 0], [2, 1, 0]])
    assert compare_sources("out.h5", None) == []


@pytest.mark.parametrize(
    ("name", "text", "flags", "error", "message"),
    [
        ("1.csv", "x,label\n9.5,9\n", {}, DataError, "1.csv.*changed"),
        ("3.csv", "x,label\n1,0.5\n", {}, DataError, "3.csv.*--dtype"),
        ("3.csv", "x,label\n1,cat\n", {}, DataError, "3.csv.*--dtype"),
        ("3.csv", "x\n1\n", {}, DataError, "3.csv.*lacks"),
        ("3.csv", "x,z,label\n1,1,1\n", {}, DataError, "3.csv.*'z'"),
        ("3.csv", "x,label\n1,1\n", {"compression": "gzip"}, UsageError, "--compression"),
    ],
)
def test_a_refused_append_changes_no_byte(name, text, flags, error, message):
    shard("1.csv", 1)
    h5pack.convert("1.csv", "out.h5", field="y=label")
    before = Path("out.h5").read_bytes()
    shard("2.csv", *range(20_000))
    Path(name).write_text(text)
    with pytest.raises(error, match=message):
        h5pack.convert("*.csv", "out.h5", append=True, **flags)
    assert (Path("out.h5").read_bytes(), beside()) == (before, ["out.h5"])


def test_append_with_attached_shards():
    for day in (1, 2):
        np.save(f"x{day}.npy", np.full((day, 2), day))
        np.save(f"y{day}.npy", np.full(day, day))
        h5pack.convert("x*.npy", "out.h5", attach="y=y*.npy", append=True)
    assert labels() == [1, 2, 2]
    assert compare_sources("out.h5", None) == []


def test_append_wants_the_transform_again():
    shard("1.csv", 1)
    shard("2.csv", 2)
    h5pack.convert("1.csv", "out.h5", transform=lambda fields, _: fields)
    with pytest.raises(UsageError, match="--transform"):
        h5pack.convert("2.csv", "out.h5", append=True)


def test_groups():
    shard("train.csv", 1, 2)
    shard("test.csv", 3)
    for name in ("train", "test"):
        h5pack.convert(f"{name}.csv", "out.h5", to_group=name, field="y=label")
    with pytest.raises(StoreError, match="--overwrite"):
        h5pack.convert("test.csv", "out.h5", to_group="train")
    h5pack.convert(
        ["train.csv", "test.csv"], "out.h5", to_group="test", overwrite=True, field="y=label", shuffle=True
    )
    assert (labels(group="train"), sorted(labels(group="test")), beside()) == ([1, 2], [1, 2, 3], ["out.h5"])


@pytest.fixture
def stopped():
    """A run that stopped at a bad line far into its second file."""
    shard("1.csv", -1)
    shard("2.csv", *range(400_000))
    shutil.copy("2.csv", "mended")
    with open("2.csv", "a") as file:
        file.write("oops\n")
    with pytest.raises(DataError, match=r"2.csv, line 400002") as caught:
        h5pack.convert("*.csv", "out.h5", field="y=label", resume=True)
    assert "--resume" in caught.value.__notes__[0]
    assert not Path("out.h5").exists()
    return [-1, *range(400_000)]


def resumed_rows(summary):
    (note,) = (note for note in summary["notes"] if note.startswith("resuming after"))
    return int(note.split()[2].replace(",", ""))


def test_resume_goes_on_inside_a_mended_file(stopped):
    shutil.copy("mended", "2.csv")
    assert resumed_rows(h5pack.convert("*.csv", "out.h5", field="y=label", resume=True)) > 200_000
    assert (labels(), beside()) == (stopped, ["out.h5"])
    assert plain.provenance("out.h5")[1] == [[0, 0, 0], [1, 1, 0]]


def test_resume_with_on_error_added(stopped):
    with pytest.warns(H5packWarning, match="line 400002"):
        summary = h5pack.convert("*.csv", "out.h5", field="y=label", resume=True, on_error="skip-row")
    assert (resumed_rows(summary) > 200_000, labels()) == (True, stopped)


def test_resume_can_still_skip_the_file_under_way(stopped):
    with pytest.warns(H5packWarning, match="line 400002"):
        h5pack.convert("*.csv", "out.h5", field="y=label", resume=True, on_error="skip-file")
    assert labels() == [-1]


def test_resume_reads_a_file_again_whose_start_has_changed(stopped):
    shard("2.csv", 7, 8)
    assert resumed_rows(h5pack.convert("*.csv", "out.h5", field="y=label", resume=True)) == 1
    assert labels() == [-1, 7, 8]


@pytest.mark.parametrize("change", ["option", "source", "new source"])
def test_a_stale_checkpoint_starts_afresh(stopped, change):
    shard("2.csv", 7)
    if change != "option":
        shard("1.csv" if change == "source" else "0.csv", -2)
    with pytest.warns(H5packWarning, match="starting afresh"):
        h5pack.convert(
            "*.csv", "out.h5", field="y=label", resume=True, dtype="float32" if change == "option" else None
        )
    assert labels() == {"option": [-1, 7], "source": [-2, 7], "new source": [-2, -1, 7]}[change]


@pytest.mark.parametrize("flags", [{"append": True}, {"shuffle": True}, {"attach": "z=z.npy"}])
def test_a_resumed_run_equals_an_unbroken_one(flags):
    for number in range(4):
        np.save(f"x{number}.npy", np.random.default_rng(number).random((700, 3)))
    np.save("z.npy", np.arange(2800))
    for path in ("out.h5", "whole.h5") if "append" in flags else ():
        h5pack.convert("x0.npy", path)
    h5pack.convert("x*.npy", "whole.h5", **flags)
    os.rename("x2.npy", "kept")
    Path("x2.npy").write_bytes(Path("kept").read_bytes()[:500])
    with pytest.raises(DataError, match=r"x2.npy"):
        h5pack.convert("x*.npy", "out.h5", resume=True, **flags)
    if "append" in flags:
        assert_array_equal(plain.read("out.h5")["data"], np.load("x0.npy"))
    os.replace("kept", "x2.npy")
    assert resumed_rows(h5pack.convert("x*.npy", "out.h5", resume=True, **flags)) >= 700
    assert (plain.exact(plain.read("out.h5")), beside()) == (plain.exact(plain.read("whole.h5")), ["out.h5"])


@pytest.mark.parametrize("shuffle", [False, True])
def test_comparing_with_sources_finds_a_changed_value(shuffle):
    shard("1.csv", *range(100))
    h5pack.convert("1.csv", "out.h5", shuffle=shuffle)
    assert compare_sources("out.h5", None) == []
    Path("1.csv").write_text(Path("1.csv").read_text().replace("\n40.5", "\n40.6"))
    (difference,) = compare_sources("out.h5", None)
    assert "1.csv, line 42, row 40" in difference


def test_an_append_keeps_the_order_of_day_and_month():
    Path("1.csv").write_text("a,d\n1,25/01/2020\n")
    Path("2.csv").write_text("a,d\n1,02/03/2020\n")
    for path in ("1.csv", "2.csv"):
        h5pack.convert(path, "out.h5", append=True)
    assert plain.read("out.h5")["d"].astype(str).tolist() == ["2020-01-25", "2020-03-02"]
