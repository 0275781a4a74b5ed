"""A stable split keeps every row in its part while `sync` follows the sources."""

import os
import random
import shutil
from pathlib import Path

import h5py
import numpy as np
import pytest

import h5pack
from h5pack.storage.moves import first_path, follow_moves

pytestmark = pytest.mark.filterwarnings("ignore::h5pack.H5packWarning")


def write(folder, number, rows=20):
    """Every file has the same name, and `n` tells all rows apart."""
    path = Path(folder, f"site{number}", "rows.csv")
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("n,m\n" + "".join(f"{1000 * number + row},0\n" for row in range(rows)))


class Watch:
    """Converts into one store, and checks after each run that no row has changed its part."""

    def __init__(self, by="row", **options):
        self.path, self.by, self.options, self.parts = os.path.abspath("a.h5"), by, options, {}

    def convert(self, source, **options):
        h5pack.convert(source, self.path, **{"sync": True, **self.options, **options})
        with h5pack.open(self.path) as store:
            parts = store.split(0.5, 0.5, by=self.by, stable=True)
            now = {n: number for number, part in enumerate(parts) for n in part.to_pandas()["n"].tolist()}
        assert [n for n, number in now.items() if self.parts.setdefault(n, number) != number] == []
        return len(now)


@pytest.mark.parametrize(("by", "shuffle"), [("row", False), ("source", False), ("row", True)])
def test_rows_keep_their_part_through_syncs_and_moves(by, shuffle, monkeypatch):
    watch = Watch(by, shuffle=shuffle)
    for number in range(1, 13):
        write("data", number)
    assert watch.convert("data") == 240
    write("data", 0)
    write("data", 3, rows=30)
    shutil.rmtree("data/site5")
    assert watch.convert("data") == 250
    os.rename("data", "moved")
    assert watch.convert("moved") == 250
    write("moved", 20)
    assert watch.convert("moved") == 270
    write("moved", 4, rows=30)
    assert watch.convert(os.path.abspath("moved")) == 280
    shutil.copytree("moved", "deep/copy", copy_function=shutil.copy)  # which gives them new times
    assert watch.convert("deep/copy") == 280
    monkeypatch.chdir("deep/copy")
    write(".", 6, rows=30)
    assert watch.convert(".") == 290
    assert len({watch.parts[1000 * number] for number in range(13)}) == 2  # equal names get unlike hashes


def test_the_groups_of_a_file_keep_their_parts_when_it_moves():
    watch = Watch(from_group="*")
    os.mkdir("data")
    for number in (1, 2):
        with h5py.File(f"data/{number}.h5", "w") as file:
            file["a/n"], file["b/n"] = np.arange(40).reshape(2, 20) + 1000 * number
    assert watch.convert("data") == 80
    os.rename("data", "moved")
    os.remove("moved/1.h5")
    assert watch.convert("moved") == 40


def test_a_file_that_was_skipped_and_then_appended_keeps_its_parts():
    watch = Watch(on_error="skip-file")
    for number in range(3):
        write("data", number)
    Path("data/site1/rows.csv").write_text("n,m\n1,2,3,4\n5\n")
    assert watch.convert("data") == 40
    write("data", 1)
    assert watch.convert("data", sync=False, append=True) == 60
    write("data", 0, rows=30)
    assert watch.convert("data") == 70


@pytest.mark.parametrize("options", [{}, {"shuffle": True}, {"dtype": {"name": "category"}}], ids=str)
@pytest.mark.parametrize("most_rows", [16, 1 << 18])
def test_a_split_by_row_is_refused_once_a_sync_has_moved_rows(options, most_rows, monkeypatch):
    monkeypatch.setattr("h5pack.ingest.stages.moved._MOST_ROWS", most_rows)

    def sync(rows, folder="data", **split):
        Path(folder).mkdir(exist_ok=True)
        Path(folder, "1.csv").write_text("id,v,name\n" + "".join(f"{n},{v},n{n % 7}\n" for n, v in rows))
        h5pack.convert(folder, "a.h5", sync=True, **options)
        with h5pack.open("a.h5") as store:
            return set(store.split(0.5, 0.5, stable=True, **split)[1]["id"][:].tolist())

    rows = [(n, n % 3) for n in range(300)]
    by_row, by_id = sync(rows), sync(rows, groups="id")
    rows[5], rows[9] = (5, 0.5), (9, 1)  # corrections, of which one widens the type
    assert sync([*rows, rows[0], (300, 0)]) - {0, 300} == by_row - {0}
    assert sync(rows[:200]) < by_row
    os.rename("data", "moved")
    for later in (rows[1:201], rows[1:250]):
        with pytest.raises(h5pack.UsageError, match=r"moved rows within moved/1.csv.*groups="):
            sync(later, "moved")
    assert sync(rows[1:], "moved", groups="id") == by_id - {0}


def test_moved_rows_are_noticed_when_a_column_goes_with_them():
    for header, numbers in (("id,v,old", range(50)), ("id,v", range(1, 50))):
        lines = [",".join([str(n), str(n % 3), "7"][: len(header.split(","))]) for n in numbers]
        Path("1.csv").write_text("\n".join([header, *lines]))
        h5pack.convert("1.csv", "a.h5", sync=True)
    with h5pack.open("a.h5") as store, pytest.raises(h5pack.UsageError, match="moved rows within"):
        store.split(0.5, 0.5, stable=True)


def test_a_moved_folder_takes_one_item():
    old_paths = {f"/new/place/{n}/x.csv": f"old/{n}/x.csv" for n in range(100)}
    assert follow_moves({}, old_paths, [], []) == {"/new/place/": "old/"}
    assert follow_moves({"old/": "/new/place/"}, old_paths, [], []) == {}


def test_any_chain_of_renames_leads_back_to_the_first_paths():
    draw = random.Random(0)
    names = [f"{a}{b}{c}" for a in ("", "/", "a/", "ba/") for b in ("", "a/", "b/") for c in ("x", "ax")]
    names = sorted(set(names))
    for _ in range(200):
        firsts, moves = draw.sample(names, 6), {}
        paths = firsts
        for _ in range(3):
            old, paths = paths, draw.sample(names, 6)
            moves = follow_moves(moves, dict(zip(paths, old, strict=True)), [], [])
            assert [first_path(f"{path}:group", moves) for path in paths] == [f"{p}:group" for p in firsts]


def test_rows_keep_their_part_when_a_store_whose_sources_moved_is_merged():
    def first_part(paths):
        with h5pack.open(paths) as store:
            return store.split(0.5, 0.5, stable=True)[0].to_pandas()["n"].tolist()

    for number in (1, 2):
        write("data", number)
    h5pack.convert("data", "a.h5")
    os.rename("data", "moved")
    h5pack.convert("moved", "a.h5", sync=True)
    write("moved", 3)
    h5pack.convert("moved/site3", "b.h5")
    h5pack.merge(["a.h5", "b.h5"], "both.h5")
    assert first_part("both.h5") == first_part("a.h5") + first_part("b.h5")
