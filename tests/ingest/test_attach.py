"""`h5pack attach`: a new field for the rows of a store, in place."""

import os
from pathlib import Path

import numpy as np
import plain
import pytest
from shell import values, write

import h5pack
from h5pack.ingest.compare import compare_sources

ROWS = 6
EMB = np.arange(ROWS * 3, dtype=np.float32).reshape(ROWS, 3)


@pytest.fixture(autouse=True)
def store():
    for number in range(3):
        write(f"in/{number}.csv", f"a,b\n{number},0\n{number},1\n")
    h5pack.convert("in", "out.h5")
    np.save("emb.npy", EMB)


@pytest.mark.parametrize(
    "given",
    [
        lambda: "emb.npy",
        lambda: Path("emb.npy"),
        EMB.copy,
        lambda: list(EMB),
        lambda: iter([EMB[:1], EMB[1:]]),
    ],
)
def test_a_path_an_array_a_list_or_an_iterator(cli, given):
    before, inode = plain.read("out.h5"), os.stat("out.h5").st_ino
    h5pack.attach("out.h5", {"emb": given()})
    assert plain.exact(plain.read("out.h5")) == plain.exact({**before, "emb": EMB})
    assert os.stat("out.h5").st_ino == inode
    cli("verify", "out.h5", "--sources")


def test_every_kind_of_field():
    rows = plain.make_rows(ROWS)
    before = plain.read("out.h5")
    h5pack.attach("out.h5", rows, dtype={"label": "category"})
    assert plain.exact(plain.read("out.h5")) == plain.exact({**before, **rows})


def test_the_command_adds_and_replaces(cli):
    write("y.csv", "y\n" + "".join(f"{n}\n" for n in range(ROWS)))
    assert "attached emb, y to 6 rows" in cli("attach", "out.h5", "emb=emb.npy", "y=y.csv").stderr
    assert "--overwrite" in cli("attach", "out.h5", "y=emb.npy", code=1).stderr
    assert values("out.h5", "y").tolist() == list(range(ROWS))
    cli("attach", "out.h5", "y=emb.npy", "--overwrite", "--dtype", "int8")
    assert plain.exact({"y": values("out.h5", "y")}) == plain.exact({"y": EMB.astype(np.int8)})
    cli("verify", "out.h5", "--sources")


def failing():
    yield EMB[:2]
    raise KeyError


@pytest.mark.parametrize(
    ("fields", "error", "words"),
    [
        (lambda: {"emb": EMB[:-1]}, h5pack.DataError, "5 rows, but the store has 6"),
        (lambda: {"good": EMB, "emb": [*EMB, EMB[0]]}, h5pack.DataError, "more rows"),
        (lambda: {"emb": iter([np.arange(3), np.full(3, 0.5)])}, h5pack.DataError, "0.5"),
        (lambda: {"emb": failing()}, KeyError, None),
        (lambda: {"emb": "absent.npy"}, h5pack.H5packError, "absent.npy"),
        (lambda: {"data": EMB}, h5pack.StoreError, "--overwrite"),
        (lambda: {"a/b": EMB}, h5pack.UsageError, "cannot name"),
    ],
)
def test_a_refusal_changes_no_byte(fields, error, words):
    before = Path("out.h5").read_bytes()
    with pytest.raises(error, match=words):
        h5pack.attach("out.h5", fields())
    assert Path("out.h5").read_bytes() == before
    assert not list(Path().glob("out.h5?*"))


def test_a_late_value_widens_the_field():
    os.mkdir("y")
    np.save("y/0.npy", np.arange(3))
    np.save("y/1.npy", np.full(3, 0.5))
    h5pack.attach("out.h5", {"y": "y"}, pair="position")
    assert values("out.h5", "y").tolist() == [0, 1, 2, 0.5, 0.5, 0.5]


def test_a_shuffled_store_takes_rows_in_its_own_order():
    h5pack.convert("in", "out.h5", shuffle=True, overwrite=True)
    h5pack.attach("out.h5", {"twice": values("out.h5") * 2})
    assert np.array_equal(values("out.h5", "twice"), values("out.h5") * 2)


@pytest.mark.parametrize("mode", ["append", "sync"])
def test_new_rows_need_the_field_too_and_the_advice_works(mode):
    h5pack.attach("out.h5", {"emb": EMB})
    write("in/3.csv", "a,b\n3,0\n")
    with pytest.raises(h5pack.UsageError, match="--attach emb=SOURCE"):
        h5pack.convert("in", "out.h5", **{mode: True})
    wanted = np.vstack([EMB, -EMB[-1:]])
    np.save("more.npy", wanted if mode == "sync" else wanted[-1:])
    h5pack.convert("in", "out.h5", attach="emb=more.npy", **{mode: True})
    assert np.array_equal(values("out.h5", "emb"), wanted)
    assert compare_sources("out.h5", None) == []


def test_a_sync_that_only_drops_rows_keeps_the_field():
    h5pack.attach("out.h5", {"emb": "emb.npy"})
    os.unlink("in/1.csv")
    h5pack.convert("in", "out.h5", sync=True)
    assert np.array_equal(values("out.h5", "emb"), EMB[[0, 1, 4, 5]])
    assert h5pack.convert("in", "out.h5", sync=True)["rows_added"] == 0


def test_a_bare_dtype_is_for_every_new_field():
    h5pack.attach("out.h5", {"y": range(ROWS), "emb": EMB}, dtype="float16")
    assert values("out.h5", "y").dtype == values("out.h5", "emb").dtype == np.float16


def test_verifying_compares_a_field_with_the_file_that_it_came_from():
    h5pack.attach("out.h5", {"emb": "emb.npy"}, dtype="float16")
    assert compare_sources("out.h5", None) == []
    np.save("emb.npy", EMB + (EMB == 7))
    assert compare_sources("out.h5", None) == ["emb.npy, row 2: field 'emb' differs from the store's row 2"]


@pytest.mark.parametrize("flags", [{"attach": {"y": "emb.npy"}}, {"field": {"y": "b"}}])
def test_verifying_passes_over_a_field_that_was_replaced_by_an_array(flags):
    h5pack.convert("in", "out.h5", overwrite=True, **flags)
    h5pack.attach("out.h5", {"y": ["new"] * ROWS}, overwrite=True)
    assert compare_sources("out.h5", None) == []


def test_a_field_beyond_the_limit_is_refused(monkeypatch):
    monkeypatch.setattr("h5pack.storage.write.store_writer.MAX_FIELDS", 150)
    np.savez("wide.npz", **{f"f{number}": np.arange(2) for number in range(150)})
    assert h5pack.convert("wide.npz", "wide.h5")["rows"] == 2
    with pytest.raises(h5pack.DataError, match="at most 150 fields"):
        h5pack.attach("wide.h5", {"one_more": [1, 2]})
