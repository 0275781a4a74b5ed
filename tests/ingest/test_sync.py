"""--sync: the store ends with the rows of a fresh conversion, and only what has changed is read."""

import os
import shutil
from pathlib import Path

import h5py
import numpy as np
import plain
import pytest
from shell import write

import h5pack
from h5pack.ingest import reader
from h5pack.ingest.compare import compare_sources


def shard(name, *rows):
    write(f"in/{name}.csv", "x,y,kind\n" + "".join(f"{row}\n" for row in rows))


@pytest.fixture(autouse=True)
def shards():
    for number in (1, 2, 3):
        shard(f"s{number}", f"{number},1,a", f"{number},2,b{number}")


@pytest.fixture
def parsed(monkeypatch):
    """The sources that are read in this process, from when the list was last cleared."""
    paths, read_jobs, read_bundle = set(), reader.read_jobs, reader.read_bundle

    def one(source, *rest):
        paths.add(source.path)
        return read_jobs(source, *rest)

    def many(sources):
        paths.update(source.path for source in sources)
        return read_bundle(sources)

    monkeypatch.setattr(reader, "read_jobs", one)
    monkeypatch.setattr(reader, "read_bundle", many)
    return paths


def sync(sources="in", **flags):
    return h5pack.convert(sources, "out.h5", sync=True, **flags)


def assert_fresh(sources="in", **flags):
    group = flags.get("to_group", "/")
    h5pack.convert(sources, "fresh.h5", overwrite=True, **flags)
    assert plain.exact(plain.read("out.h5", group)) == plain.exact(plain.read("fresh.h5", group))
    with h5pack.open("out.h5", group=group) as ours, h5pack.open("fresh.h5", group=group) as fresh:
        assert [list(each) for each in ours.locate(slice(None))] == [
            list(each) for each in fresh.locate(slice(None))
        ]
    assert compare_sources("out.h5", group, transform=flags.get("transform")) == []


@pytest.mark.parametrize(
    "flags",
    [{}, {"compression": "gzip"}, {"to_group": "a/b"}, {"path_field": "n=s(.)"}, {"categorize": True}],
)
def test_only_new_and_changed_sources_are_read(parsed, flags):
    sync(**flags)
    shard("s0", "0,0,z")
    shard("s2", "20,1,a")
    os.unlink("in/s1.csv")
    parsed.clear()
    summary = sync(**flags)
    assert parsed == {"in/s0.csv", "in/s2.csv"}
    changes = {"added": ["in/s0.csv"], "replaced": ["in/s2.csv"], "dropped": ["in/s1.csv"], "afresh": None}
    assert (summary["sync"], summary["rows"], summary["rows_added"]) == (changes, 4, 2)
    assert_fresh(**flags)


def test_sources_at_the_end_are_appended_in_place():
    sync()
    inode = os.stat("out.h5").st_ino
    shard("s4", "4,4,d")
    assert sync()["rows_added"] == 1
    assert os.stat("out.h5").st_ino == inode
    assert_fresh()


def test_nothing_changed_writes_nothing_and_satisfies_make(parsed):
    sync()
    before = Path("out.h5").read_bytes()
    os.utime("out.h5", (1e9, 1e9))
    parsed.clear()
    assert sync()["rows_added"] == 0
    assert (Path("out.h5").read_bytes(), parsed) == (before, set())
    assert os.path.getmtime("out.h5") >= os.path.getmtime("in/s3.csv")


def test_a_dry_run_lists_the_changes(cli):
    sync()
    before = Path("out.h5").read_bytes()
    shard("s2", "9,9,q")
    os.rename("in/s3.csv", "in/s7.csv")
    words = cli("convert", "in", "-o", "out.h5", "--sync", "--dry-run").stdout.split()
    assert words[-6:] == ["add", "in/s7.csv", "replace", "in/s2.csv", "drop", "in/s3.csv"]
    assert Path("out.h5").read_bytes() == before


