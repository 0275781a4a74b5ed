"""`h5pack doctor`: what it finds, and that what it suggests works."""

import json
from pathlib import Path

import h5py
import hdf5plugin
import numpy as np
import pytest
from shell import words

import h5pack
from h5pack.reports import doctor
from h5pack.reports.doctor import examine, lines

DATA = np.random.default_rng(0).integers(0, 9, (200, 1000)).astype(float)


@pytest.fixture(autouse=True)
def _time_briefly(monkeypatch):
    monkeypatch.setattr(doctor, "_SECONDS_EACH", 0.01)


def codes(report):
    return [finding["code"] for record in report["datasets"] for finding in record["findings"]]


def test_guessed_chunks_under_wide_rows(cli):
    with h5py.File("slow.h5", "w") as file:
        file.create_dataset("data", (29_914, 251_328), "f8", chunks=(59, 982), compression="gzip")[0, :9] = 1
    before = Path("slow.h5").read_bytes()
    text = cli("doctor", "slow.h5").stdout
    assert "2.01 MB; it touches 256 chunks, 119 MB" in text
    assert "|###|###|" in text
    assert "h5pack convert slow.h5 --compression gzip -o slow-packed.h5" in text
    [record] = json.loads(cli("doctor", "slow.h5", "--json").stdout)["datasets"]
    assert (record["chunks_per_row"], record["bytes_per_row"]) == (256, 256 * 59 * 982 * 8)
    assert record["cache"]["rdcc_nbytes"] >= record["bytes_per_row"]
    assert record["rows_per_second"] > 0
    assert Path("slow.h5").read_bytes() == before


def at_the_root(file):
    file.create_dataset("x", data=DATA, compression="gzip")
    file["y"] = np.arange(200)
    return "x", 0


def beside_something_else(file):
    file.create_dataset("it's [1]/x*", data=DATA, chunks=(200, 1000), **hdf5plugin.Zstd())
    file["it's [1]/mean"] = DATA[0]
    return "data", 0


def in_uneven_groups(file):
    for n, rows in enumerate(np.split(DATA, [30, 45, 130])):
        file.create_dataset(f"grp{n * 5}/x", data=rows, chunks=(10, 100))
        file[f"grp{n * 5}/y"] = np.arange(len(rows))
    return "x", 0


def along_another_axis(file):
    for name, rows in zip(["a/b/c", "d/e/f"], np.split(DATA, [80]), strict=True):
        file.create_dataset(f"{name}/signal", data=rows.T, chunks=(10, len(rows)), compression="lzf")
    return "signal", 1


def in_tiny_chunks(file):
    file.create_dataset("x", data=DATA, chunks=(1, 50))
    return "x", 0


@pytest.mark.parametrize(
    ("make", "code"),
    [
        (at_the_root, "scattered-rows"),
        (beside_something_else, "large-chunks"),
        (in_uneven_groups, "scattered-rows"),
        (along_another_axis, "scattered-rows"),
        (in_tiny_chunks, "small-chunks"),
    ],
)
def test_the_suggested_lines_run_and_leave_nothing_to_find(cli, make, code):
    path = "-my $data [1].h5"
    with h5py.File(path, "w") as file:
        field, axis = make(file)
    report = examine(path, None, axis)
    assert codes(report) == [code]
    record = report["datasets"][0]
    with eval(record["open"]) as store:
        np.testing.assert_array_equal(store[field][:], DATA)
    command = words(record["convert"])
    cli(*command[1:])
    with h5pack.open(command[-1]) as store:
        np.testing.assert_array_equal(store[field][:], DATA)
    assert "No problems found." in lines(examine(command[-1], None, 0))


def test_like_datasets_are_folded_and_the_axis_is_hinted():
    with h5py.File("f.h5", "w") as file:
        for n in range(30):
            file[f"subject{n}/{'xyz'[n % 3]}/data"] = np.zeros((3, 100 + n))
            file[f"keys/{chr(97 + n % 26)}{n}"] = np.zeros(5)
        file["loop"], file["broken"], file["scalar"] = file["/"], h5py.SoftLink("/nowhere"), 1
    report = examine("f.h5", None, 0)
    found = [(record["name"], record["count"], record["likely_axis"]) for record in report["datasets"]]
    assert found == [("/subject*/*/data", 30, 1), ("/keys/*", 30, None)]
    assert "add --axis 1" in "\n".join(lines(report))
    assert [record["count"] for record in examine("f.h5", "subject1?", 1)["datasets"]] == [10]


def test_a_missing_plugin_is_named():
    with h5py.File("f.h5", "w") as file:
        file.create_dataset(
            "x", (10, 10), "f8", chunks=(10, 10), compression=40_000, allow_unknown_filter=True
        )
    report = examine("f.h5", None, 0)
    assert (codes(report), report["datasets"][0]["convert"]) == (["missing-plugin"], None)
    assert "40000" in "\n".join(lines(report))


def test_time_is_bounded_whatever_the_size(monkeypatch):
    with h5py.File("f.h5", "w") as file:
        file.create_dataset("a", (10**6, 10**6), "f8", chunks=(10**6, 1), compression="gzip")
        file["b"] = [1]
    monkeypatch.setattr(doctor, "LISTING_SECONDS", 1e9)
    assert examine("f.h5", None, 0)["datasets"][0]["estimated"] is True
    monkeypatch.setattr(doctor, "LISTING_SECONDS", -1)
    assert "holds more than is shown" in lines(examine("f.h5", None, 0))[1]


@pytest.mark.parametrize("options", [{}, {"access": "sequential", "compression": "blosc"}])
def test_a_store_has_nothing_to_find(options):
    with h5pack.Writer("s.h5", **options) as writer:
        writer.extend({"x": DATA, "note": ["some text"] * 200})
    report = examine("s.h5", None, 0)
    assert report["ok"]
    assert {record["open"] for record in report["datasets"]} == {"h5pack.open('s.h5')"}


def test_wrong_usage(cli):
    with h5py.File("f.h5", "w") as file:
        file["x"] = [1]
    assert "no dataset has an axis 1" in cli("doctor", "f.h5", "--axis", "1", code=2).stderr
    assert "no dataset in 'g'" in cli("doctor", "f.h5", "--group", "g", code=1).stderr
