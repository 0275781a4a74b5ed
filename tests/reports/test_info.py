"""`h5pack info`."""

import json
from pathlib import Path

import h5py
import numpy as np
import pytest
from plain import KINDS, make_rows

import h5pack
from h5pack.reports.info import describe, lines

ROWS = make_rows(500)


def write(rows=ROWS, **options):
    with h5pack.Writer("s.h5", **options) as writer:
        writer.extend(rows, source="made")


def stats():
    [record] = describe("s.h5", None, stats=True, complete=True)
    json.dumps(record, allow_nan=False)
    return {each["column"]: each for each in record["stats"]}, "\n".join(lines([record]))


def test_json_agrees_with_h5py_and_its_line_opens_the_store(cli):
    write(group="it's", compression="blosc", **KINDS)
    record = json.loads(cli("info", "s.h5", "--json").stdout)
    fields = {field["name"]: field for field in record["fields"]}
    assert (record["rows"], record["group"], record["needs_plugin"]) == (500, "/it's", True)
    assert [field["kind"] for field in fields.values()] == ["text", "array", "datetime", "category", "ragged"]
    assert fields["label"]["categories"] == [name for name in dict.fromkeys(ROWS["label"]) if name]
    assert record["sources"] == [{"path": "made", "bytes": None, "role": "rows"}]
    group = eval(record["h5py"])
    with group.file as file:
        x = group["x"]
        assert [fields["x"][key] for key in ("shape", "chunks", "bytes", "stored_bytes")] == [
            *(list(x.shape), list(x.chunks), x.nbytes, x.id.get_storage_size())
        ]
        assert file.id.get_access_plist().get_cache()[2] == record["cache"]["rdcc_nbytes"]
    assert "import hdf5plugin" in cli("info", "s.h5").stdout


def test_text_names_sources_and_what_was_skipped(cli):
    Path("a.csv").write_text("x,\x1b[2Jy\n1,2\n3,4,5\n6,7\n")
    cli("convert", "a.csv", "-o", "s.h5", "--on-error", "skip-row")
    text = cli("info", "s.h5").stdout
    for words in (
        "2 rows, 1 field",
        "float64 (2,)",
        "x, \\x1b[2Jy",
        "2 segments",
        "1 row, 0 files",
        "a.csv, line 3",
    ):
        assert words in text
    assert "hdf5plugin" not in text


def test_several_stores_are_listed(cli):
    write({"y": [1, 2, 3]}, group="sets/train")
    write({"y": [4]}, group="sets/test")
    text = cli("info", "s.h5").stdout
    assert [line.split()[:2] for line in text.splitlines()[1:3]] == [
        ["/sets/test", "1"],
        ["/sets/train", "3"],
    ]
    assert [store["rows"] for store in json.loads(cli("info", "s.h5", "--json").stdout)["stores"]] == [1, 3]
    assert "group /sets/test: 1 row" in cli("info", "s.h5", "--group", "sets/test").stdout


def test_a_newer_format_and_a_foreign_file_get_advice(cli):
    write()
    with h5py.File("s.h5", "r+") as file:
        file.attrs["h5pack_format"] = 3
    assert "upgrade h5pack" in cli("info", "s.h5", code=1).stderr
    h5py.File("s.h5", "w").close()
    assert "h5pack doctor" in cli("info", "s.h5", code=1).stderr


def test_stats_agree_with_numpy():
    image = np.random.default_rng(0).normal(size=(500, 20, 20)) + np.arange(20)
    write({**ROWS, "image": image}, **KINDS)
    found, text = stats()
    for name, values in [
        ("x_1_2", ROWS["x"][:, 1, 2].astype(float)),
        ("image (all values)", image),
        ("path (all values)", np.concatenate(ROWS["path"])),
    ]:
        figures = [found[name][key] for key in ("count", "min", "max", "mean", "std")]
        assert figures == pytest.approx(
            [values.size, values.min(), values.max(), values.mean(), values.std()]
        )
        assert found[name]["histogram"] == np.histogram(values, 12)[0].tolist()
    assert (found["when"]["missing"], found["when"]["min"]) == (30, str(np.nanmin(ROWS["when"])))
    assert found["label"]["counts"] == {name: ROWS["label"].count(name) for name in ("cat", "dog", "owl")}
    assert "█" in text


def test_stats_of_awkward_columns():
    times = np.arange(900).reshape(3, 300).astype("M8[D]")
    huge, gaps = [-1e308, 0, 1e308], np.full((3, 300), np.nan)
    write({"inf": [1, 2, np.inf], "one": [5] * 3, "huge": huge, "gaps": gaps, "z": [1j] * 3, "t": times})
    found, _ = stats()
    assert (found["inf"]["max"], found["inf"]["histogram"]) == ("inf", [1, *[0] * 10, 1])
    assert (found["one"]["histogram"][0], found["huge"]["histogram"][::11]) == (3, [1, 1])
    assert (found["gaps (all values)"]["missing"], found["gaps (all values)"]["mean"]) == (900, None)
    assert found["t (all values)"]["max"] == str(times.max())


@pytest.mark.parametrize(
    ("name", "advice"),
    [
        ("folder", "is a folder; name a file in it"),
        ("unfinished.h5", "run it again with --resume"),
        ("cut.h5", "cut.h5 is cut short: it has 3,000 of its"),
    ],
)
def test_a_wrong_file_is_explained_as_it_is_by_open(name, advice):
    Path("folder").mkdir()
    Path("unfinished.h5.partial").touch()
    with h5pack.Writer("a.h5") as writer:
        writer.append(np.ones(3))
    Path("cut.h5").write_bytes(Path("a.h5").read_bytes()[:3000])
    for look in (h5pack.open, lambda path: describe(path, None, stats=False, complete=False)):
        with pytest.raises(h5pack.StoreError, match=advice):
            look(name)