@pytest.mark.parametrize("sources", [["in"], ["in/*.csv"], ["in", "more"], ["in/*.csv", "more/*.csv"]])
def test_a_source_that_gives_no_file_drops_no_rows(sources):
    write("more/a.csv", "x,y,kind\n7,7,a\n")
    sync(sources)
    before = Path("out.h5").read_bytes()
    shutil.rmtree("in")
    os.mkdir("in")
    with pytest.raises(h5pack.H5packError, match="in"):
        sync(sources)
    assert Path("out.h5").read_bytes() == before


def test_codes_keep_their_meaning_and_types_never_narrow():
    flags = {"field": {"y": "y"}, "dtype": {"kind": "category"}}
    shard("s1", "1,0.5,first")
    sync(**flags)
    with h5pack.open("out.h5") as store:
        names = list(store["kind"].categories)
    os.unlink("in/s1.csv")
    shard("s0", "1,1,new")
    sync(**flags)
    with h5pack.open("out.h5") as store:
        assert list(store["kind"].categories) == [*names, "new"]
        assert (store["y"].dtype, store["y"][:].tolist()) == (np.float64, [1, 1, 2, 1, 2])


@pytest.mark.parametrize(
    ("row", "flags", "reason"),
    [
        ("1,0.5,a", {}, "types"),
        ("9007199254740993,1,a", {}, "types"),
        ("1,1,a", {"dtype": "float32"}, "--dtype"),
    ],
)
def test_rows_that_cannot_serve_are_read_afresh_with_the_reason(row, flags, reason):
    sync(field="y=y")
    shard("s2", row)
    summary = sync(field="y=y", **flags)
    assert any(words in summary["sync"]["afresh"] for words in (reason, "widen"))
    assert_fresh(field="y=y", **flags)


def test_a_shuffled_store_is_left_alone_or_made_afresh(parsed):
    sync(shuffle=True)
    parsed.clear()
    sync(shuffle=True)
    assert not parsed
    shard("s4", "4,4,d")
    assert "shuffled" in sync(shuffle=True)["sync"]["afresh"]
    assert_fresh(shuffle=True)


def test_other_tuning_copies_the_rows(parsed):
    sync()
    parsed.clear()
    assert sync(compression="gzip")["compression"].startswith("gzip")
    assert not parsed
    assert_fresh(compression="gzip")


def test_changed_labels_are_joined_to_the_kept_rows(parsed):
    write("labels.csv", "name,label\ns1,1\ns2,2\ns3,3\n")
    sync(labels="labels.csv")
    write("labels.csv", "name,label\ns1,7\ns2,2\ns3,9\n")
    parsed.clear()
    sync(labels="labels.csv")
    assert not any(path.startswith("in/") for path in parsed)
    assert_fresh(labels="labels.csv")


@pytest.mark.parametrize("change", ["values", "source", "append"])
def test_attached_files_follow(change):
    os.mkdir("y")
    for number in (1, 2, 3):
        np.save(f"y/{number}.npy", [number, number])
    sync(attach="label=y")
    if change == "values":
        np.save("y/2.npy", [8, 9])
    else:
        number = 0 if change == "source" else 4
        shard(f"s{number}", "5,5,e")
        np.save(f"y/{number}.npy", [5])
    sync(attach="label=y")
    assert_fresh(attach="label=y")


def test_a_sample_is_replaced_whole(parsed):
    flags = {"sample_key": r"(\w)_\d", "ragged": True}
    for name in ("a_1", "a_2", "b_1", "b_2", "c_1"):
        write(f"parts/{name}.csv", f"x,y\n{ord(name[0])},{name[-1]}\n")
    sync("parts", **flags)
    os.unlink("parts/a_2.csv")
    write("parts/c_2.csv", "x,y\n0,0\n")
    parsed.clear()
    sync("parts", **flags)
    assert parsed == {"parts/a_1.csv", "parts/c_1.csv", "parts/c_2.csv"}
    assert_fresh("parts", **flags)


def test_a_transform_runs_on_what_changed_or_on_all_if_it_changed_itself(parsed):
    flags = {"transform": "prep.py:scale", "workers": 1}
    code = "def scale(fields, path):\n    return {'data': fields['data'] * %d}\n"
    write("prep.py", code % 2)
    sync(**flags)
    shard("s2", "5,5,e")
    parsed.clear()
    sync(**flags)
    assert parsed == {"in/s2.csv"}
    assert_fresh(**flags)
    write("prep.py", code % 3)
    assert "transform" in sync(**flags)["sync"]["afresh"]
    assert_fresh(**flags)


def test_the_groups_of_hdf5_sources_keep_their_names():
    for number in (1, 2, 3):
        with h5py.File(f"ep{number}.h5", "w") as file:
            for group in "ab":
                file[f"{group}/obs"] = np.full((number, 2), number)
    sync("ep*.h5", from_group="*")
    os.unlink("ep2.h5")
    sync("ep*.h5", from_group="*")
    assert_fresh("ep*.h5", from_group="*")


@pytest.mark.parametrize("carry", [shutil.move, shutil.copytree, "copy without times"])
def test_a_folder_that_was_moved_or_copied_is_recognised(parsed, monkeypatch, carry):
    os.mkdir("job")
    shutil.move("in", "job")
    monkeypatch.chdir("job")
    sync()
    monkeypatch.chdir("..")
    if callable(carry):
        carry("job", "other")
    else:
        shutil.copytree("job", "other", copy_function=shutil.copy)
    monkeypatch.chdir("other")
    shard("s2", "5,5,e")
    parsed.clear()
    sync()
    assert parsed == {"in/s2.csv"}
    assert_fresh()


def test_what_else_is_in_the_file_stays():
    sync()
    with h5py.File("out.h5", "r+") as file:
        file["notes"] = [1, 2]
        file.attrs["title"] = "mine"
    os.unlink("in/s1.csv")
    sync()
    with h5py.File("out.h5") as file:
        assert (file["notes"][:].tolist(), file.attrs["title"], len(file["data"])) == ([1, 2], "mine", 4)


def test_rows_from_python_are_never_dropped():
    with h5pack.Writer("out.h5") as writer:
        writer.append(np.ones(2))
    with pytest.raises(h5pack.StoreError, match="would drop"):
        sync()


@pytest.mark.parametrize("flags", [{}, {"shuffle": True}])
def test_attributes_of_fields_are_kept(flags):
    sync(**flags)
    with h5py.File("out.h5", "a") as file:
        file["data"].attrs["unit"] = "metre"
        file["kind"].attrs["order"] = [1, 2]
    os.remove("in/s2.csv")
    sync(**flags)
    with h5py.File("out.h5") as file:
        assert (file["data"].attrs["unit"], file["kind"].attrs["order"].tolist()) == ("metre", [1, 2])


def test_added_fields_follow_their_rows_when_a_store_is_shuffled_anew():
    sync(shuffle=True)
    h5pack.attach("out.h5", {"sum": plain.read("out.h5")["data"] @ [10, 1]})
    os.remove("in/s2.csv")
    sync(shuffle=True, seed=5)
    stored = plain.read("out.h5")
    assert stored["sum"].tolist() == (stored["data"] @ [10, 1]).tolist() and len(stored["sum"]) == 4


def test_a_field_that_loses_its_tiles_loses_their_attribute():
    os.mkdir("planes")
    for number in (1, 2):
        np.save(f"planes/{number}.npy", np.full((300 + number, 400 + number), float(number)))
    for access in ("patches", "random"):
        h5pack.convert("planes", "planes.h5", ragged=True, sync=True, access=access)
        with h5py.File("planes.h5") as file:
            assert ("tile" in file["data/values"].attrs) == (access == "patches")
